"""A difference between two maps in units of its noise, and how far noise alone reaches."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, special

from cryorient.arrays import Array
from cryorient.geometry import PointGroup
from cryorient.imaging import Grid
from cryorient.maps.shells import shell_products, shell_sizes, transform_of
from cryorient.maps.volume import Map

# The filter is matched to a Gaussian blob of this standard deviation, as 25 atoms make. For 10
# atoms or for 80 it loses a tenth of the best significance.
LIGAND_SD_ANGSTROM = 2.8
COARSEST_ANGSTROM = 50.0  # ice, neighbours and normalisation govern what is coarser
MEDIAN_TO_SD = 1.4826


def positions_of(voxels: Array, grid: Grid) -> Array:
    """(n, 3) x, y and z in Å from the middle of the box, of (n, 3) indices (z, y, x)."""
    return (voxels[..., ::-1] - grid.box // 2) * grid.pixel_size_angstrom


def voxels_of(positions_angstrom: Array, grid: Grid) -> Array:
    """The reverse of `positions_of`, not rounded."""
    return positions_angstrom[..., ::-1] / grid.pixel_size_angstrom + grid.box // 2


def voxel_positions(grid: Grid) -> Array:
    """(box, box, box, 3) the `positions_of` every voxel."""
    return positions_of(np.moveaxis(np.indices((grid.box,) * 3, np.float32), 0, -1), grid)


def matched_gain(grid: Grid, noise: Array, sd_angstrom: float = LIGAND_SD_ANGSTROM) -> Array:
    """(shells,) the filter that best shows a blob, in noise of this power in each shell."""
    frequencies = np.arange(len(noise)) / grid.side_angstrom
    blob = np.exp(-2 * (np.pi * sd_angstrom * frequencies) ** 2)
    blob *= -np.expm1(-((frequencies * COARSEST_ANGSTROM) ** 2))
    per_sample = ndimage.gaussian_filter1d(noise / shell_sizes(grid.box), 1.0)
    gain = blob / np.maximum(per_sample, 1e-3 * np.median(per_sample) + 1e-30)
    return gain / gain.max()


@dataclass(frozen=True)
class NoiseField:
    """Filtered noise in a region of a symmetric map.

    Attributes:
        sd: at each voxel, and infinite outside the region.
        roughness_per_angstrom: the standard deviation of its slope along an axis, over its own.
    """

    sd: Array
    roughness_per_angstrom: float
    grid: Grid
    group: PointGroup

    @classmethod
    def of(cls, noise: Map, region: Array, group: PointGroup) -> "NoiseField":
        """From a sample of it, such as half the difference of two half maps."""
        grid, transform = noise.grid, transform_of(noise.density)
        power = shell_products(transform, transform)[0] + 1e-30
        frequencies = np.arange(len(power)) / grid.side_angstrom
        roughness = 2 * np.pi * math.sqrt(np.average(frequencies**2, weights=power) / 3)

        # Near a symmetry axis a voxel is averaged with its own neighbours, which gains less.
        distances = np.linspace(0, 4 / roughness, 32)
        correlation = np.sinc(2 * np.outer(distances, frequencies)) @ power / power.sum()
        points = positions_of(np.argwhere(region), grid).astype(np.float32)
        factor = np.zeros(len(points))
        for operator in group.operators:
            apart = np.linalg.norm(points @ (operator - np.eye(3)).astype(np.float32), axis=1)
            factor += np.interp(apart, distances, correlation, right=0)
        factor = factor.clip(1)

        sd = np.full(region.shape, np.inf, np.float32)
        sd[region] = np.sqrt(factor * (np.mean(noise.density[region] ** 2 / factor) + 1e-30))
        return cls(sd, roughness, grid, group)

    def resels(self, region: Array) -> float:
        """About how many independent values a symmetric region holds."""
        volume = np.count_nonzero(region) * self.grid.pixel_size_angstrom**3 / len(self.group)
        return max(volume * (self.roughness_per_angstrom / 2) ** 3, 1.0)

    def spread(self, z: Array, region: Array) -> float:
        """The robust standard deviation of z there, less its standard error, and at least 1."""
        if not region.any():
            return 1.0
        spread = MEDIAN_TO_SD * float(np.median(np.abs(z[region])))
        return max(spread * (1 - 1 / math.sqrt(2 * self.resels(region))), 1.0)

    def threshold(self, region: Array, chance: float, known_in: Array) -> float:
        """The height that noise passes somewhere in a region with this chance.

        That is the expected Euler characteristic of a smooth field (Worsley and others 1996), for a
        ball of the region's volume. It is a t field, since its variance is known only from the
        values in `known_in`.
        """
        radius = 2 * (3 * self.resels(region) / (4 * np.pi)) ** (1 / 3)  # in units of roughness
        freedom = max(self.resels(known_in), 10.0)

        t = np.geomspace(100, 2, 400)
        tail = (1 + t * t / freedom) ** ((1 - freedom) / 2)
        sizes = np.array([4 * radius, 2 * np.pi * radius**2, 4 * np.pi / 3 * radius**3])
        densities = np.array([np.ones_like(t), t, t * t - 1])
        densities /= (2 * np.pi) ** np.array([[1], [1.5], [2]])
        chances = special.stdtr(freedom, -t) + tail * (sizes @ densities)
        return float(np.interp(chance, chances, t))
