"""Score a lattice of rotations around each image's own, at every trial shift."""

import math

import numpy as np

from cryorient.alignment.gauss_newton import Candidates
from cryorient.alignment.likelihood import log_likelihood
from cryorient.alignment.plan import GridPlan
from cryorient.arrays import Array
from cryorient.compute.lanes import WIDTH, kernel, load, rotate_phase, spread, store, tasks, total
from cryorient.compute.threads import pieces
from cryorient.geometry import Poses
from cryorient.geometry.vectors import rotations_from_vectors
from cryorient.imaging.disc import IMAGINARY, REAL, WEIGHT, FourierDisc
from cryorient.imaging.fourier_batch import FourierBatch
from cryorient.maps.projection import interpolate

MOST_STEPS_IN_RANGE = 4
# In edges of a body-centred cubic lattice: to a point's nearest neighbours, and from any place to
# the nearest point.
NEIGHBOUR_DISTANCE, COVERING_RADIUS = 3**0.5 / 2, 5**0.5 / 4


class LocalGrid:
    """Small rotations, and shifts (·, 3) with their log priors, at the band of a global search.

    A kernel multiplies each image by its slices. One matrix product then gives every shift.
    """

    def __init__(
        self,
        transform: Array,
        plan: GridPlan,
        disc: FourierDisc,
        scale: float,
        shifts: Array,
        range_radians: float,
    ) -> None:
        tiles = disc.tiles_within(plan.radius)
        self._transform, self._scale, self._shifts = transform, scale, shifts
        self._frequencies, self._taper = disc.frequencies[:tiles], disc.spread_shells(plan.taper)
        self._offsets = rotation_lattice(range_radians, plan.angle_step)
        phases = 2 * np.pi * disc.flat[:, : tiles * WIDTH].T @ shifts[:, :2].T
        self._waves = np.vstack([np.cos(phases), np.sin(phases)], dtype=np.float32)

    def candidates(self, batch: FourierBatch, starts: Poses, most: int) -> Candidates:
        """The best rotations of each image, each at the best of the shifts and its own origin."""
        rotations = starts.rotations[:, None] @ self._offsets
        origins = starts.origins_angstrom / batch.grid.side_angstrom
        scores, shift = self.score(batch, rotations, origins)
        best = np.arange(len(batch))[:, None], np.argsort(-scores, axis=1)[:, :most]
        found = Candidates.empty(*best[1].shape)
        found.rotations[:] = rotations[best]
        is_own = shift[best][..., None] < 0
        found.origins[:] = np.where(is_own, origins[:, None], self._shifts[shift[best], :2])
        found.scores[:] = found.coarse_scores[:] = scores[best]
        return found

    def score(self, batch: FourierBatch, rotations: Array, origins: Array) -> tuple[Array, Array]:
        """Scores (n, rotations) at the best shift, and its number, or −1 for the own origin."""
        device, shape = batch.device, rotations.shape[:2]
        planes = (rotations[..., :2] @ batch.magnifications[:, None]).reshape(-1, 3, 2)
        poses = planes.astype(np.float32), np.repeat(np.arange(len(batch)), shape[1])
        planes, images, origins = device.put((*poses, origins.astype(np.float32)))
        fixed = (*map(device.keep, (self._transform, self._frequencies, self._taper)), origins)
        waves, log_priors = device.keep(self._waves), device.keep(self._shifts)[:, 2]
        sums, shifted = (device.xp.empty((len(planes), 2), np.float32) for _ in range(2))
        for piece in pieces(len(planes), device.piece_bytes // (4 * len(waves)) + 1):
            count = piece.stop - piece.start
            terms = device.xp.empty((count, 2, len(self._frequencies), WIDTH), np.float32)
            own = (planes[piece], images[piece], terms, sums[piece])
            device.run(_multiply_slices, count, batch.transforms, *fixed, *own)
            matches = terms.reshape(count, -1) @ waves + log_priors / (2 * self._scale)
            shifted[piece, 0], shifted[piece, 1] = matches.max(axis=1), matches.argmax(axis=1)
        (at_origin, norms), (at_best, shift) = (a.T for a in device.get((sums, shifted)))
        scores = log_likelihood(np.maximum(at_origin, at_best), norms, self._scale)
        return scores.reshape(shape), np.where(at_origin >= at_best, -1, shift).astype(int).reshape(
            shape
        )


@kernel
def _multiply_slices(
    count: int,
    transforms: Array,
    reference: Array,
    frequencies: Array,
    taper: Array,
    origins: Array,
    planes: Array,
    images: Array,
    terms: Array,
    sums: Array,
) -> None:
    """For each pose, the `terms` c·F·conj V, and in `sums` its match at its origin and its norm."""
    for pose in tasks(count):
        image, plane, match, norm = images[pose], planes[pose], spread(0), spread(0)
        for tile in range(len(frequencies)):
            u, v = load(frequencies, (tile, 0)), load(frequencies, (tile, 1))
            x, y = u * plane[0, 0] + v * plane[0, 1], u * plane[1, 0] + v * plane[1, 1]
            value = interpolate(reference, x, y, u * plane[2, 0] + v * plane[2, 1])[0]
            a, b = value[0] * load(taper, (tile,)), value[1] * load(taper, (tile,))
            real = load(transforms, (image, tile, REAL))
            imaginary = load(transforms, (image, tile, IMAGINARY))
            real, imaginary = real * a + imaginary * b, imaginary * a - real * b
            store(terms, (pose, 0, tile), real)
            store(terms, (pose, 1, tile), imaginary)
            phase = u * -origins[image, 0] - v * origins[image, 1]
            match += rotate_phase(real, imaginary, phase)[0]
            norm += load(transforms, (image, tile, WEIGHT)) * (a * a + b * b)
        sums[pose, 0], sums[pose, 1] = total(match), total(norm)


def rotation_lattice(range_radians: float, step_radians: float) -> Array:
    """(·, 3, 3) a body-centred cubic lattice of small rotations, the identity among them.

    It is as dense as a grid of that step, or thinner where the range is very many steps. The
    identity stands alone only where its own cell covers the range.
    """
    edge = 2 ** (1 / 3) * max(step_radians, range_radians / MOST_STEPS_IN_RANGE)
    if range_radians <= COVERING_RADIUS * edge:
        return np.eye(3)[None]
    edge = min(edge, 0.999 * range_radians / NEIGHBOUR_DISTANCE)
    count = math.ceil(range_radians / edge)
    corners = np.indices([2 * count + 1] * 3).reshape(3, -1).T - count
    vectors = edge * np.concatenate([corners, corners + 0.5])
    within = np.linalg.norm(vectors, axis=1) <= range_radians
    return rotations_from_vectors(vectors[within])
