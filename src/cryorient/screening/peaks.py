"""The peaks of a map in σ, one for each set of symmetry mates."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cryorient.arrays import Array
from cryorient.geometry import PointGroup
from cryorient.imaging import Grid
from cryorient.screening.significance import positions_of, voxels_of

MOST_PEAKS = 20
MOST_BETWEEN_VOXELS = 1.2  # the factor by which a summit may top the highest voxel
NEIGHBOURS = np.ones((3, 3, 3), bool)


@dataclass(frozen=True)
class Peak:
    """A summit, and the voxels joined to it above half its height.

    Attributes:
        mates_angstrom: (mates, 3) the centre of those voxels (x, y, z), then its symmetry mates.
    """

    sigma: float
    mates_angstrom: Array

    @property
    def position_angstrom(self) -> Array:
        return self.mates_angstrom[0]

    def distance_angstrom(self, positions_angstrom: Array) -> Array:
        """(...,) from the nearest mate to each of (..., 3) positions."""
        distances = (
            np.linalg.norm(positions_angstrom - own, axis=-1) for own in self.mates_angstrom
        )
        nearest = next(distances)
        for distance in distances:
            nearest = np.minimum(nearest, distance)
        return nearest

    def value_in(self, values: Array, grid: Grid) -> float:
        voxel = voxels_of(self.position_angstrom, grid)[:, None]
        return float(ndimage.map_coordinates(values, voxel, order=1)[0])


def find_peaks(z: Array, allowed: Array, least: float, grid: Grid, group: PointGroup) -> list[Peak]:
    """The highest few whose summit is at an `allowed` voxel and passes `least`, highest first."""
    high = allowed & (z > least / MOST_BETWEEN_VOXELS)
    voxels = np.argwhere(high & (z == ndimage.maximum_filter(z, 3))) if high.any() else high[:0, 0]
    heights = np.array([_summit(z, voxel) for voxel in voxels])
    peaks: list[Peak] = []
    taken = np.zeros(z.shape, bool)
    for index in np.argsort(-heights, kind="stable"):
        voxel, height = voxels[index], float(heights[index])
        if height < least or len(peaks) == MOST_PEAKS:
            break
        mates = voxels_of(group.operators @ positions_of(voxel, grid), grid)
        if taken[tuple(np.rint(mates).astype(int).clip(0, grid.box - 1).T)].any():
            continue
        labels = ndimage.label((z > height / 2) & ~taken, NEIGHBOURS)[0]
        members = labels == labels[tuple(voxel)]
        taken |= ndimage.binary_dilation(members)
        centre = np.average(np.argwhere(members), axis=0, weights=z[members] - height / 2)
        if not members[tuple(np.rint(centre).astype(int))]:  # it is a ring, or an arc
            centre = voxel
        position = positions_of(centre, grid)
        peaks.append(Peak(height, np.vstack([position, (group.operators @ position)[1:]])))
    return peaks


def _summit(z: Array, voxel: Array) -> float:
    """The height of a local maximum, by a parabola along each axis."""
    top = float(z[tuple(voxel)])
    below, above = (
        z[tuple(((voxel + step * np.eye(3, dtype=int)) % len(z)).T)] for step in (-1, 1)
    )
    rises = (above - below) ** 2 / (8 * np.maximum(2 * top - above - below, 1e-9))
    return min(top + float(rises.sum()), MOST_BETWEEN_VOXELS * top)
