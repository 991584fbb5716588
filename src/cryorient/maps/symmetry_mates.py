"""Whether a map, or the Fourier sums behind one, has a point group on that group's own axes.

Imposing a group that the molecule lacks gives a plausible, wrong map, whose halves agree well. But
points of the transform that a true operator relates differ by noise alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry import PointGroup, point_group
from cryorient.maps.projection import padded_transform, slices
from cryorient.maps.volume import Map

# From points (3, 16·n) in Fourier pixels to the transform there, and the variance of its noise.
# That is NaN where the transform is unknown.
Sampler = Callable[[Array], tuple[Array, Array]]

# Coarser shells look alike under most rotations, and finer ones add little.
SHELLS = range(3, 40)
RINGS, AZIMUTHS = 8, 38  # of the points on a hemisphere
OPERATORS_TESTED = 6
# An operator is broken if in so many shells its mates correlate less than this, by so many errors.
FEWEST_SHELLS, LEAST_CORRELATION, STANDARD_ERRORS = 3, 0.5, 2.5
# Another group is named only if its mates clearly correlate above this, noise and all.
NAMING_CORRELATION, HIGHEST_FOLD_NAMED = 0.3, 16
# Uneven views and CTFs distort a transform by up to this fraction of its power.
DISTORTION = 0.01


def _directions() -> Array:
    """(rings, azimuths, 3) on rings of equal area around z."""
    z = (np.arange(RINGS)[:, None] + 0.5) / RINGS
    azimuth = 2 * np.pi * (np.arange(AZIMUTHS) / AZIMUTHS + z)
    across = np.sqrt(1 - z**2)
    return np.stack(np.broadcast_arrays(across * np.cos(azimuth), across * np.sin(azimuth), z), 2)


@dataclass(frozen=True)
class MateTest:
    """A transform, out to a radius in Fourier pixels, that can be compared with its mates."""

    sample: Sampler
    radius: float

    @classmethod
    def of_map(cls, density: Map) -> "MateTest":
        """A map's noise is unknown, so only its coarser shells are judged."""
        radius = min(density.grid.box / 4, 16)
        transform = padded_transform(density, radius)

        def sample(points: Array) -> tuple[Array, Array]:
            tiles = points.reshape(3, -1, 16).transpose(1, 0, 2)
            values = slices(transform, np.eye(3)[None], tiles).ravel()
            return values, np.zeros(len(values))

        # A filtered map has nothing in some shells but the error of interpolation.
        test = cls(sample, radius + 2)
        power = (np.abs(test.at(np.eye(3)[None])[0][0]) ** 2).mean(axis=(1, 2))
        return cls(sample, SHELLS[0] + int((power > 1e-4 * power.max()).sum()))

    def at(self, operators: Array) -> tuple[Array, Array]:
        """Values and variances (operators, shells, rings, azimuths) at mates of fixed points."""
        radii = np.array([shell for shell in SHELLS if shell < self.radius] or SHELLS[:1])
        points = radii[:, None, None, None] * (_directions() @ operators.mT[:, None])[:, None]
        flat = np.ascontiguousarray(points.reshape(-1, 3).T, np.float32)
        values, variances = (part.reshape(points.shape[:-1]) for part in self.sample(flat))
        return values, variances

    def holds(self, group: PointGroup) -> bool:
        """False only if the data clearly break one of the group's operators."""
        return len(group) == 1 or not any(mates.are_unlike() for mates in self._features(group))

    def shows(self, group: PointGroup) -> bool:
        """True only if the data clearly have all of them."""
        return len(group) == 1 or all(mates.are_alike() for mates in self._features(group))

    def group_shown(self, declared: PointGroup) -> PointGroup:
        """The declared group if it holds. Else the largest that shows, on any program's axes."""
        if self.holds(declared):
            return declared
        folds = range(2, HIGHEST_FOLD_NAMED + 1)
        names = [f"{kind}{fold}" for fold in folds for kind in "CD"]
        names += [f"D{fold}Y" for fold in folds if fold % 2] + ["T", "O", "I", "I1", "I3", "I4"]
        by_size = sorted(map(point_group, [*names, "C1"]), key=len, reverse=True)
        for other in declared.other_settings():  # far likelier than another group
            if self.holds(other) and self._features(other)[0].are_alike():
                return other
        return next(filter(self.shows, by_size))

    def _features(self, group: PointGroup) -> list["_Mates"]:
        """A sphere has every group, and a smooth ring every Cn, so each is subtracted in turn."""
        spread = np.linspace(1, len(group) - 1, OPERATORS_TESTED).round().astype(int)
        values, variances = self.at(group.operators[np.unique([0, *spread])])
        is_known, variances = np.isfinite(variances), np.nan_to_num(variances)
        power = np.median(np.abs(values) ** 2, axis=(0, 2, 3), keepdims=True) + 1e-30
        variances += DISTORTION * power
        precisions = is_known / (variances + 0.3 * power) + 1e-9 / power
        shapes = [np.average(values.real, (0, 2, 3), precisions, keepdims=True)]
        if group.name[0] in "CD":
            shapes.append(np.average(values, 3, precisions, keepdims=True))
        return [_Mates(values - shape, variances, precisions) for shape in shapes]


@dataclass(frozen=True)
class _Mates:
    """Arrays (operators, shells, rings, azimuths). The first operator is the identity."""

    values: Array
    variances: Array
    precisions: Array

    def are_unlike(self) -> bool:
        signal = np.abs(self.values) ** 2 - self.variances
        return bool(self._clear_shells(-1, LEAST_CORRELATION * signal).max() >= FEWEST_SHELLS)

    def are_alike(self) -> bool:
        agreeing = self._clear_shells(1, NAMING_CORRELATION * np.abs(self.values) ** 2)
        return bool(agreeing.min() >= FEWEST_SHELLS) and not self.are_unlike()

    def _clear_shells(self, sign: int, power: Array) -> Array:
        """For each mate, in how many shells the cross power is clearly above, or below, a power."""
        weights = 1 / (1 / self.precisions[0] + 1 / self.precisions[1:])
        cross = (self.values[0] * self.values[1:].conj()).real
        excess = sign * weights * (cross - (power[0] + power[1:]) / 2)
        # A molecule fills part of its box, so a shell of radius r has some r² independent samples.
        independent = np.minimum((np.arange(excess.shape[1]) + SHELLS[0]) ** 2, RINGS * AZIMUTHS)
        errors = excess.std(axis=(2, 3)) / np.sqrt(independent)
        return (excess.mean(axis=(2, 3)) > STANDARD_ERRORS * errors).sum(axis=1)


def has_symmetry(density: Map, group: PointGroup) -> bool:
    return MateTest.of_map(density).holds(group)
