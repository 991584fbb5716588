"""Recognise the mask that was applied to images before they were stored."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.devices import device_of
from cryorient.imaging import distance_from_centre

SD_PER_MEDIAN_DEVIATION = 1.4826  # of a normal distribution
# Corners that vary by less than this fraction of the centre's variation have been filled in.
FLAT = 0.01
# Fewer images than this with flat corners are accidents, and show no mask.
FEWEST_MASKED = 3
# The pixels that a median is taken from. They fix a standard deviation to 5%.
PROBES = 512
# The rim starts at this fraction of the radius. It is the nearest thing to a background.
RIM = 0.8
# Noise-free projections have flat corners too. But a mask cuts through noise, in which the
# difference of adjacent pixels has a variance of at least this fraction of white noise's; or it
# leaves a step of more standard deviations than any molecule's outline.
ROUGHNESS, STEP = 0.5, 20.0
# A typical step at the edge, in standard deviations, that is more than a molecule's CTF fringe.
OFFSET = 0.25
# In standard deviations a pixel: a slope that would show if it were left in every image.
STEEP = 0.1


@dataclass(frozen=True, eq=False)
class Support:
    """Where images hold data: each is a constant, plus `weights` times what was recorded.

    Attributes:
        weights: (box, box) float32, from 1 inside to 0 outside.
        radius_pixels: within which the weights are 1; infinite with no mask.
        has_offset: whether the background inside the mask differs from the constant outside.
    """

    weights: Array
    radius_pixels: float = np.inf
    has_offset: bool = False

    @classmethod
    def whole(cls, box: int) -> "Support":
        return cls(np.ones((box, box), np.float32))

    @cached_property
    def area(self) -> float:
        """The pixels' worth of noise that an image holds."""
        return float(np.square(self.weights).sum())

    @cached_property
    def planes(self) -> Array:
        """(3, pixels) a constant and two gradients, orthogonal, with a mean square of 1 inside."""
        y, x = np.indices(self.weights.shape)
        terms = (self.weights * np.array([np.ones_like(x), x, y])).reshape(3, -1)
        return np.ascontiguousarray(np.linalg.qr(terms.T)[0].T * np.sqrt(self.area), np.float32)

    @cached_property
    def probes(self) -> Array:
        """Flat indices of some pixels, spread over the inside."""
        return _some(np.flatnonzero(self.weights == 1))

    @cached_property
    def background(self) -> Array:
        """Flat indices of the corners, or of the ring just inside a mask's edge."""
        return np.flatnonzero(
            background_of(len(self.weights), self.radius_pixels) & (self.weights == 1)
        )


def background_of(box: int, radius_pixels: float) -> Array:
    """(box, box) which pixels lie just inside a mask's radius; if that is infinite, the corners."""
    radii = distance_from_centre(box, 2)
    if np.isinf(radius_pixels):
        return radii > box / 2
    return (radii <= radius_pixels) & (radii >= min(RIM * radius_pixels, radius_pixels - 1.5))


def fill_values(images: Array) -> tuple[Array, Array]:
    """(n,) the value in the corners of (n, box, box) images on any device, and if they are flat."""
    device, (count, box, _) = device_of(images), images.shape
    radii, pixels = distance_from_centre(box, 2).ravel(), images.reshape(count, -1)
    corners, centre = (
        device.xp.sort(pixels[:, device.put(_some(np.flatnonzero(region)))], axis=1)
        for region in (radii >= min(0.62 * box, np.sort(radii)[-8]), radii <= max(box / 8, 2))
    )
    return corners[:, corners.shape[1] // 2], _range(corners) < FLAT * _range(centre)


def find_mask(images: Array, has_ctf: bool) -> Support | None:
    """The mask that some or all of a sample (n, box, box) share, if there is one.

    About the fill value, the size of a pixel is in proportion to the mask's weight there, whether
    it comes from noise or from an offset. So the weights are the median size over the images.
    """
    fill, is_flat = fill_values(images)
    if is_flat.sum() < min(FEWEST_MASKED, len(images)):
        return None
    images, box = images[is_flat] - fill[is_flat, None, None], images.shape[-1]
    radii, least_radius = distance_from_centre(box, 2), max(box / 8, 2)
    centre = radii <= least_radius
    images /= np.quantile(np.abs(images[:, centre]), 0.9, axis=1)[:, None, None]
    size, rings = np.median(np.abs(images), axis=0), np.rint(radii)
    profile = np.array([np.median(size[rings == ring]) for ring in np.unique(rings)])
    lit = size >= 0.2 * np.median(size[centre])

    plateau = np.quantile(size[lit], 0.6)
    start, end = (np.flatnonzero(profile > f * plateau).max(initial=0) for f in (0.85, 0.1))
    radius = float(start - (end - start) / 2 - 0.5)
    # Times a large offset, even the last thousandth of a soft edge stands above the noise.
    drops = -np.diff(profile) / _level_and_sd(images[:, centre])[1].mean()
    while radius > least_radius and drops[int(radius)] > max(STEEP, 1.2 * drops[int(radius) - 1]):
        radius -= 1
    rim = background_of(box, radius) & lit
    if radius < least_radius or not rim.any() or not (edge := np.median(size[rim])):
        return None

    level, sd = _level_and_sd(images[:, rim])
    adjacent = _level_and_sd(np.diff(images)[:, rim[:, 1:]])[1]
    roughness, step = np.median(adjacent / sd) ** 2 / 2, np.median(np.abs(level) / sd)
    # A CTF spreads some of a molecule into the corners, so with one only a mask leaves none.
    is_cut = not profile[-1] and (has_ctf or end == start)
    if not (is_cut or roughness > ROUGHNESS or step > STEP):
        return None
    weights = np.where((radii > radius) | ~lit, size / edge, 1).astype(np.float32)
    if not weights[weights < 0.5].any():  # a hard edge, whose weights are known exactly
        weights = (weights > 0).astype(np.float32)
    return Support(weights, radius, bool(step > OFFSET))


def _level_and_sd(values: Array) -> tuple[Array, Array]:
    level, sd = robust_spread(values)
    return level[:, 0], sd[:, 0] + 1e-9


def robust_spread(values: Array) -> tuple[Array, Array]:
    """(n, 1) the median of each row, and the standard deviation that its median deviation means."""
    sort, half = device_of(values).xp.sort, values.shape[1] // 2
    middle = sort(values, axis=1)[:, half, None]
    return middle, SD_PER_MEDIAN_DEVIATION * sort(abs(values - middle), axis=1)[:, half, None]


def _range(ordered: Array) -> Array:
    """(n,) of each sorted row, without the eighth at either end, which may be hot."""
    skipped = ordered.shape[1] // 8
    return ordered[:, -1 - skipped] - ordered[:, skipped]


def _some(indices: Array) -> Array:
    return np.sort(np.random.default_rng(0).permutation(indices)[:PROBES])
