"""The distribution of viewing directions, by kernel density estimation on the sphere."""

import math

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry import PointGroup, healpix_views

NSIDE = 12
MOST_VIEWS = 20_000
KERNEL_WIDTHS_DEGREES = (6, 9, 14, 20, 30, 50)
# Other data sets will favour other views, so no view is ever ruled out.
UNIFORM_FRACTION = 0.1


def fit_view_density(views: Array, half: Array, group: PointGroup) -> Array:
    """The density of unit vectors (n, 3) at `healpix_views(NSIDE)`, relative to uniform.

    The kernel's width is the one with which each `half` (n,) best predicts the other.
    """
    cells = healpix_views(NSIDE).astype(np.float32)
    step = math.ceil(len(views) / MOST_VIEWS)
    nearest = _nearest(views[::step], cells)
    counts = np.array(
        [np.bincount(nearest[half[::step] == h], minlength=len(cells)) for h in (0, 1)]
    )
    mates = np.zeros(counts.shape, np.float32)
    for operator in group.operators:
        moved = _nearest(cells @ operator, cells)
        mates += [np.bincount(moved, own, len(cells)) for own in counts]
    cosines = cells @ cells.T
    best_score, best = 0.0, np.ones(len(cells))
    for width in KERNEL_WIDTHS_DEGREES:
        kernel = np.exp(np.maximum((cosines - 1) / math.radians(width) ** 2, -30))
        smooth = mates @ kernel / kernel.sum(axis=0)
        smooth /= np.maximum(smooth.mean(axis=1, keepdims=True), 1e-20)
        densities = UNIFORM_FRACTION + (1 - UNIFORM_FRACTION) * smooth
        if (score := (counts * np.log(densities[::-1])).sum()) > best_score:
            best_score, best = score, densities.mean(axis=0, dtype=float)
    return best


def log_view_prior(density: Array, views: Array) -> Array:
    """The log of a fitted density at unit vectors (n, 3)."""
    cells = healpix_views(math.isqrt(len(density) // 12)).astype(np.float32)
    return np.log(density[_nearest(views, cells)])


def _nearest(views: Array, cells: Array) -> Array:
    parts = np.array_split(views.astype(np.float32), len(views) // 256 + 1)
    return np.concatenate([(part @ cells.T).argmax(axis=1) for part in parts])
