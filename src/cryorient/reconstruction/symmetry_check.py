"""Notice poses whose symmetry lies on other axes than the named group's.

Imposing the group on the wrong axes gives a plausible, wrong map. The unsymmetrised Fourier sums
tell: points that a true operator relates differ by noise alone.
"""

from collections.abc import Sequence

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry import PointGroup, healpix_views, rotations_from_euler
from cryorient.maps.projection import PADDING
from cryorient.reconstruction.accumulator import FourierSums
from cryorient.reconstruction.inversion import sample_sums

SHELLS = (3, 40)
OPERATORS_TESTED = 8
FEWEST_SHELLS = 3
# Ratios of mismatches: random turns to a symmetry that shows, and a wrong setting to the right one.
SYMMETRY_SHOWS = 1.8
CLEARLY_WORSE = 1.5


def better_setting(sums: Sequence[FourierSums], group: PointGroup) -> PointGroup | None:
    """The group on other axes, if the total of some folded sums clearly has that instead."""
    best, best_ratio = None, CLEARLY_WORSE
    if not (others := group.other_settings()):
        return None
    random_turns = rotations_from_euler(
        np.random.default_rng(0).uniform(0, 360, (OPERATORS_TESTED, 3))
    )
    control = _mismatch(sums, random_turns)
    for other in others:
        own, theirs = (
            _mismatch(sums, _only_in(group, other)),
            _mismatch(sums, _only_in(other, group)),
        )
        shows = control > SYMMETRY_SHOWS * np.minimum(own, theirs)
        if shows.sum() >= FEWEST_SHELLS:
            # At some resolutions a ring or a shell fits any axes, so the clearest shells count.
            ratios = np.sort(own[shows] / theirs[shows])
            if (ratio := ratios[-FEWEST_SHELLS]) > best_ratio and np.median(ratios) > 1:
                best, best_ratio = other, ratio
    return best


def _only_in(group: PointGroup, other: PointGroup) -> Array:
    differences = np.abs(group.operators[:, None] - other.operators).max(axis=(2, 3))
    operators = group.operators[differences.min(axis=1) > 1e-6]
    return operators[:: max(len(operators) // OPERATORS_TESTED, 1)]


def _mismatch(sums: Sequence[FourierSums], operators: Array) -> Array:
    """(shells,) the mean squared difference between related points, weighted by precision."""
    radii = PADDING * np.arange(SHELLS[0], min(SHELLS[1], sums[0].grid.box // 2))
    points = radii[:, None, None] * healpix_views(6)

    def sample(turned: Array) -> tuple[Array, Array]:
        flat = np.ascontiguousarray(turned.reshape(-1, 3).T, np.float32)
        total = np.sum([sample_sums(part.voxels, flat) for part in sums], axis=0, dtype=float)
        real, imaginary, weight = total.reshape(3, *turned.shape[:-1])
        return (real + 1j * imaginary) / (weight + 1e-12), weight

    value, weight = sample(points)
    mate, mate_weight = sample(points @ operators[:, None].transpose(0, 1, 3, 2))
    precision = weight * mate_weight / (weight + mate_weight + 1e-12)
    return (precision * np.abs(value - mate) ** 2).sum(axis=(0, 2)) / (
        precision.sum(axis=(0, 2)) + 1e-12
    ) + 1e-30
