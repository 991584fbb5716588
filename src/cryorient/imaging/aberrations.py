"""Higher-order optics, as RELION models them (Zivanov, Nakane and Scheres 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from math import comb

import numpy as np

from cryorient.arrays import Array


@dataclass(frozen=True)
class Aberrations:
    """What an optics group adds to the plain CTF. The default is nothing.

    Attributes:
        magnification: the 2×2 matrix M, row by row. Frequency k of an image is M·k of the map.
        even_zernike, odd_zernike: RELION's coefficients, for frequencies in 1/Å.
        coma_angstrom3: Cs·λ² times the beam tilt (x, y) in radians.
    """

    magnification: tuple[float, ...] = (1.0, 0.0, 0.0, 1.0)
    even_zernike: tuple[float, ...] = ()
    odd_zernike: tuple[float, ...] = ()
    coma_angstrom3: tuple[float, ...] = (0.0, 0.0)

    @property
    def magnification_matrix(self) -> Array:
        return np.reshape(self.magnification, (2, 2))

    def even_phase(self, frequencies: Array) -> Array:
        """What is added to χ at (2, samples) magnified frequencies, in radians."""
        return -_zernike_sum(self.even_zernike, frequencies, first_degree=0)

    def odd_phase(self, frequencies: Array) -> Array:
        """The phase η by which an image's transform is off, at magnified frequencies."""
        tilt = -2 * np.pi * (frequencies**2).sum(axis=0) * (self.coma_angstrom3 @ frequencies)
        return tilt + _zernike_sum(self.odd_zernike, frequencies, first_degree=1)


def _zernike_sum(coefficients: Sequence[float], frequencies: Array, first_degree: int) -> Array:
    radius, angle = np.hypot(*frequencies), np.arctan2(frequencies[1], frequencies[0])
    orders = ((n, m) for n in count(first_degree, 2) for m in range(-n, n + 1, 2))
    phase = np.zeros_like(radius)
    for coefficient, (n, m) in zip(coefficients, orders, strict=False):
        steps = (n - abs(m)) // 2
        radial = sum(
            (-1.0) ** s * comb(n - s, s) * comb(n - 2 * s, steps - s) * radius ** (n - 2 * s)
            for s in range(steps + 1)
        )
        phase += coefficient * radial * (np.cos(m * angle) if m >= 0 else np.sin(-m * angle))
    return phase
