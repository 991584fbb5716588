"""Shaded views of a map's surface, along its axes."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cryorient.arrays import Array
from cryorient.imaging import Grid
from cryorient.maps.volume import Map

VIEW_PIXELS = 176
# The surface encloses this fraction of a soft mask, which shows helices and hides most noise.
ENCLOSED_FRACTION = 0.07
LIGHT = np.array([-0.35, 0.5, 0.79])  # right, up, and towards the viewer
# The axes of [z, y, x] that point towards the viewer, up and right. Each frame is right-handed.
VIEWS = {"z": (0, 1, 2), "x": (2, 0, 1), "y": (1, 2, 0)}


@dataclass(frozen=True)
class Surface:
    """One view, with y upwards.

    Attributes:
        brightness: (pixels, pixels) from 0 to 1, and NaN where the ray meets nothing.
        points_angstrom: (3, pixels, pixels) where it meets the surface, as (z, y, x).
    """

    brightness: Array
    points_angstrom: Array

    def values_of(self, volume: Map) -> Array:
        """(pixels, pixels) another map at the surface."""
        indices = self.points_angstrom / volume.pixel_size_angstrom + volume.grid.box // 2
        return ndimage.map_coordinates(volume.density, indices, order=1, mode="nearest")

    def picture(self, colours: Array) -> Array:
        """(pixels, pixels, 3) on white, from one RGB colour or one for each pixel."""
        return np.nan_to_num(self.brightness[..., None] * colours, nan=1.0).clip(0, 1)


def surfaces(density: Map, mask: Map) -> dict[str, Surface]:
    """The masked map from the positive end of each axis, filling the picture."""
    inside = mask.density > mask.density.max() / 2
    masked = (density.density - density.solvent_level) * mask.density
    level = float(np.quantile(masked[inside], 1 - ENCLOSED_FRACTION))
    reach = np.abs(np.argwhere(masked >= level) - density.grid.box // 2).max() + 2
    grid = Grid(VIEW_PIXELS, 2 * float(reach) * density.pixel_size_angstrom / VIEW_PIXELS)
    fine = Map(masked - level, density.pixel_size_angstrom).resampled(grid)
    return {name: _surface(fine, axes) for name, axes in VIEWS.items()}


def _surface(density: Map, axes: tuple[int, int, int]) -> Surface:
    """Where the map first rises above zero."""
    volume, box = density.density.transpose(axes), density.grid.box
    rows, columns = np.indices((box, box))
    from_front = (volume > 0)[::-1].argmax(axis=0)
    plane = box - 1 - from_front
    within, before = (volume[np.minimum(plane + step, box - 1), rows, columns] for step in (0, 1))
    height = plane + (within / np.maximum(within - before, 1e-30)).clip(0, 1)
    points = np.stack([height, rows, columns])

    def slope(step: Array) -> Array:
        behind, ahead = (
            ndimage.map_coordinates(volume, points + sign * step[:, None, None], order=1)
            for sign in (-1, 1)
        )
        return behind - ahead

    normals = np.stack([slope(step) for step in np.eye(3)[::-1]], axis=2)
    normals /= np.linalg.norm(normals, axis=2, keepdims=True) + 1e-30
    # Parts that are far away, or lie below their surroundings, are darker.
    height = np.where(within > 0, height, 0)
    hollow = ((ndimage.gaussian_filter(height, box / 30) - height) / (0.12 * box)).clip(0, 1)
    brightness = (0.3 + 0.75 * (normals @ LIGHT).clip(0)) * (0.6 + 0.5 * height / box)
    brightness = np.where(within > 0, brightness * (1 - 0.45 * hollow), np.nan)
    return Surface(brightness, (points[np.argsort(axes)] - box // 2) * density.pixel_size_angstrom)
