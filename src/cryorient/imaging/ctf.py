"""The contrast transfer function, as RELION defines it: it starts positive, so protein is bright.

χ = π·λ·Δ(θ)·k² − (π/2)·Cs·λ³·k⁴ + φ + asin(Q),  CTF = s·exp(−B·k²/4)·sin χ
"""

from dataclasses import dataclass, fields

import numpy as np

from cryorient.arrays import Array
from cryorient.limits import MAX_MAGNITUDE


@dataclass(frozen=True)
class Ctf:
    """The CTFs of n particles; every field has shape (n,). Underfocus is positive."""

    defocus_u_angstrom: Array
    defocus_v_angstrom: Array
    defocus_angle_degrees: Array
    voltage_kv: Array
    spherical_aberration_mm: Array
    amplitude_contrast: Array
    phase_shift_degrees: Array
    b_factor_angstrom2: Array
    scale: Array

    def __getitem__(self, rows: Array | slice) -> "Ctf":
        return Ctf(*(getattr(self, field.name)[rows] for field in fields(self)))

    def is_usable(self) -> Array:
        """Which particles (n,) have no NaN or absurd parameter."""
        sane = [np.abs(getattr(self, field.name)) < MAX_MAGNITUDE for field in fields(self)]
        return np.all(sane, axis=0) & (self.b_factor_angstrom2 > -500) & (np.abs(self.scale) < 1000)

    def evaluate(self, frequencies: Array, extra_phase: Array | float = 0.0) -> Array:
        """The (n, samples) float32 values at (2, samples) frequencies (kx, ky), in 1/Å.

        `extra_phase` (samples,) is added to χ.
        """
        kx, ky = frequencies.astype(np.float32, copy=False)
        k2 = kx * kx + ky * ky
        wavelength = wavelength_angstrom(self.voltage_kv)
        mean = np.pi * wavelength * (self.defocus_u_angstrom + self.defocus_v_angstrom) / 2
        astigmatism = np.pi * wavelength * (self.defocus_u_angstrom - self.defocus_v_angstrom) / 2
        angle = 2 * np.radians(self.defocus_angle_degrees)
        ones = np.ones_like(k2)
        terms = [  # χ is a sum of (a number for each particle) × (a function of frequency)
            (mean, k2),
            (astigmatism * np.cos(angle), kx * kx - ky * ky),
            (astigmatism * np.sin(angle), 2 * kx * ky),
            (-np.pi / 2 * self.spherical_aberration_mm * 1e7 * wavelength**3, k2 * k2),
            (np.radians(self.phase_shift_degrees) + np.arcsin(self.amplitude_contrast), ones),
            (np.ones_like(mean), extra_phase * ones),
        ]
        numbers, functions = (np.array(part, np.float32) for part in zip(*terms, strict=True))
        values = numbers.T @ functions
        np.sin(values, out=values)
        if self.b_factor_angstrom2.any():
            values *= np.exp(np.outer(-self.b_factor_angstrom2.astype(np.float32) / 4, k2))
        if (self.scale != 1).any():
            values *= self.scale.astype(np.float32)[:, None]
        return values


def wavelength_angstrom(voltage_kv: Array | float) -> Array:
    """The relativistic wavelength of an electron."""
    volts = 1000 * np.asarray(voltage_kv)
    return 12.2643247 / np.sqrt(volts * (1 + 0.978466e-6 * volts))
