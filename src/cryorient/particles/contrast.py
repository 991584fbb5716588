"""Tell bright particles from dark ones."""

from collections.abc import Callable, Iterable

import numpy as np
from scipy import fft

from cryorient.arrays import Array
from cryorient.compute.threads import parallel_map, split
from cryorient.errors import InputError
from cryorient.geometry import rotations_from_euler
from cryorient.imaging import Grid, distance_from_centre, soft_edge
from cryorient.imaging.disc import FourierDisc
from cryorient.particles.batch import Batch
from cryorient.particles.flipping import PhaseFlipper
from cryorient.particles.table import ParticleTable

Reader = Callable[[Array, Grid], Batch]

# The sample grows until it decides: the stored pixels, and the fewest images, of each look.
LOOKS = ((1 << 19, 32), (1 << 23, 100), (1 << 25, 2000))
PIXELS_PER_TASK = 1 << 19
# In pixels. Rings need no detail, and a small map has the best signal-to-noise ratio.
RING_BOX, MAP_BOX = 64, 32
# The skewness of every molecule tried kept its sign without shells 1 and 2, but not without 1 to 4.
LAST_SHELL_TO_MISS = 2
RINGS = 8
# A ring around a centre of the other sign may be a hollow particle or a fringe, so it
# must win by more.
DOMINANCE = 1.6
STANDARD_ERRORS_TO_DECIDE = 4.0


def estimate_contrast_sign(table: ParticleTable, read: Reader, first_shell: int) -> int | None:
    """+1 if the particles that `read` gives are bright, -1 if dark, None if it is unclear.

    The mean image's rings are asked first, unless a high-pass filter has emptied the shells below
    `first_shell` and so turned a blob into ripples of both signs. Where there are poses, a small
    map is asked next, and it can veto an inversion.
    """
    sizes = {min(max(pixels // table.grid.box**2, least), len(table)) for pixels, least in LOOKS}
    counts = sorted(sizes)
    by_rings = None if first_shell else _first(_ask_rings(table, read, n) for n in counts)
    if by_rings == 1 or first_shell - 1 > LAST_SHELL_TO_MISS:
        return by_rings
    by_map = _first(_ask_map(table, read, n) for n in (counts[:1] if by_rings else counts))
    return None if by_rings and by_map == -by_rings else by_rings or by_map


def _first(signs: Iterable[int | None]) -> int | None:
    return next(filter(None, signs), None)


def _ask_rings(table: ParticleTable, read: Reader, count: int) -> int | None:
    batches = _read_sample(table, read, count, RING_BOX)
    return sign_of_rings(np.concatenate([part.images[part.usable] for part in batches]))


def _ask_map(table: ParticleTable, read: Reader, count: int) -> int | None:
    if not table.has_poses:
        return None
    try:
        angles, origins = table.angles_degrees(), table.origins_angstrom()
    except InputError:  # a command that needs the poses says what is wrong with them
        return None
    grid = table.grid.with_box(min(table.grid.box, MAP_BOX))
    flip, batches = PhaseFlipper(table, grid), _read_sample(table, read, count, MAP_BOX)
    rows = np.concatenate([part.rows[part.usable] for part in batches])
    images = np.concatenate([flip(part)[part.usable] for part in batches])
    score = map_skewness(
        images, rotations_from_euler(angles[rows]), origins[rows] / grid.side_angstrom
    )
    return int(np.sign(score)) if abs(score) > STANDARD_ERRORS_TO_DECIDE else None


def _read_sample(table: ParticleTable, read: Reader, count: int, box: int) -> list[Batch]:
    grid = table.grid.with_box(min(table.grid.box, box))
    parts = split(table.sample_rows(count), PIXELS_PER_TASK // table.grid.box**2)
    return parallel_map(lambda rows: read(rows, grid), parts)


def map_skewness(images: Array, rotations: Array, origins: Array) -> float:
    """The third moment of a small map, in standard errors. Protein is sparse, so it has its sign.

    Args:
        images: (n, box, box), phase-flipped.
        rotations, origins: (n, 3, 3), and (n, 2) in fractions of the box.
    """
    if len(images) < 2:
        return 0.0
    box = images.shape[-1]
    disc, side = FourierDisc.of(box, box / 2 - 1), 2 * box
    counts = disc.counted.ravel() == 1
    values = fft.rfft2(images).reshape(len(images), -1)[:, disc.rfft_index] * disc.centring
    values = (values * disc.shift_factors(-origins).reshape(len(images), -1))[:, counts]
    x, y, z = np.rint(2 * rotations[:, :, :2] @ disc.flat[:, counts]).astype(int).swapaxes(0, 1)
    voxel = np.ravel_multi_index((z, y, x), (side,) * 3, mode="wrap").ravel()
    real, imaginary, hits = (
        np.bincount(voxel, weights, side**3).reshape((side,) * 3)
        for weights in (values.real.ravel(), values.imag.ravel(), None)
    )
    # Dividing by the root of the hits gives noise the same power wherever a view has been.
    transform = ((real + 1j * imaginary) / np.sqrt(np.maximum(hits, 1))).astype(np.complex64)
    density = fft.fftshift(fft.ifftn(transform).real)[(slice(box // 2, box // 2 + box),) * 3]
    inside = soft_edge(distance_from_centre(box, 3) / box, 0.35, 0.15)
    density -= np.average(density, weights=inside)
    variance = np.average(density**2, weights=inside)
    # The third moment of Gaussian noise has a variance of 6 Σ C³, for its autocovariance C.
    power = np.abs(fft.rfftn(density * inside)) ** 2
    correlation = fft.irfftn(power / max(power.max(), 1e-300), density.shape)
    error = np.sqrt(6 * np.sum((correlation / correlation.max()) ** 3) * np.sum(inside**2))
    return float(np.sum(inside * density**3) / variance**1.5 / error)


def sign_of_rings(images: Array) -> int | None:
    """+1 if the particles in (n, box, box) images are bright, -1 if dark, None if it is unclear.

    Averaged over images, a picked particle is a blob or a ring, and the CTF surrounds it with a
    weaker fringe of the other sign. So the sign is that of the ring that stands out most from the
    image's edge, provided that it stands clear of the noise and of every opposite ring.
    """
    if len(images) < 5:
        return None
    box = images.shape[-1]
    # The innermost ring is twice as wide, to hold enough pixels. The last is the background.
    ring = np.clip(distance_from_centre(box, 2) * (2.2 * RINGS / box), 1, RINGS).astype(int).ravel()
    members = (ring[:, None] == np.unique(ring)).astype(np.float32)
    pixels = images.reshape(len(images), -1)
    means = pixels @ (members / members.sum(axis=0)) / pixels.std(axis=1, keepdims=True)
    excess = means[:, :-1] - means[:, -1:]
    level = excess.mean(axis=0)
    error = excess.std(axis=0, ddof=1) / np.sqrt(len(images))
    margin = STANDARD_ERRORS_TO_DECIDE * (1 + 5 / len(images)) * error  # Student's t, roughly
    for sign in (1, -1):
        inside_its_fringe = np.argmax(sign * level) < np.argmin(sign * level)
        opposite = max(np.max(-sign * level), 0) * (1 if inside_its_fringe else DOMINANCE)
        if np.max(sign * level - margin) > opposite:
            return sign
    return None
