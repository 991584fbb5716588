"""Fourier-Bessel functions that fit both a disc in the image and a band (Zhao and Singer 2013)."""

import numpy as np
from scipy import fft

from cryorient.arrays import Array
from cryorient.imaging.disc import FourierDisc

SUPPORT = 0.45  # the usual radius of the disc, as a fraction of the box


def fourier_bessel_functions(
    disc: FourierDisc, support: float = SUPPORT, least_inside: float = 0.5
) -> dict[int, Array]:
    """For each order, orthonormal radial functions (samples, ·) of images that fit the support.

    Each has at least the share `least_inside` of its energy there.
    """
    radii, counts = disc.radii.ravel(), np.floor(disc.counted.ravel())
    distinct, ring = np.unique(radii, return_inverse=True)
    members = np.bincount(ring, 2 * counts)
    distances = (np.arange(32) + 0.5) * support / 32
    measure = np.sqrt(2 * np.pi * distances * support / 32)
    functions = {}
    # J_m(x) is coefficient m of the Fourier series of exp(i·x·sin θ). One FFT gives every order.
    arguments, angles = (
        2 * np.pi * np.outer(distinct, distances),
        4 * int(2 * np.pi * support * radii.max()),
    )
    circle = np.sin(2 * np.pi * np.arange(angles) / angles)
    bessel = fft.fft(np.exp(1j * arguments[..., None] * circle), norm="forward").real
    for m in range(angles // 4):
        waves = bessel[:, :, m] * measure
        _, concentration, axes = np.linalg.svd(
            waves * np.sqrt(members)[:, None], full_matrices=False
        )
        if not (kept := concentration**2 > least_inside).any():
            break
        # Orders above zero count √2, which gives their real and imaginary parts unit variance.
        radial = waves @ axes[kept].T / concentration[kept] * (np.sqrt(2) if m else 1)
        functions[m] = (radial[ring] * counts[:, None]).astype(np.float32)
    return functions
