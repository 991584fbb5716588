"""How good neighbours are, where the true poses are known. This plays no part in finding them."""

import numpy as np

from cryorient.arrays import Array
from cryorient.classes.neighbours import Neighbours
from cryorient.geometry import PointGroup

MOST_IMAGES = 10_000


def viewing_angles_degrees(neighbours: Neighbours, views: Array, group: PointGroup) -> Array:
    """Between the true views (n, 3) of a sample of the images and those of their neighbours."""
    rows = np.arange(0, len(views), -(-len(views) // MOST_IMAGES))
    found = neighbours[rows]
    others = views[found.index] * np.where(found.mirror, -1, 1)[..., None]
    return group.view_distance_degrees(
        np.repeat(views[rows], found.index.shape[1], axis=0), others.reshape(-1, 3)
    )
