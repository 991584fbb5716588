"""Find the rows of a table that show one molecule: the same image, or two picks of one spot."""

import numpy as np
import pyarrow.compute as pc

from cryorient.arrays import Array
from cryorient.particles.metadata import Metadata
from cryorient.particles.table import ParticleTable

MICROGRAPH = "rlnMicrographName"
COORDINATES = ("rlnCoordinateX", "rlnCoordinateY")
# Of the box's side. A box is 1.5 to 3 diameters wide, so molecules that touch are farther apart.
SAME_MOLECULE = 1 / 8


def find_molecules(table: ParticleTable) -> Array:
    """(n,) for each row, the first row that shows the same molecule."""
    first = _first_alike(image_keys(table))
    if not all(label in table.table.column_names for label in (MICROGRAPH, *COORDINATES)):
        return first
    links = [np.array([np.arange(len(table)), first]), *_nearby_picks(table)]
    return _first_alike(_components(np.concatenate(links, axis=1), len(table)))


def image_keys(table: ParticleTable) -> Array:
    """(n,) numbers that are equal for rows that name one image."""
    names = table.names
    return names.stack_index * (names.number.max() + 1) + names.number


def micrograph_index(metadata: Metadata) -> Array:
    """(n,) the rank of each row's micrograph by name, so the order of the rows does not matter."""
    names = pc.dictionary_encode(metadata.rows[MICROGRAPH]).combine_chunks()
    return np.asarray(pc.rank(names.dictionary)).astype(int)[names.indices] - 1


def _nearby_picks(table: ParticleTable) -> list[Array]:
    """Pairs (2, pairs) of rows that lie close, as picked or once their origins centre them."""
    metadata = table.metadata
    picks = np.array([metadata.numbers(label) for label in COORDINATES]).T
    known = np.flatnonzero(np.isfinite(picks).all(axis=1) & (picks > 0).any(axis=1))
    if not len(known) or (picks[known] == picks[known[0]]).all():  # placeholders
        return []
    picks_angstrom = picks * _micrograph_pixel_angstrom(table)[:, None]
    places = [picks_angstrom]
    if table.has_origins:
        places.append(picks_angstrom - table.origins_angstrom())
    reach_angstrom = SAME_MOLECULE * _side_angstrom(table)
    micrograph = micrograph_index(metadata)[known]
    return [known[_close_pairs(place[known] / reach_angstrom, micrograph)] for place in places]


def _micrograph_pixel_angstrom(table: ParticleTable) -> Array:
    """(n,) the unit of the coordinates. Failing a record of it, images are taken as unbinned."""
    sizes = table.pixel_sizes_angstrom
    for label in ("rlnMicrographOriginalPixelSize", "rlnMicrographPixelSize"):
        stated = table.metadata.numbers(label, 0)
        sizes = np.where(stated > 0, stated, sizes)
    return sizes


def _side_angstrom(table: ParticleTable) -> float:
    boxes = table.metadata.numbers("rlnImageSize", 0)
    if (boxes > 0).all():
        return float((boxes * table.pixel_sizes_angstrom).min())
    return min(grid.side_angstrom for grid in table.grids[0])


def _close_pairs(places: Array, micrograph: Array) -> Array:
    """(2, pairs) that join all of the (n, 2) places that are within 1 in one micrograph."""
    from scipy.spatial import KDTree  # slow to import

    tree = KDTree(np.c_[places, 2 * micrograph], balanced_tree=False, compact_nodes=False)
    return tree.query_pairs(1, output_type="ndarray").T


def _components(links: Array, count: int) -> Array:
    from scipy.sparse import coo_array, csgraph  # slow to import

    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), (count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def _first_alike(keys: Array) -> Array:
    _, first, index = np.unique(keys, return_index=True, return_inverse=True)
    return first[index]
