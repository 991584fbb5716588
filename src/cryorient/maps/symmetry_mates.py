"""Whether a map has a point group, on that group's own axes."""

import numpy as np

from cryorient.geometry import PointGroup, healpix_views, rotations_from_views
from cryorient.imaging.disc import FourierDisc
from cryorient.maps.projection import padded_transform, slices
from cryorient.maps.volume import Map

SYMMETRIC_ENOUGH = 0.8  # for `symmetry_correlation`


def symmetry_correlation(density: Map, group: PointGroup) -> float:
    """The lowest correlation of the map, less its radial mean, with a symmetry mate."""
    radius = min(density.grid.box / 4, 16)
    disc, transform = FourierDisc.of(density.grid.box, radius), padded_transform(density, radius)
    planes = rotations_from_views(healpix_views(2))[:, :, :2]
    mates = np.array(
        [slices(transform, operator @ planes, disc.frequencies) for operator in group.operators]
    )
    mates = ((mates - mates.mean(axis=(0, 1))) * disc.counted * disc.radii).reshape(len(group), -1)
    mates /= np.maximum(np.linalg.norm(mates, axis=1, keepdims=True), 1e-30)
    return float((mates @ mates[0].conj()).real.min())
