"""The expectation step of 2D classification: every class and angle, at shifts near the last.

A reference serves two classes: number 2·k is reference k, and 2·k + 1 its mirror image, which is
the opposite view.
"""

import numpy as np
from scipy import special

from cryorient.alignment.likelihood import ScalePrior, likeliest_scale, log_posterior
from cryorient.arrays import Array
from cryorient.classes.kmeans import Assignment
from cryorient.classes.references import Fits, References
from cryorient.compute.lanes import WIDTH
from cryorient.imaging.fourier_batch import FourierBatch
from cryorient.imaging.steerable import Layout

# References are fitted to the scale factors, so their mean is 1. Ice varies by about this much.
SCALE_PRIOR = ScalePrior(1.0, 0.2)
LEAST_SCALE = 0.05
ANGLES_PER_ORDER, FEWEST_ANGLES = 2, 32
FINE_ANGLES = 240


def expect(
    batch: FourierBatch,
    references: References,
    log_priors: Array,
    trials: Array,
    origin_variance: float,
) -> tuple[Fits, Array]:
    """The likeliest fits, and (n, classes) log likelihoods over that of noise, at any angle.

    Args:
        batch: weighted images, on the host.
        log_priors: (classes,), which are −∞ for those that take no images.
        trials: (n, shifts, 2) origins, in fractions of the box.
    """
    templates, (count, shifts) = references.templates, trials.shape[:2]
    layout, images = templates.basis.layout, np.arange(count)
    moved = templates.basis.expand(batch.transforms, trials.reshape(-1, 2), images.repeat(shifts))
    shift_priors = -(trials**2).sum(axis=2) / (2 * origin_variance)
    shift_priors -= shift_priors.max(axis=1, keepdims=True)
    match, spread = _best_matches(layout, moved, shift_priors, templates.coefficients)
    norm = (templates.ring_weights(batch.transforms) @ templates.ring_power).repeat(2, axis=1)
    match, spread = match[:, : norm.shape[1]], spread[:, : norm.shape[1]]
    scales = np.maximum(likeliest_scale(match, norm, SCALE_PRIOR), LEAST_SCALE)
    log_likelihoods = log_posterior(match, norm, scales, SCALE_PRIOR) + spread

    best = (log_likelihoods + log_priors).argmax(axis=1)
    label, mirror, scale = best // 2, best % 2 == 1, scales[images, best]
    moved = moved.reshape(count, shifts, -1)
    moved[mirror] = moved[mirror].conj()
    by_angle = scale[:, None, None] * _by_angle(layout, moved, references.coefficients[label])
    by_shift = special.softmax(by_angle.max(axis=2) + shift_priors, axis=1)
    origins = np.einsum("ns,nsi->ni", by_shift, trials)
    angle = by_angle[images, by_shift.argmax(axis=1)].argmax(axis=1) * (2 * np.pi / FINE_ANGLES)
    return Fits(Assignment(label, mirror, angle), origins, scale), log_likelihoods


def _best_matches(
    layout: Layout, moved: Array, shift_priors: Array, blocks: Array
) -> tuple[Array, Array]:
    """(n, classes) X at the best shift and angle, and what a mean over angles adds to the score."""
    count, shifts = shift_priors.shape
    angles = 8 * int(max(ANGLES_PER_ORDER * layout.orders.max(), FEWEST_ANGLES) / 8)
    offsets = np.zeros((count, len(blocks), 2, WIDTH), np.float32)
    peak, spread = np.empty((2, *offsets.shape), np.float32)
    for cells in layout.score_cells(
        moved, shift_priors.ravel(), np.full(count, shifts), offsets, blocks, angles
    ):
        scores = np.ascontiguousarray(np.moveaxis(cells.scores, 3, 0))
        peak[cells.images] = top = scores.max(axis=0)
        scores -= top
        np.exp(np.maximum(scores, -30, out=scores), out=scores)
        spread[cells.images] = np.log(scores.mean(axis=0))
    # These cells hold the mirror image on side 0, because a reference is an image's own expansion.
    peak, spread = (
        values[:, :, ::-1].swapaxes(2, 3).reshape(count, -1) for values in (peak, spread)
    )
    return peak / 2, spread


def _by_angle(layout: Layout, images: Array, references: Array) -> Array:
    """(n, shifts, angles) 2X, for images (n, shifts, ·) rotated against a reference (n, ·) each."""
    series = np.add.reduceat(images * references[:, None].conj(), layout.starts[:-1], axis=2)
    phases = np.outer(layout.orders, np.arange(FINE_ANGLES) * 2 * np.pi / FINE_ANGLES)
    waves = np.stack([np.cos(phases), -np.sin(phases)], axis=1, dtype=np.float32)
    pairs = series.view(np.float32).reshape(-1, 2 * len(layout.orders))
    return (pairs @ waves.reshape(-1, FINE_ANGLES)).reshape(*images.shape[:2], -1)
