"""Where particles were picked: their micrographs, and their places there in Å."""

import numpy as np
import pyarrow.compute as pc
from scipy import fft

from cryorient.arrays import Array
from cryorient.imaging import resample
from cryorient.particles.metadata import Metadata
from cryorient.particles.survey import read_stored
from cryorient.particles.table import ParticleTable

MICROGRAPH = "rlnMicrographName"
COORDINATES = ("rlnCoordinateX", "rlnCoordinateY")
# To measure the coordinates' unit: the picks searched, the pairs compared, and their box in pixels.
PICKS, PAIRS, BOX = 5000, 16, 48
# The image's pixel over the micrograph's, in steps that move a pick a box away by half a pixel.
BINNINGS = np.geomspace(0.5, 32, 8 * BOX)
# Standard deviations of a correlation. Chance gives 4, and the molecules' likeness a few more.
SHARED_NOISE_SDS = 12.0


def micrograph_index(metadata: Metadata) -> Array:
    """(n,) the rank of each row's micrograph by name, so the order of the rows does not matter."""
    names = pc.dictionary_encode(metadata.rows[MICROGRAPH]).combine_chunks()
    return np.asarray(pc.rank(names.dictionary)).astype(int)[names.indices] - 1


def coordinate_units_angstrom(
    table: ParticleTable, rows: Array, picks: Array, micrograph: Array
) -> Array:
    """(n,) the micrograph's pixel size for every row of the table.

    It is `rlnMicrographPixelSize`, or else what the images show of the picks (rows, 2) of some
    rows, or else the movie's pixel size, or else the image's.
    """
    recorded, of_movies = (
        table.metadata.numbers(f"rlnMicrograph{kind}PixelSize", 0) for kind in ("", "Original")
    )
    if (recorded > 0).all():
        return recorded
    guess = np.where(of_movies > 0, of_movies, table.pixel_sizes_angstrom)
    factor = 1.0
    if not table.stacks.faults:
        grid_index = table.grids[1][rows]
        some = np.flatnonzero(grid_index == grid_index[0])
        some = some[np.argsort(micrograph[some], kind="stable")[:PICKS]]
        if binning := _measure_binning(table, rows[some], picks[some], micrograph[some]):
            factor = table.pixel_sizes_angstrom[rows[0]] / binning / guess[rows[0]]
    return np.where(recorded > 0, recorded, factor * guess)


def _measure_binning(
    table: ParticleTable, rows: Array, picks: Array, micrograph: Array
) -> float | None:
    """Boxes that overlap share their noise, which so tells how many pixels apart they are."""
    from scipy.spatial import KDTree  # slow to import

    grids, grid_index = table.grids
    stored = grids[grid_index[rows[0]]]
    grid, apart = stored.with_box(min(stored.box, BOX)), BINNINGS[-1] * stored.box
    places = np.c_[picks, 2 * apart * micrograph]
    distance, nearest = (found[:, 0] for found in KDTree(places).query(places, [2]))
    # The nearest pairs may be duplicates, too close to give a scale, so the next ones come too.
    close = np.argsort(distance, kind="stable")[: np.count_nonzero(distance < apart)]
    if not len(close):
        return None
    chosen = np.unique(close[np.geomspace(1, len(close), PAIRS).astype(int) - 1])
    images = resample(
        np.nan_to_num(read_stored(table, rows[np.r_[chosen, nearest[chosen]]])), stored, grid
    )
    with np.errstate(all="ignore"):
        images -= images.mean(axis=(1, 2), keepdims=True)
        transforms = fft.rfft2(images, (2 * grid.box,) * 2)
        first, second = np.split(np.nan_to_num(transforms / np.abs(transforms)), 2)
    correlations = fft.irfft2(first * second.conj()) * (2 * grid.box)

    offsets = (picks[nearest[chosen]] - picks[chosen]) * (grid.box / stored.box)
    x, y = np.rint(offsets.T[:, :, None] / BINNINGS).astype(int)
    counts = (np.hypot(x, y) > 2) & (np.maximum(abs(x), abs(y)) < grid.box)
    found = correlations[np.arange(len(chosen))[:, None], y * counts, x * counts] * counts
    scores = found.sum(axis=0) / np.sqrt(np.maximum(counts.sum(axis=0), 1))
    return float(BINNINGS[scores.argmax()]) if scores.max() > SHARED_NOISE_SDS else None
