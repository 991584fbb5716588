"""The contrast transfer function, as RELION defines it: it starts positive, so protein is bright.

χ = π·λ·Δ(θ)·k² − (π/2)·Cs·λ³·k⁴ + φ + asin(Q),  CTF = s·exp(−B·k²/4)·sin χ
"""

from dataclasses import dataclass, fields

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.devices import device_of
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
        return self.evaluate_terms(phase_terms(frequencies, extra_phase))

    def evaluate_terms(self, terms: Array) -> Array:
        """`evaluate`, from the (6, samples) `phase_terms` and on their device."""
        device, wavelength = device_of(terms), wavelength_angstrom(self.voltage_kv)
        mean = np.pi * wavelength * (self.defocus_u_angstrom + self.defocus_v_angstrom) / 2
        astigmatism = np.pi * wavelength * (self.defocus_u_angstrom - self.defocus_v_angstrom) / 2
        angle = 2 * np.radians(self.defocus_angle_degrees)
        coefficients = [
            mean,
            astigmatism * np.cos(angle),
            astigmatism * np.sin(angle),
            -np.pi / 2 * self.spherical_aberration_mm * 1e7 * wavelength**3,
            np.radians(self.phase_shift_degrees) + np.arcsin(self.amplitude_contrast),
            np.ones_like(mean),
        ]
        values = device.put(np.array(coefficients, np.float32)).T @ terms
        device.xp.sin(values, out=values)
        if self.b_factor_angstrom2.any():
            decay = device.put(-self.b_factor_angstrom2.astype(np.float32) / 4)
            values *= device.xp.exp(decay[:, None] * terms[0])
        if (self.scale != 1).any():
            values *= device.put(self.scale.astype(np.float32))[:, None]
        return values


def phase_terms(frequencies: Array, extra_phase: Array | float = 0.0) -> Array:
    """(6, samples) float32 functions of frequency, of which every χ is a weighted sum."""
    kx, ky = frequencies.astype(np.float32, copy=False)
    k2, ones = kx * kx + ky * ky, np.ones_like(kx)
    terms = [k2, kx * kx - ky * ky, 2 * kx * ky, k2 * k2, ones, extra_phase * ones]
    return np.array(terms, np.float32)


def wavelength_angstrom(voltage_kv: Array | float) -> Array:
    """The relativistic wavelength of an electron."""
    volts = 1000 * np.asarray(voltage_kv)
    return 12.2643247 / np.sqrt(volts * (1 + 0.978466e-6 * volts))
