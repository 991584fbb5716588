"""Maps of a data set, and of its two half sets."""

from dataclasses import replace

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry import PointGroup
from cryorient.maps.volume import Map
from cryorient.particles.sources import ParticleSource
from cryorient.reconstruction.accumulator import Accumulator
from cryorient.reconstruction.backprojection import backproject
from cryorient.reconstruction.inversion import RELION_WEIGHT_FLOOR
from cryorient.reconstruction.symmetry_check import require_symmetry
from cryorient.reconstruction.weighted_poses import WeightedPoses

# For maps that images are aligned to, far above RELION's floor: a voxel that few images reach
# should shrink, not fill with noise.
REFERENCE_WEIGHT_FLOOR = 0.2


def half_maps(
    images: ParticleSource,
    poses: WeightedPoses,
    half: Array,
    group: PointGroup,
    *,
    check_symmetry: bool = False,
    weight_floor: float = REFERENCE_WEIGHT_FLOOR,
    with_whole: bool = False,
    title: str | None = "Reconstructing",
) -> list[Map]:
    """The maps of the rows where `half` (n,) is 0 and where it is 1, and if asked, of both.

    Args:
        check_symmetry: refuse a group that the images do not have in these poses.
    """
    maps, kept = [], []
    for h in (0, 1):
        (sums,) = backproject(images, [poses.times(half == h)], title and f"{title} half {h + 1}")
        maps.append(solve(sums, images, group, weight_floor))
        if with_whole or (check_symmetry and len(group) > 1):
            kept.append(sums)
        del sums  # or two grids would be held at once
    if check_symmetry and kept:
        require_symmetry(kept, group, images.particles)
    if with_whole:
        kept[0].voxels += kept.pop().voxels
        maps.append(solve(kept.pop(), images, group, weight_floor))
    return maps


def solve(
    sums: Accumulator,
    images: ParticleSource,
    group: PointGroup,
    weight_floor: float = RELION_WEIGHT_FLOOR,
) -> Map:
    """The map of some images' sums. It records where a filter has ended their data."""
    last_shell = images.recorded.nonzero()[0].max(initial=1)
    is_cut = last_shell + 1 < min(sums.grid.box // 2, images.radius)
    cutoff = sums.grid.side_angstrom / last_shell if is_cut else None
    # Next to an empty shell, voxels have only slivers of weight, and would be all noise.
    is_filled = images.recorded & np.append(images.recorded[1:], True)
    prior = np.where(is_filled, 0, np.finfo(np.float32).max / 2)
    return replace(sums.solve(group, prior, weight_floor), cutoff_angstrom=cutoff)
