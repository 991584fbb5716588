"""The part of a map that tells it from its mirror image.

Images of a nearly round molecule fit the mean of both hands almost as well as either. That mean is
a stable point of a refinement, and its half maps agree well, though it is right only at very low
resolution. A protein is never its own mirror image in detail, which gives the mean away.
"""

from dataclasses import replace

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry import PointGroup, rotations_from_euler
from cryorient.maps.fsc import compare_maps
from cryorient.maps.postprocessing import HalfMaps
from cryorient.maps.volume import Map

# The fraction is judged in the finer half of the shells where the half maps agree this well.
RELIABLE_FSC = 0.4
WHOLLY_CHIRAL = 0.5


def chiral_fraction(halves: HalfMaps, group: PointGroup) -> float:
    """Of the power that half maps share: ½ if they are unlike their mirror image, 0 if the same.

    Cn gives no mirror plane to test, and its axis fixes a molecule's hand early, so it counts as ½.
    """
    if group.name[0] == "C":
        return WHOLLY_CHIRAL
    end = round(halves.masked_fsc.crossing(RELIABLE_FSC) or halves.mask.grid.box / 2)
    shells = slice(max(end // 2, 1), end + 1)
    mirrored = _closest_mirror_image(halves.second, group)
    cross = compare_maps(halves.first, mirrored, halves.mask).fsc.values[shells].sum()
    return float(np.clip(1 - cross / max(halves.masked_fsc.values[shells].sum(), 1e-9), 0, 1) / 2)


def with_chiral_gain(density: Map, group: PointGroup, gain: float) -> Map:
    chiral = (density.density - _closest_mirror_image(density, group).density) / 2
    return replace(density, density=density.density + np.float32(gain - 1) * chiral)


def _closest_mirror_image(density: Map, group: PointGroup) -> Map:
    """Of those that have the group on the same axes."""
    inverted = replace(
        density,
        density=np.roll(density.density[::-1, ::-1, ::-1], 1 - density.grid.box % 2, (0, 1, 2)),
    )
    images = [inverted, *map(inverted.turned, _other_settings(group))]
    return max(images, key=lambda image: float(np.vdot(image.density, density.density)))


def _other_settings(group: PointGroup) -> list[Array]:
    """A rotation outside Dn or T that keeps its axes."""
    if group.name[0] == "D":
        return [rotations_from_euler(np.array([360 / len(group), 0, 0]))]
    return [np.diag([1.0, -1, -1])] if group.name == "T" else []
