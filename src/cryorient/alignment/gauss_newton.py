"""Gauss-Newton refinement of candidate poses at rising resolution, dropping those that lag."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cryorient.alignment.derivatives import linearise
from cryorient.alignment.likelihood import ScalePrior, likeliest_scale, log_posterior
from cryorient.arrays import Array
from cryorient.compute.devices import device_of
from cryorient.compute.lanes import inline, kernel, scalar_tasks, tasks, thread

DROPPED = -1e30
ROTATION_PRECISION = 10.0  # per radian²: keeps steps small along an axis that the data do not fix
SMALLEST_SCALE = 0.1  # of its mean


class Candidates(NamedTuple):
    """Up to `most` poses for each of n images.

    Attributes:
        rotations: (n, most, 3, 3).
        origins: (n, most, 2), as fractions of the box.
        log_view_priors: (n, most).
        coarse_scores: (n, most) log posterior densities on the coarse grid, or DROPPED.
        scores: (n, most) the same after the latest refinement.
        scales: (n, most) the scale factors.
        variances: (n, most) of the rotation about one axis, in radians².
    """

    rotations: Array
    origins: Array
    log_view_priors: Array
    coarse_scores: Array
    scores: Array
    scales: Array
    variances: Array

    @classmethod
    def empty(cls, n: int, most: int) -> "Candidates":
        rotations = np.tile(np.eye(3), (n, most, 1, 1))
        zeros = np.zeros((n, most))
        return cls(
            rotations,
            np.zeros((n, most, 2)),
            zeros,
            zeros + DROPPED,
            zeros + DROPPED,
            zeros + 1,
            zeros + 1,
        )


class Priors(NamedTuple):
    """Gaussian priors on the scale factor and on the origin, which is in fractions of the box."""

    scale: ScalePrior
    origin_x: float
    origin_y: float
    origin_precision: float


class Stage(NamedTuple):
    """One round of refinement.

    Attributes:
        tiles: of the disc, which set the resolution.
        steps: at most this many, and none after one that gains less than `tolerance`.
        survivors: at most this many candidates go on,
        margin, margin_fraction: and only those within `margin + fraction·signal` of the best.
        same_radians: of two candidates as close as this, only the better goes on.
    """

    tiles: int
    steps: int
    tolerance: float
    survivors: int
    margin: float
    margin_fraction: float
    same_radians: float


class Images(NamedTuple):
    """Weighted transforms, their disc's frequencies, and float32 magnifications (n, 2, 2)."""

    transforms: Array
    frequencies: Array
    magnifications: Array


def refine(
    transform: Array,
    images: Images,
    operators: Array,
    priors: Priors,
    stages: Sequence[Stage],
    candidates: Candidates,
) -> Candidates:
    """Run the stages on the device that holds the transforms. The result is on the host."""
    device = device_of(images.transforms)
    transform = device.keep(transform)
    images, operators, candidates = device.put((images, operators, candidates))
    candidates.scales.fill(priors.scale.mean)
    signals = device.xp.empty_like(candidates.scales)
    for stage in stages:
        state = (stage, candidates, signals)
        device.run(_climb, signals.size, transform, images, priors, *state)
        ranked = device.workspace(len(signals), signals.shape[1:], np.int64)
        device.run(_prune, len(signals), operators, ranked, *state)
    return device.get(candidates)


@kernel
def _climb(
    count: int,
    transform: Array,
    images: Images,
    priors: Priors,
    stage: Stage,
    candidates: Candidates,
    signals: Array,
) -> None:
    """One task for each candidate. `signals` gets the most log-likelihood that it could explain."""
    step, hessian = thread.local.array(5, np.float64), thread.local.array((5, 5), np.float64)
    rotation, origin = thread.local.array((3, 3), np.float32), thread.local.array(2, np.float32)
    for task in tasks(count):
        image, c = divmod(task, signals.shape[1])
        if candidates.scores[image, c] <= DROPPED:
            signals[image, c] = 0
            continue
        _copy_pose(candidates.rotations[image, c], candidates.origins[image, c], rotation, origin)
        image_transform, magnification = images.transforms[image], images.magnifications[image]
        scale, previous, reached, length, signal = (
            candidates.scales[image, c],
            DROPPED,
            0.0,
            1.0,
            0.0,
        )
        for _ in range(stage.steps):
            match, norm = linearise(
                transform,
                image_transform,
                images.frequencies,
                stage.tiles,
                magnification,
                rotation,
                origin,
                scale,
                step,
                hessian,
            )
            scale, score = _add_priors(priors, match, norm, origin, step, hessian)
            signal, gain = max(signal, scale**2 * norm), _solve(hessian, step) / 2
            if score < previous:  # the last step overshot
                length /= 2
            previous, reached = score, score + length * gain
            _rotate(rotation, length * step[0], length * step[1], length * step[2])
            origin[0] += length * step[3]
            origin[1] += length * step[4]
            if gain < stage.tolerance:
                break
        _copy_pose(rotation, origin, candidates.rotations[image, c], candidates.origins[image, c])
        candidates.scores[image, c] = reached + candidates.log_view_priors[image, c]
        candidates.variances[image, c] = _rotation_variance(hessian, step)
        candidates.scales[image, c], signals[image, c] = scale, signal


