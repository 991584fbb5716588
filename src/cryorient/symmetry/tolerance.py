"""How far a molecule may depart from a group and still have it."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage

from cryorient.arrays import Array

# Real assemblies depart from their group by up to 1 Å rms. That is no pseudo-symmetry.
DEPARTURE_ANGSTROM = 1.1
# In periods across the particle. Any coarser, and most molecules look like an ellipsoid.
COARSEST = 4.0
MATES_ALIKE = 0.9
# Shells are judged in running bands this wide, in periods across the particle.
BAND_WIDTH = 3.0


@dataclass(frozen=True)
class Asymmetry:
    """The part of a map that breaks a group, shell by shell.

    Attributes:
        frequencies: (shells,) in 1/Å, equally spaced.
        broken, whole: (shells,) the power of that part, and of the whole map.
        mates: the number of copies that the group would make equal.
    """

    frequencies: Array
    broken: Array
    whole: Array
    mates: int
    diameter_angstrom: float

    @property
    def fractions(self) -> Array:
        """(shells,) the broken fraction of the power, in running bands."""
        width = BAND_WIDTH / self.diameter_angstrom / (self.frequencies[1] - self.frequencies[0])
        running = partial(ndimage.uniform_filter1d, size=2 * round(width / 2) + 1, mode="nearest")
        whole = np.maximum(self.whole, 1e-9 * self.whole.max())
        # Without the trend, the first shell of a band would outweigh the rest.
        trend = np.exp(running(np.log(whole)))
        return running(self.broken / trend) / running(whole / trend)

    @property
    def correlations(self) -> Array:
        """(shells,) between symmetry mates."""
        return 1 - self.fractions * self.mates / (self.mates - 1)

    @property
    def departures_angstrom(self) -> Array:
        """(shells,) the rms displacement of atoms that breaks as much power, up to each shell."""
        broken = np.cumsum(self.broken * self.frequencies**2) * self.mates / (self.mates - 1)
        slopes = np.cumsum(self.whole * (2 * np.pi * self.frequencies**2) ** 2) / 3
        return np.sqrt(broken.clip(0) / np.maximum(slopes, 1e-30))

    @property
    def departure_angstrom(self) -> float:
        """The largest of those, in the shells that are fine enough to judge."""
        judged = self.frequencies * self.diameter_angstrom >= COARSEST
        judged[-1] = True
        return float(self.departures_angstrom[judged].max())

    def holds_to(self) -> float:
        """The frequency, in 1/Å, up to which symmetry mates are alike."""
        unlike = np.flatnonzero(self.correlations < MATES_ALIKE)
        return float(self.frequencies[max(unlike[0] - 1, 0) if len(unlike) else -1])
