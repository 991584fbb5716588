"""Search near poses that came from elsewhere: score a few turns and every shift, then refine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from cryorient.alignment.gauss_newton import Candidates
from cryorient.alignment.plan import GridPlan
from cryorient.arrays import Array
from cryorient.compute.devices import device_of
from cryorient.compute.lanes import WIDTH
from cryorient.geometry import Poses
from cryorient.imaging.disc import IMAGINARY, REAL, WEIGHT, FourierDisc
from cryorient.maps.projection import slices

MOST_STEPS_IN_RANGE = 4


@dataclass(frozen=True)
class LocalGrid:
    """Turns about each image's own pose, at the band and steps of a global search.

    Attributes:
        transform: the reference's padded transform.
        contrast: the mean contrast factor.
        side_angstrom: of the reference's box.
        starts: the poses to search around.
        range_degrees: how far from them to turn.
    """

    transform: Array
    plan: GridPlan
    disc: FourierDisc
    contrast: float
    side_angstrom: float
    starts: Poses
    range_degrees: float

    def for_rows(self, rows: Array) -> "LocalGrid":
        return replace(self, starts=self.starts[rows])

    def candidates(self, spectra: Array, shifts: Sequence[Array], most: int) -> Candidates:
        """The best turns of each image, each at the best of its trial shifts and its own origin."""
        tiles = self.disc.tiles_within(self.plan.radius)
        frequencies, flat = self.disc.frequencies[:tiles], self.disc.flat[:, : tiles * WIDTH]
        gain = self.contrast * self.disc.spread_shells(self.plan.taper)[:tiles].ravel()
        spectra = device_of(spectra).get(spectra[:, :tiles])
        real, imaginary, weight = (
            spectra[:, :, plane].reshape(len(spectra), -1) for plane in (REAL, IMAGINARY, WEIGHT)
        )
        data, weight = 2 * gain * (real + 1j * imaginary), gain**2 * weight
        turns = _turns(math.radians(self.range_degrees), self.plan.angle_step)
        found = Candidates.empty(len(spectra), most)
        for i, trials in enumerate(shifts):
            own_origin = [*self.starts.origins_angstrom[i] / self.side_angstrom, 0]
            trials = np.vstack([trials, own_origin], dtype=np.float32)
            phases = 2 * np.pi * trials[:, :2] @ flat
            rotations = self.starts.rotations[i] @ turns
            signal = slices(self.transform, rotations[:, :, :2], frequencies)
            signal = signal.reshape(len(turns), -1)
            waves = np.stack([np.cos(phases), np.sin(phases)], axis=2).reshape(len(trials), -1)
            matches = (data[i] * signal.conj()).view(np.float32) @ waves.T + trials[:, 2]
            scores = matches.max(axis=1) - (signal.real**2 + signal.imag**2) @ weight[i]
            best = np.argsort(-scores)[:most]
            found.rotations[i, : len(best)] = rotations[best]
            found.origins[i, : len(best)] = trials[matches[best].argmax(axis=1), :2]
            found.coarse_scores[i, : len(best)] = scores[best]
        found.scores[:] = found.coarse_scores
        return found


def _turns(range_radians: float, step_radians: float) -> Array:
    """(turns, 3, 3) a body-centred cubic lattice of small rotations, the identity among them.

    It is as dense as a grid of that step, or thinner where the range is very many steps.
    """
    edge = 2 ** (1 / 3) * max(step_radians, range_radians / MOST_STEPS_IN_RANGE)
    count = math.ceil(range_radians / edge)
    corners = np.indices([2 * count + 1] * 3).reshape(3, -1).T - count
    vectors = edge * np.concatenate([corners, corners + 0.5])
    return Rotation.from_rotvec(
        vectors[np.linalg.norm(vectors, axis=1) <= range_radians]
    ).as_matrix()
