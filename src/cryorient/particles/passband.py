"""Recognise the Fourier filter that was applied to images before they were stored."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from cryorient.arrays import Array
from cryorient.imaging import Grid, distance_from_centre, soft_edge

# A shell with less than this fraction of the typical power is empty. Unfiltered noise stays above
# a tenth. Noise-free projections fall as far as their molecule does, so only rounding is empty.
EMPTY, EMPTY_NOISE_FREE = 2e-3, 1e-7
# Noise grows towards the origin, so there a tenth is a sure sign of a high-pass filter. It takes
# so many images to tell that from chance; with fewer, the fraction is less in proportion.
EMPTY_NEAR_ORIGIN, IMAGES_TO_BE_SURE = 0.1, 16
# On a low-pass filter's slope, shells are lifted to this fraction of the typical power. Unfiltered
# noise falls about as far towards Nyquist. On a high-pass filter's they are lifted to the peak.
LIFTED_TO = 0.5


@dataclass(frozen=True)
class Passband:
    """The shells of stored images that hold data.

    Attributes:
        gains: for each shell up to Nyquist: 0 if it is empty, above 1 where that undoes a filter's
            slope, and otherwise 1.
    """

    grid: Grid
    gains: tuple[float, ...]

    @classmethod
    def whole(cls, grid: Grid) -> "Passband":
        return cls(grid, (1.0,) * (grid.box // 2 + 1))

    @property
    def low_pass_angstrom(self) -> float | None:
        """The resolution of the last shell with data, if later ones are empty."""
        last = np.flatnonzero(self.gains)[-1]
        return None if self.gains[-1] else float(self.grid.side_angstrom / last)

    @property
    def first_shell(self) -> int:
        """The first with data: 0 unless the images were high-passed."""
        return int(np.flatnonzero(self.gains)[0])

    @property
    def high_pass_angstrom(self) -> float | None:
        """The resolution of the first shell with data, if earlier ones are empty."""
        return self.grid.side_angstrom / self.first_shell if self.first_shell else None

    def gains_at(self, frequencies: Array) -> Array:
        """The gains at these frequencies, in 1/Å."""
        shells = np.rint(frequencies * self.grid.side_angstrom).astype(int)
        return np.take(self.gains, shells, mode="clip")


def find_passband(
    images: Array, grid: Grid, radius_pixels: float, is_noisy: bool, premultiplied: bool
) -> Passband:
    """The passband of a sample of clean images (n, box, box).

    Args:
        radius_pixels: within which no mask touches them.
        premultiplied: if so the CTF has emptied the first shells, and no filter.
    """
    box, radius = grid.box, min(radius_pixels, grid.box / 2)
    # A filter applied to each box leaves exact zeros. One applied before boxing or masking is
    # hidden by what leaks from the edges, unless a window tapers them.
    window = soft_edge(distance_from_centre(box, 2), 0, radius).astype(np.float32)
    images = images - images.mean(axis=(1, 2), keepdims=True)
    images /= np.sqrt(np.square(images).mean(axis=(1, 2), keepdims=True)) + 1e-30
    tapered = images * (window / np.sqrt(np.mean(window**2)))
    mean, lower_quartile = _shell_powers(images)
    least = np.minimum(lower_quartile, _shell_powers(tapered)[1])

    typical = np.median(mean[1:][mean[1:] >= 0.01 * np.quantile(mean[1:], 0.9)])
    shells, peak, half = np.arange(len(mean)), 1 + np.argmax(mean[1:]), box // 2
    near_origin = EMPTY_NEAR_ORIGIN * min(len(images) / IMAGES_TO_BE_SURE, 1)
    empty = np.where(shells < peak, near_origin, EMPTY) if is_noisy else EMPTY_NOISE_FREE
    filled = np.flatnonzero((least > empty * typical) & (shells > 0))
    if len(filled) < 3:  # stripes or a test pattern, rather than a filter
        return Passband.whole(grid)
    first = 0 if premultiplied or filled[0] == 1 else filled[0]
    last = half if filled[-1] + 1 == half else filled[-1]  # any resampling trims Nyquist
    level = np.where(shells < peak, mean[peak] * (first > 0), LIFTED_TO * typical * (last < half))
    lift = np.sqrt(level * is_noisy / np.maximum(mean, EMPTY * typical))
    gains = np.maximum(lift, 1) * ((shells >= first) & (shells <= last))
    return Passband(grid, tuple(gains.tolist()))


def _shell_powers(images: Array) -> tuple[Array, Array]:
    """(shells,) the mean of the power spectrum around each shell, and its lower quartile."""
    box, transforms = images.shape[-1], fft.rfft2(images)
    power = (np.square(transforms.real) + np.square(transforms.imag)).mean(axis=0).ravel()
    shell = (
        np.rint(box * np.hypot(fft.rfftfreq(box), fft.fftfreq(box)[:, None])).astype(int).ravel()
    )
    counts = np.bincount(shell)[: box // 2 + 1]
    ordered = power[np.lexsort((power, shell))]
    mean = np.bincount(shell, power)[: len(counts)] / counts
    return mean, ordered[np.cumsum(counts) - counts + counts // 4]
