"""Refuse to impose a group that the images, in their poses, do not have."""

from collections.abc import Sequence

import numpy as np

from cryorient.arrays import Array
from cryorient.errors import InputError
from cryorient.geometry import PointGroup
from cryorient.maps.symmetry_mates import MateTest
from cryorient.particles import Particles
from cryorient.reconstruction.accumulator import Accumulator

# A voxel's noise is Σ t²·|data|² for interpolation weights t, and the sums hold Σ t·|data|². The
# ratio of the two averages 0.11 after two interpolations, and is seldom more than this.
INTERPOLATION_VARIANCE = 0.2


def require_symmetry(sums: Sequence[Accumulator], group: PointGroup, particles: Particles) -> None:
    """Judge the total of some folded sums, before any symmetry is imposed on them."""

    def sample(points: Array) -> tuple[Array, Array]:
        real, imaginary, weight, power = np.sum([own.sample(points) for own in sums], 0, float)
        is_empty = weight <= 0
        weight[is_empty] = 1
        variances = INTERPOLATION_VARIANCE * power / weight**2
        variances[is_empty] = np.nan
        return (real + 1j * imaginary) / weight, variances

    shown = MateTest(sample, sums[0].grid.box // 2).group_shown(group)
    if shown == group:
        return
    if shown in group.other_settings():
        axis = " (two-fold on y, as in cryoSPARC)" if shown.name.endswith("Y") else ""
        cause = f"symmetry {shown}{axis}, which is {group} on other axes; pass --symmetry {shown}"
    else:
        cause = (
            f"symmetry {shown}, not {group}; pass --symmetry {shown}, "
            "or --force-symmetry to average a nearly symmetric molecule"
        )
    raise InputError(f"{particles.path}: the poses show {cause}")