@inline
def _copy_pose(rotation: Array, origin: Array, to_rotation: Array, to_origin: Array) -> None:
    to_origin[0], to_origin[1] = origin[0], origin[1]
    for i in range(3):
        for j in range(3):
            to_rotation[i, j] = rotation[i, j]


@inline
def _add_priors(
    priors: Priors, match: float, norm: float, origin: Array, gradient: Array, hessian: Array
) -> tuple[float, float]:
    """Add the priors' derivatives. Returns the best scale, and the log posterior with it."""
    scale = max(likeliest_scale(match, norm, priors.scale), SMALLEST_SCALE * priors.scale.mean)
    dx, dy = origin[0] - priors.origin_x, origin[1] - priors.origin_y
    gradient[3] -= priors.origin_precision * dx
    gradient[4] -= priors.origin_precision * dy
    for i in range(5):
        hessian[i, i] += ROTATION_PRECISION if i < 3 else priors.origin_precision
    penalty = priors.origin_precision * (dx * dx + dy * dy) / 2
    return scale, log_posterior(match, norm, scale, priors.scale) - penalty


@kernel
def _prune(
    count: int,
    operators: Array,
    workspace: Array,
    stage: Stage,
    candidates: Candidates,
    signals: Array,
) -> None:
    """One task for each image."""
    same = 1 + 2 * math.cos(stage.same_radians)
    for image in scalar_tasks(count):
        scores, rotations = candidates.scores[image], candidates.rotations[image]
        ranked, signal = workspace[image % len(workspace)], 0.0
        for c in range(len(scores)):  # an insertion sort, best first
            place, signal = c, max(signal, signals[image, c])
            while place and scores[ranked[place - 1]] < scores[c]:
                ranked[place] = ranked[place - 1]
                place -= 1
            ranked[place] = c
        threshold, kept = scores[ranked[0]] - stage.margin - stage.margin_fraction * signal, 0
        for c in ranked:
            survives = kept < stage.survivors and scores[c] >= threshold and scores[c] > DROPPED
            for better in ranked[:kept]:
                survives = survives and _overlap(rotations[c], rotations[better], operators) < same
            if survives:
                ranked[kept] = c
                kept += 1
            else:
                scores[c] = DROPPED


@inline
def _rotation_variance(factor: Array, column: Array) -> float:
    """The mean of the first three diagonal entries of (L·Lᵀ)⁻¹, for a Cholesky factor L.

    `column` (5,) is scratch.
    """
    variance = 0.0
    for axis in range(3):
        for i in range(axis, 5):
            rest = 1.0 if i == axis else 0.0
            for k in range(axis, i):
                rest -= factor[i, k] * column[k]
            column[i] = rest / factor[i, i]
            variance += column[i] ** 2 / 3
    return variance


@inline
def _solve(matrix: Array, vector: Array) -> float:
    """Solve in place, leaving the Cholesky factor in the lower triangle. Returns vᵀ·M⁻¹·v."""
    size, gain = len(vector), 0.0
    for i in range(size):
        for j in range(i + 1):
            rest = matrix[i, j]
            for k in range(j):
                rest -= matrix[i, k] * matrix[j, k]
            matrix[i, j] = math.sqrt(max(rest, 1e-9)) if i == j else rest / matrix[j, j]
        for k in range(i):
            vector[i] -= matrix[i, k] * vector[k]
        vector[i] /= matrix[i, i]
        gain += vector[i] ** 2
    for i in range(size - 1, -1, -1):
        for k in range(i + 1, size):
            vector[i] -= matrix[k, i] * vector[k]
        vector[i] /= matrix[i, i]
    return gain


@inline
def _rotate(rotation: Array, x: float, y: float, z: float) -> None:
    """Rotate about the rotation's own axes by a small vector. Cayley's form stays orthogonal."""
    x, y, z = x / 2, y / 2, z / 2
    scale = 2 / (1 + x * x + y * y + z * z)
    for row in range(3):
        a, b, c = rotation[row, 0], rotation[row, 1], rotation[row, 2]
        p, q, r = b * z - c * y, c * x - a * z, a * y - b * x
        rotation[row, 0] = a + scale * (p + q * z - r * y)
        rotation[row, 1] = b + scale * (q + r * x - p * z)
        rotation[row, 2] = c + scale * (r + p * y - q * x)


@inline
def _overlap(first: Array, second: Array, operators: Array) -> float:
    """The largest trace of S·first·secondᵀ."""
    best = -1.0
    for s in range(len(operators)):
        trace = 0.0
        for i in range(3):
            for j in range(3):
                trace += operators[s, i, j] * (
                    first[j, 0] * second[i, 0]
                    + first[j, 1] * second[i, 1]
                    + first[j, 2] * second[i, 2]
                )
        best = max(best, trace)
    return best
