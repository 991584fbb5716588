"""Where particles lie in their boxes, and the trial shifts that cover that."""

import math
from dataclasses import dataclass

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry.grids import HEXAGON_VARIANCE, hexagonal_lattice
from cryorient.imaging import Grid

RANGE_QUANTILE = 0.99
WIDEST_RANGE = 0.4  # of the box


@dataclass(frozen=True)
class OriginPrior:
    """A round Gaussian, and the distance from its centre within which nearly all origins lie."""

    x_angstrom: float
    y_angstrom: float
    sd_angstrom: float
    range_angstrom: float

    @classmethod
    def fit(cls, origins_angstrom: Array, grid: Grid) -> "OriginPrior":
        """From (n, 2) origins. Even perfectly centred ones leave room for half a pixel."""
        x, y = np.median(origins_angstrom, axis=0).tolist()
        distances = np.linalg.norm(origins_angstrom - (x, y), axis=1)
        reach = float(np.quantile(distances, RANGE_QUANTILE))
        sd = max(
            math.sqrt(np.mean(np.minimum(distances, reach) ** 2) / 2), grid.pixel_size_angstrom / 2
        )
        return cls(x, y, sd, max(reach, 3 * sd))

    def distances_angstrom(self, origins_angstrom: Array) -> Array:
        return np.linalg.norm(origins_angstrom - (self.x_angstrom, self.y_angstrom), axis=1)

    def log_density(self, origins_angstrom: Array) -> Array:
        """(n,) relative to that at the centre."""
        return -((self.distances_angstrom(origins_angstrom) / self.sd_angstrom) ** 2) / 2

    def trial_shifts(self, step: float, side_angstrom: float) -> Array:
        """A hexagonal lattice (shifts, 3): x and y in fractions of the box, and the log prior."""
        reach = min(self.range_angstrom / side_angstrom, WIDEST_RANGE)
        x, y = hexagonal_lattice(step, reach).T
        variance = (self.sd_angstrom / side_angstrom) ** 2 + HEXAGON_VARIANCE * step**2
        columns = [x + self.x_angstrom / side_angstrom, y + self.y_angstrom / side_angstrom]
        shifts = np.stack([*columns, -(x * x + y * y) / (2 * variance)], axis=1)
        return shifts.astype(np.float32)
