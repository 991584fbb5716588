"""Wiener filters that turn two half maps into the best guess at the noise-free map."""

import numpy as np
from scipy import fft, ndimage

from cryorient.arrays import Array
from cryorient.compute.threads import thread_count
from cryorient.maps.volume import Map, fourier_radii

BAND_RATIO = 1.3
NARROWEST_BAND = 3  # shells
ENVELOPE_FROM_SHELL = 5
# Every part of the mask keeps this share of the mean envelope, so weak density is not erased.
ENVELOPE_FLOOR = 0.2


def filter_half_map(half_map: Map, mask: Map, fsc: Array) -> Map:
    """One masked half map, with each shell weighted by its share of signal."""
    return Map(half_map.density * mask.density, mask.pixel_size_angstrom).filtered(fsc.clip(0, 1))


def denoise(first: Map, second: Map, mask: Map, fsc: Array) -> Map:
    """The masked mean of two half maps, filtered by the signal at each place and frequency.

    The signal's variance is taken to be an envelope in space times a spectrum. Fine detail lies
    only where the protein is, which is a fraction even of a good mask, so this removes far more
    noise than one weight a shell. `fsc` (shells,) is zero from where the maps stop agreeing.
    """
    end = np.count_nonzero(fsc)
    grid = mask.grid.with_box(min(mask.grid.box, fft.next_fast_len(2 * end + 8, real=True)))
    mean, noise = (
        Map((first.density + sign * second.density) * mask.density / 2, mask.pixel_size_angstrom)
        .resampled(grid)
        .density
        for sign in (1, -1)
    )
    support = mask.resampled(grid).density ** 2
    mean, noise = (fft.rfftn(density, workers=thread_count()) for density in (mean, noise))
    shell = np.rint(fourier_radii(grid.box)).astype(np.intp)
    shells = np.arange(shell.max() + 1)
    copies = np.where(np.arange(shell.shape[2]), 2, 1).astype(np.float32) / grid.box**3
    total_energy, noise_energy = (
        np.bincount(shell.ravel(), (np.abs(transform) ** 2 * copies).ravel())
        for transform in (mean, noise)
    )

    def part(gain: Array) -> tuple[Array, float]:
        """The mean map under a gain for each shell, and its noise variance inside the mask."""
        filtered = mean * gain.astype(np.float32)[shell]
        density = fft.irfftn(filtered, (grid.box,) * 3, overwrite_x=True, workers=thread_count())
        return density, float(gain**2 @ noise_energy / support.sum())

    share = np.pad(fsc.clip(0, 1), (0, len(shells)))[: len(shells)]
    detail, variance = part(
        2 * share / (1 + share) * (1 - np.exp(-((shells / ENVELOPE_FROM_SHELL) ** 2)))
    )
    blur = max(grid.box / (2 * np.count_nonzero(fsc > 0.5)), 1)  # half the resolution, in voxels
    envelope = np.maximum(
        ndimage.gaussian_filter(detail**2, blur, truncate=3) - variance * support, 0
    )
    envelope = envelope / max(envelope.sum(), 1e-30) + ENVELOPE_FLOOR * support / support.sum()
    envelope /= envelope.sum()

    centres = [0.0]
    while centres[-1] < end:
        centres.append(max(centres[-1] + NARROWEST_BAND, centres[-1] * BAND_RATIO))
    result = np.zeros_like(envelope)
    for peak in np.eye(len(centres)):
        gain = np.interp(shells, centres, peak) * (shells < end)
        band, variance = part(gain)
        signal = envelope * max(float(gain**2 @ (total_energy - noise_energy)), 0)
        result += band * (signal / (signal + max(variance, 1e-30)))
    return Map(result, grid.pixel_size_angstrom).resampled(mask.grid)
