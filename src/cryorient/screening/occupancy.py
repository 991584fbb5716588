"""The fraction of particles that hold a ligand of unknown size.

Its mass in the difference grows with the occupancy, and its power with the square of that. So the
two together tell a small ligand in every particle from a large one in a few, given how dense a
ligand is. That is taken from pieces of the reference, which have the map's own resolution.
"""

from typing import NamedTuple

import numpy as np

from cryorient.arrays import Array
from cryorient.imaging import distance_from_centre, soft_edge

# In voxels of the comparison, which are usually 2.75 Å: the window that mass and power are summed
# in, and pieces of about 7 to 300 atoms, whose edge is as soft as the map's finest detail.
WINDOW_SD, REACH = 1.5, 5
PIECES, PIECE_RADII, PIECE_EDGE = 600, (1.0, 4.0), 2.0
NOISE_SAMPLES = 100
# A ligand is expected to have some 35 atoms, give or take a factor of 2. Weak hits lean on that.
USUAL_RADIUS, LOG_VOLUME_SD = 1.9, 0.7
# How much ligands differ from pieces of protein in their shape, and in their density.
SHAPE_SD, DENSITY_SD = 0.05, 0.15


class Noisy(NamedTuple):
    """A map, and a sample of its noise."""

    density: Array
    noise: Array


def estimate_occupancy(
    difference: Noisy, reference: Noisy, protein: Array, voxel: Array
) -> tuple[float, float]:
    """The mean and standard deviation of its posterior, for a ligand at a voxel (z, y, x).

    Args:
        reference: with the solvent at zero.
        protein: the voxels that a piece may be centred on.
    """
    centres = np.random.default_rng(0).choice(np.argwhere(protein), PIECES)
    distance = distance_from_centre(2 * REACH + 1, 3)
    window = np.exp(-((distance / WINDOW_SD) ** 2) / 2)

    def total(cubes: Array) -> Array:
        return np.tensordot(cubes.astype(float), window, 3)

    radii = np.geomspace(*PIECE_RADII, PIECES)
    cuts = soft_edge(distance - radii[:, None, None, None], -PIECE_EDGE / 2, PIECE_EDGE)
    pieces, noise = (cuts * _cubes(own, centres) for own in reference)
    masses, powers = total(pieces), total(pieces**2 - noise**2)
    radii, masses, powers = (own[masses > 0] for own in (radii, masses, powers))

    ligand = _cubes(difference.density, voxel[None])[0]
    ligand -= np.median(ligand[distance > REACH])
    noise = _cubes(difference.noise, centres[:NOISE_SAMPLES])
    mass, noise_power = float(total(ligand)), total(noise**2).mean()
    if not (mass > 0 and len(masses)):
        return 0.0, 1.0
    # Power over mass squared does not depend on the occupancy, and so says which pieces are alike.
    shape = (total(ligand**2) - noise_power) / mass**2
    again = (total((ligand + noise) ** 2) - 2 * noise_power) / total(ligand + noise) ** 2
    error = np.hypot(np.ptp(np.quantile(again, (0.16, 0.84))) / 2, SHAPE_SD * shape)
    occupancies = mass / masses
    misfits = ((powers / masses**2 - shape) / error) ** 2
    misfits += ((occupancies - 1).clip(0) / DENSITY_SD) ** 2
    misfits += (3 * np.log(radii / USUAL_RADIUS) / LOG_VOLUME_SD) ** 2
    weights = np.exp((misfits.min() - misfits) / 2)
    mean = np.average(occupancies, weights=weights)
    variance = np.average((occupancies - mean) ** 2, weights=weights)
    variance += (mean * total(noise).std() / mass) ** 2
    return min(float(mean), 1.0), float(np.sqrt(variance))


def _cubes(values: Array, centres: Array) -> Array:
    """(n, side, side, side) around voxels (n, 3)."""
    z, y, x = (centres.T[..., None] + np.arange(-REACH, REACH + 1)) % len(values)
    return values[z[:, :, None, None], y[:, None, :, None], x[:, None, None]]
