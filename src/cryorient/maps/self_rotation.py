"""Find the axes on which a map best fits each point group.

Around a true n-fold axis, the transform has only angular orders that n divides. Order 0 is the
same under any rotation about the axis, so it is no evidence and is left out. This is the
self-rotation function (Rossmann and Blow 1962), by angular order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft
from scipy.spatial.transform import Rotation

from cryorient.arrays import Array
from cryorient.compute.threads import parallel_map, pieces
from cryorient.geometry import PointGroup, healpix_views, point_group, rotations_from_views
from cryorient.maps.molecule_extent import SIDE_PER_DIAMETER, CroppedMolecule, Rings

HIGHEST_FOLD = 32
AZIMUTHS = 96
# In periods across the molecule. Below the first, anything looks like an ellipsoid.
LOWEST, HIGHEST = 2.5, 12.0
AXES_TRIED, MOST_POLISHED = 3, 16
PROMISING = 0.2
NEARLY_SMOOTH, FINE_FOLD = 0.85, 8
SAME_AXIS, AZIMUTH_STEP_DEGREES = math.cos(math.radians(14)), 3
AXES_PER_TASK = 64
POLYHEDRAL = ("T", "O", "I")
GROUPS = (
    *(f"{kind}{fold}" for kind in "CD" for fold in range(2, HIGHEST_FOLD + 1)),
    *POLYHEDRAL,
)


@dataclass(frozen=True)
class Fit:
    """A group placed in a molecule.

    Attributes:
        frame: (3, 3) takes RELION's axes for the group to those of the map.
        centre: (3,) as `CroppedMolecule.centre`.
        score: the lowest correlation of the map's features with those of a symmetry mate.
    """

    group: PointGroup
    frame: Array
    centre: Array
    score: float


class SelfRotation:
    """How the power of a molecule, out to a radius in Fourier pixels, varies around every axis.

    Attributes:
        axes: (n, 3) over a hemisphere.
        power: (n, orders) as fractions of all that is not spherical.
        ring_frame: (3, 3) with z on the axis about which the map is most like a smooth ring,
        ring_fraction: and the fraction of that power which such a ring has too.
    """

    def __init__(self, molecule: CroppedMolecule, radius: float) -> None:
        self.molecule = molecule
        top = min(radius, HIGHEST * SIDE_PER_DIAMETER)
        self._set_band(top)
        views = healpix_views(math.ceil(0.75 * top))
        self.axes = views[: len(views) // 2 + math.ceil(1.5 * top)]
        self.power = self._scan()
        self.ring_frame = self._polish_ring(self.axes[self.power[:, 0].argmax()])
        self.ring_fraction = float(self._power(self.ring_frame[None])[0, 0])
        if self.ring_fraction > NEARLY_SMOOTH and radius > top:  # its subunits may be finer
            self._set_band(min(radius, 2 * top))
            self.power = self._scan()
        # The features of a thin ring show only very near its axis.
        self.axes = np.vstack([self.axes, self.ring_frame[:, 2]])
        self.power = np.vstack([self.power, self._power(self.ring_frame[None])])

    def is_warped_ring(self, group: PointGroup, smooth: float = NEARLY_SMOOTH) -> bool:
        """Whether a group is only the broad waves of a ring whose subunits are too fine to see."""
        is_low = group.name[0] in "CD" and int(group.name[1:]) < FINE_FOLD
        return is_low and self.ring_fraction > smooth

    def correlations(self, fold: int) -> Array:
        """(n,) the features' mean correlation under the rotations of an n-fold on each axis."""
        fraction = self.power[:, fold::fold].sum(axis=1) / self.power[:, 1:].sum(axis=1)
        return (fold * fraction - 1) / (fold - 1)

    @cached_property
    def fits(self) -> list[Fit]:
        """Every group, best first. The promising ones have their axes and centre refined."""
        fits = sorted(parallel_map(self.fit, map(point_group, GROUPS)), key=lambda fit: -fit.score)
        count = min(sum(fit.score > PROMISING for fit in fits) + 1, MOST_POLISHED)
        fits[:count] = parallel_map(self.polish, fits[:count])
        return sorted(fits, key=lambda fit: -fit.score)

    @property
    def scores(self) -> dict[str, float]:
        return {fit.group.name: fit.score for fit in self.fits}

    def fit(self, group: PointGroup) -> Fit:
        """The best place for a group among the axes of the scan."""
        tilting = group.operators[group.operators[:, 2, 2] < 1 - 1e-6]
        fold = len(group) - len(tilting)
        scores = self.correlations(fold) if fold < AZIMUTHS // 2 else self.power[:, 0]
        fits: list[Fit] = []
        while len(fits) < AXES_TRIED and (not fits or scores.max() > PROMISING):
            axis = self.axes[scores.argmax()]
            scores = np.where(np.abs(self.axes @ axis) > SAME_AXIS, -1, scores)
            frame = rotations_from_views(axis)
            if len(tilting):  # an operator that moves z fixes the azimuth
                period = (180 if group.name[0] == "D" else 360) / fold
                azimuths = np.linspace(
                    0, period, math.ceil(period / AZIMUTH_STEP_DEGREES) + 3, endpoint=False
                )
                frames = rotations_from_views(axis, azimuths)
                first, mates = (self._features(group, frames @ s) for s in (np.eye(3), tilting[0]))
                frame = frames[(first * mates.conj()).real.sum(axis=1).argmax()]
            fits.append(self._scored(group, frame, self.molecule.centre))
        return max(fits, key=lambda fit: fit.score)

    def polish(self, fit: Fit) -> Fit:
        group, stride = fit.group, math.ceil(len(fit.group) / 12) | 1
        operators = np.concatenate([group.operators[::stride], group.operators[[1, -1]]])

        def moved(change: Array) -> tuple[Array, Array]:
            rotation = Rotation.from_rotvec(change[:3]).as_matrix()
            return fit.frame @ rotation, fit.centre + change[3:] / 4

        def differences(change: Array) -> Array:
            frame, centre = moved(change)
            values = self.molecule.sample(self.rings, frame @ operators, centre)[:, :, ::2]
            return ((values - values.mean(axis=0)) * self._weights).view(np.float32).ravel()

        polished = self._scored(group, *moved(_least_squares(differences, 6)))
        return max(
            self._scored(group, fit.frame, fit.centre), polished, key=lambda each: each.score
        )

    def _set_band(self, top: float) -> None:
        radii = np.arange(min(LOWEST * SIDE_PER_DIAMETER, top / 2), top + 0.01, 1.3)
        self.rings = Rings.on(radii, AZIMUTHS, np.maximum(radii / 7, 2.6))
        # A protein's power falls about as the fourth power of the frequency.
        self._weights = np.sqrt(self.rings.in_shell @ radii**4).astype(np.float32)[:, None]

    def _scan(self) -> Array:
        frames = rotations_from_views(self.axes)
        tasks = pieces(len(frames), AXES_PER_TASK)
        return np.concatenate(parallel_map(lambda rows: self._power(frames[rows]), tasks))

    def _polish_ring(self, axis: Array) -> Array:
        def frame(tilt: Array) -> Array:
            return rotations_from_views(axis) @ Rotation.from_rotvec([*tilt, 0]).as_matrix()

        def features(tilt: Array) -> Array:
            return self._features(point_group("C1"), frame(tilt)[None]).view(np.float32).ravel()

        return frame(_least_squares(features, 2))

    def _scored(self, group: PointGroup, frame: Array, centre: Array) -> Fit:
        mates = self._features(group, frame @ group.operators, centre)
        mates /= np.maximum(np.linalg.norm(mates, axis=1, keepdims=True), 1e-30)
        return Fit(group, frame, centre, float((mates @ mates[0].conj()).real.min()))

    def _features(self, group: PointGroup, frames: Array, centre: Array | None = None) -> Array:
        values = self.molecule.sample(self.rings, frames, centre)
        return (features_of(values, self.rings, group) * self._weights).reshape(len(frames), -1)

    def _power(self, frames: Array) -> Array:
        values = without_sphere(self.molecule.sample(self.rings, frames), self.rings)
        series = fft.fft(values * self._weights, overwrite_x=True)
        power = (series.real**2 + series.imag**2).sum(axis=1, dtype=float) + 1e-30
        power[:, 1 : AZIMUTHS // 2] += power[:, : AZIMUTHS // 2 : -1]
        return power[:, : AZIMUTHS // 2] / power[:, : AZIMUTHS // 2].sum(axis=1, keepdims=True)


def without_sphere(values: Array, rings: Rings) -> Array:
    """Samples (n, rings, azimuths) less the mean of each shell."""
    means = values.real.mean(axis=2) @ rings.in_shell @ (rings.in_shell > 0).T
    return values - means[:, :, None].astype(np.float32)


def features_of(values: Array, rings: Rings, group: PointGroup) -> Array:
    """Samples less the featureless shape that has the group: a sphere, or a ring around z."""
    if group.name[0] in POLYHEDRAL:
        return without_sphere(values, rings)
    return values - values.mean(axis=2, keepdims=True)


def _least_squares(residuals: Callable[[Array], Array], count: int) -> Array:
    """Damped Gauss-Newton from zero, for parameters that are angles or like them."""
    x, step = np.zeros(count), 2e-3
    for _ in range(5):
        value = residuals(x)
        jacobian = np.array([residuals(x + step * unit) - value for unit in np.eye(count)]) / step
        normal = (jacobian @ jacobian.T).astype(float)
        normal += np.eye(count) * (2e-3 * normal.trace() + 1e-30)
        change = np.linalg.solve(normal, -(jacobian @ value))
        x += change
        if np.abs(change).max() < 1e-3:
            break
    return x
