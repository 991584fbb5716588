"""Gauss-Newton refinement of candidate poses at rising resolution, dropping those that lag."""

import math
from typing import NamedTuple

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.lanes import inline, kernel
from cryorient.poses.likelihood.derivatives import linearise

DROPPED = -1e30
TURN_PRECISION = 10.0  # per radian²: keeps steps small along an axis that the data do not fix
SMALLEST_CONTRAST = 0.1  # of its mean


class Candidates(NamedTuple):
    """Up to `most` poses for each of n images.

    Attributes:
        rotations: (n, most, 3, 3).
        origins: (n, most, 2), as fractions of the box.
        log_view_priors: (n, most).
        coarse_scores: (n, most) log posterior densities on the coarse grid, or DROPPED.
        scores: (n, most) the same after the latest refinement.
        variances: (n, most) of the rotation about one axis, in radians².
    """

    rotations: Array
    origins: Array
    log_view_priors: Array
    coarse_scores: Array
    scores: Array
    variances: Array

    @classmethod
    def empty(cls, n: int, most: int) -> "Candidates":
        rotations = np.tile(np.eye(3), (n, most, 1, 1))
        zeros = np.zeros((n, most))
        return cls(
            rotations, np.zeros((n, most, 2)), zeros, zeros + DROPPED, zeros + DROPPED, zeros + 1
        )


class Priors(NamedTuple):
    """Gaussian priors on the contrast and on the origin, which is in fractions of the box."""

    contrast_mean: float
    contrast_precision: float
    origin_x: float
    origin_y: float
    origin_precision: float


class Stage(NamedTuple):
    """One round of refinement.

    Attributes:
        tiles: of the disc, which set the resolution.
        steps: at most this many, and none after one that gains less than `tolerance`.
        survivors: at most this many candidates go on,
        margin, margin_share: and only those within `margin + margin_share·signal` of the best.
        same_radians: of two candidates as close as this, only the better goes on.
    """

    tiles: int
    steps: int
    tolerance: float
    survivors: int
    margin: float
    margin_share: float
    same_radians: float


@kernel
def refine(
    transform: Array,
    spectra: Array,
    frequencies: Array,
    magnifications: Array,
    operators: Array,
    priors: Priors,
    stage: Stage,
    candidates: Candidates,
    contrasts: Array,
) -> None:
    """Run one stage on noise-weighted spectra. Changes `candidates` and `contrasts` (n, most)."""
    step, hessian = np.empty(5), np.zeros((5, 5))
    for image in range(len(spectra)):
        scores, signal = candidates.scores[image], 0.0
        for c in np.flatnonzero(scores > DROPPED):
            rotation, origin = candidates.rotations[image, c], candidates.origins[image, c]
            previous, length = DROPPED, 1.0
            for _ in range(stage.steps):
                match, norm = linearise(
                    transform,
                    spectra[image],
                    frequencies,
                    stage.tiles,
                    magnifications[image],
                    rotation,
                    origin,
                    contrasts[image, c],
                    step,
                    hessian,
                )
                contrasts[image, c], score = _add_priors(priors, match, norm, origin, step, hessian)
                signal = max(signal, contrasts[image, c] ** 2 * norm)
                gain = _solve(hessian, step) / 2
                if score < previous:  # the last step overshot
                    length /= 2
                previous = score
                scores[c] = score + length * gain + candidates.log_view_priors[image, c]
                _turn(rotation, length * step[0], length * step[1], length * step[2])
                origin[0] += length * step[3]
                origin[1] += length * step[4]
                if gain < stage.tolerance:
                    break
            candidates.variances[image, c] = _turn_variance(hessian)
        _prune(scores, candidates.rotations[image], operators, stage, signal)


@inline
def _add_priors(
    priors: Priors, match: float, norm: float, origin: Array, gradient: Array, hessian: Array
) -> tuple[float, float]:
    """Add the priors' derivatives. Returns the best contrast, and the log posterior with it."""
    mean, precision = priors.contrast_mean, priors.contrast_precision
    contrast = max(
        (2 * match + precision * mean) / (2 * norm + precision), SMALLEST_CONTRAST * mean
    )
    dx, dy = origin[0] - priors.origin_x, origin[1] - priors.origin_y
    gradient[3] -= priors.origin_precision * dx
    gradient[4] -= priors.origin_precision * dy
    for i in range(5):
        hessian[i, i] += TURN_PRECISION if i < 3 else priors.origin_precision
    penalty = precision * (contrast - mean) ** 2 + priors.origin_precision * (dx * dx + dy * dy)
    return contrast, 2 * contrast * match - contrast**2 * norm - penalty / 2


@inline
def _prune(scores: Array, rotations: Array, operators: Array, stage: Stage, signal: float) -> None:
    same = 1 + 2 * math.cos(stage.same_radians)
    ranked, kept = np.argsort(-scores), 0
    threshold = scores[ranked[0]] - stage.margin - stage.margin_share * signal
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
def _turn_variance(factor: Array) -> float:
    """The mean of the first three diagonal entries of (L·Lᵀ)⁻¹, for a Cholesky factor L."""
    variance, column = 0.0, np.zeros(5)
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
def _turn(rotation: Array, x: float, y: float, z: float) -> None:
    """Turn about the rotation's own axes by a small vector. Cayley's form stays orthogonal."""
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
