"""How evenly a set of views samples Fourier space."""

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry.grids import healpix_views
from cryorient.geometry.point_groups import PointGroup

SLAB = 0.15  # the sine of the angle within which a view's plane counts as reaching a direction
MOST_VIEWS = 20_000
# A belt of views is missing if it is this wide to each side, and holds under this fraction of all.
MISSING_DEGREES, MISSING_FRACTION = 10, 0.01


def direction_sampling(views: Array, group: PointGroup) -> Array:
    """For evenly spread Fourier directions, how many of views (n, 3) reach each: 1 if uniform."""
    mates = _mates(views, group, MOST_VIEWS)
    return (np.abs(healpix_views(6).astype(np.float32) @ mates.T) < SLAB).mean(axis=1) / SLAB


def view_coverage(views: Array, group: PointGroup) -> float:
    """The sampling efficiency of views (n, 3), relative to uniform orientations."""
    sampling = np.maximum(direction_sampling(views, group), 1e-3)
    return float(1 / (sampling.mean() * np.mean(1 / sampling)))


def missing_views(views: Array, group: PointGroup) -> str | None:
    """Name the widest belt that views (n, 3) avoid. The map is smeared along its axis."""
    axes = np.vstack([np.eye(3), healpix_views(6)[:216]]).astype(np.float32)
    sines = np.abs(axes @ _mates(views, group, MOST_VIEWS // 10).T)
    rank = int(MISSING_FRACTION * sines.shape[1])
    gaps = np.degrees(np.arcsin(np.partition(sines, rank)[:, rank].clip(0, 1)))
    best = np.argmax(gaps + 2 * (np.arange(len(axes)) < 3))  # a near tie goes to x, y or z
    if gaps[best] < MISSING_DEGREES:
        return None
    belt = f"{90 - gaps[best]:.0f}° to {90 + gaps[best]:.0f}°"
    if best == 2:
        return f"side views, with tilts of {belt}, so the map is smeared along z"
    axis = "xy"[best] if best < 2 else "({:.2f}, {:.2f}, {:.2f})".format(*axes[best])
    return f"views {belt} from {axis}, so the map is smeared along that axis"


def _mates(views: Array, group: PointGroup, most: int) -> Array:
    views = views[:: len(views) * len(group) // most + 1]
    return (views @ group.operators.mT).reshape(-1, 3).astype(np.float32)
