"""How evenly a set of views samples Fourier space."""

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry.grids import healpix_views
from cryorient.geometry.point_groups import PointGroup

SLAB = 0.15  # the sine of the angle within which a view's plane counts as reaching a direction
MOST_VIEWS = 20_000


def direction_sampling(views: Array, group: PointGroup) -> Array:
    """For evenly spread Fourier directions, how many of views (n, 3) reach each: 1 if uniform."""
    views = views[:: len(views) * len(group) // MOST_VIEWS + 1]
    mates = (views @ group.operators.transpose(0, 2, 1)).reshape(-1, 3).astype(np.float32)
    return (np.abs(healpix_views(6).astype(np.float32) @ mates.T) < SLAB).mean(axis=1) / SLAB


def view_coverage(views: Array, group: PointGroup) -> float:
    """The share of as many uniform views that would give a map with as little noise."""
    sampling = np.maximum(direction_sampling(views, group), 1e-3)
    return float(1 / (sampling.mean() * np.mean(1 / sampling)))
