"""Local resolution, from the correlation of band-passed half maps in a moving window.

It is the windowed FSC of Cardone, Heymann and Steven (2013), with the filter before the window.
"""

import numpy as np
from scipy import fft, ndimage

from cryorient.arrays import Array
from cryorient.compute.threads import parallel_map
from cryorient.maps.fsc import GOLD_STANDARD_FSC
from cryorient.maps.shells import transform_of
from cryorient.maps.volume import Map, cropped_transform, fourier_radii

# The bands run from a third of the overall resolution's frequency to 1.6 times it.
BAND_RANGE, BAND_COUNT = (0.3, 1.6), 14
# With these two, a window holds some 400 independent samples, so its FSC is known to 0.05.
BAND_HALF_WIDTH = 0.17  # as a fraction of the band's frequency
WINDOW_WAVELENGTHS = 1.5  # the standard deviation of the Gaussian window
WINDOWS_PER_SIDE = 40


def local_resolution(first: Map, second: Map, mask: Map, resolution_angstrom: float) -> Map:
    """In Å at each voxel, and zero outside the mask.

    Wide bands bridge dips of the FSC, so it is scaled to a median no better than the overall one.
    """
    grid, cutoff = first.grid, max(own.cutoff_angstrom or 0 for own in (first, second))
    last = grid.side_angstrom / max(cutoff, 2 * grid.pixel_size_angstrom)
    low, high = np.multiply(BAND_RANGE, grid.side_angstrom / resolution_angstrom)
    shells = np.geomspace(low, min(high, last), BAND_COUNT)
    transforms = [transform_of(own.density * mask.density) for own in (first, second)]
    curves = np.array(parallel_map(lambda shell: _local_fsc(transforms, shell, last), shells))

    # Each step between bands counts as far as the curve has stayed above the threshold.
    excess = np.minimum.accumulate(curves) - GOLD_STANDARD_FSC
    passed = (excess[:-1] / np.maximum(excess[:-1] - excess[1:], 1e-9)).clip(0, 1)
    reached = shells[0] + np.tensordot(np.diff(shells), passed, 1)
    smooth = ndimage.gaussian_filter(reached, 0.7)
    nearness = np.abs(_separations(WINDOWS_PER_SIDE, grid.box)) * WINDOWS_PER_SIDE
    resolutions = _on_each_axis(grid.side_angstrom / smooth, (1 - nearness).clip(0))
    typical = np.median(resolutions[mask.density > mask.density.max() / 2])
    resolutions *= max(resolution_angstrom / typical, 1)
    return Map(resolutions * (mask.density > 0.01), grid.pixel_size_angstrom)


def _local_fsc(transforms: list[Array], shell: float, last_shell: float) -> Array:
    """(windows, windows, windows) in the band around a shell."""
    width = max(BAND_HALF_WIDTH * shell, 1.5)
    box = min(fft.next_fast_len(int(2.2 * (shell + width)) + 2, real=True), len(transforms[0]))
    radii = fourier_radii(box)
    gain = (1 - np.abs(radii - float(shell)) / float(width)).clip(0) * (radii <= last_shell)
    a, b = (fft.irfftn(cropped_transform(own, box) * gain, (box,) * 3) for own in transforms)
    # Cropping keeps the corner of the box in place, not its centre.
    centre = len(transforms[0]) // 2 / len(transforms[0]) - box // 2 / box
    distances = _separations(box, WINDOWS_PER_SIDE, centre) * shell / WINDOW_WAVELENGTHS
    window = np.exp(-np.minimum(distances**2 / 2, 20))
    cross, power = (_on_each_axis(own, window) for own in (a * b, (a * a + b * b) / 2))
    return cross / np.maximum(power, 1e-6 * power.max() + 1e-30)


def _separations(rows: int, columns: int, offset: float = 0.0) -> Array:
    """(rows, columns) between the points of two centred, periodic grids, in sides of the box."""
    first, second = ((np.arange(count) - count // 2) / count for count in (rows, columns))
    return (first[:, None] - offset - second + 0.5) % 1 - 0.5


def _on_each_axis(volume: Array, matrix: Array) -> Array:
    volume, matrix = volume.astype(np.float32, copy=False), matrix.astype(np.float32)
    for _ in range(3):
        volume = np.tensordot(volume, matrix, (0, 0))
    return volume
