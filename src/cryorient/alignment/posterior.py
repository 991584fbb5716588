"""From refined candidates to one pose and a confidence."""

import math

import numpy as np
from scipy import special

from cryorient.alignment.gauss_newton import DROPPED, Candidates
from cryorient.arrays import Array
from cryorient.geometry import PointGroup

CONFIDENCE_DEGREES = 5.0
# Noise and the reference's own errors make peaks look higher and narrower than they are. So
# differences in height are divided by the first of these, and variances multiplied by the second.
TEMPERATURE = 2.5
WIDENING = 1.8
MOST_PEAKS = 4
STEPS_IN_BASIN = 1.7
# A turn of one radian changes an image about as much as a shift of this share of the box.
LEVER = 0.12
# Fine detail confirms a right pose and adds little to a wrong one. A particle is in doubt until
# refinement has lifted its score by this much over the whole coarse posterior.
CONVINCING_GAIN = 8.0
CONVINCING_CONFIDENCE = 0.85

# The origin is in fractions of the box, and the score is the log posterior density at the peak.
# The evidence is the log-likelihood summed over poses, and the particle score its lead over junk's.
ALIGNMENT = np.dtype(
    [
        ("rotation", float, (3, 3)),
        ("origin", float, 2),
        ("confidence", float),
        ("score", float),
        ("evidence", float),
        ("particle_score", float),
        ("doubtful", bool),
        ("usable", bool),
    ]
)


def summarise(
    candidates: Candidates, group: PointGroup, angle_step: float, origin_precision: float
) -> Array:
    """(n,) ALIGNMENT records: the posterior mean within each image's likeliest basin.

    Each surviving candidate stands for a Gaussian peak, and each dropped one for its coarse cell.
    The confidence is their mass within `CONFIDENCE_DEGREES` of the answer.
    """
    image = np.arange(len(candidates.scores))
    peaks = (image[:, None], np.argsort(-candidates.scores, axis=1)[:, :MOST_PEAKS])
    rotations, scores = candidates.rotations[peaks], candidates.scores[peaks]
    mass = np.exp((scores - scores[:, :1]) / TEMPERATURE)

    mates = group.operators @ rotations[:, :, None]  # (n, peaks, operators, 3, 3)
    in_basin = 1 + 2 * math.cos(STEPS_IN_BASIN * angle_step)
    traces = _traces(rotations, mates)
    neighbours = (traces.max(axis=3) > in_basin) * mass[:, None]
    centre = (neighbours.sum(axis=2) + 1e-3 * mass).argmax(axis=1)
    weights = neighbours[image, centre] / neighbours[image, centre].sum(axis=1, keepdims=True)
    nearest = mates[
        image[:, None], np.arange(scores.shape[1]), traces[image, centre].argmax(axis=2)
    ]
    left, _, right = np.linalg.svd(np.einsum("np,npij->nij", weights, nearest))
    mean = left @ right

    distances = np.arccos(np.clip((np.einsum("nij,npij->np", mean, nearest) - 1) / 2, -1, 1))
    variances = np.maximum(WIDENING * candidates.variances[peaks], math.radians(0.2) ** 2)
    near = special.chndtr(
        math.radians(CONFIDENCE_DEGREES) ** 2 / variances, 3, distances**2 / variances
    )
    # A coarse cell is wider than a peak along each of five parameters, and so holds more mass.
    wider = np.maximum(angle_step**2 / (2 * np.pi * candidates.variances[peaks][:, :1]), 1) ** 2.5
    elsewhere = (
        _traces(candidates.rotations, group.operators @ mean[:, None, None]).max(axis=(2, 3))
        < in_basin
    )
    rivals = np.where(elsewhere & (candidates.scores == DROPPED), candidates.coarse_scores, DROPPED)
    rival_mass = wider * np.exp(np.minimum(rivals - scores[:, :1], 0))

    found = np.empty(len(image), ALIGNMENT)
    found["rotation"], found["score"] = mean, scores[:, 0]
    found["origin"] = np.einsum("np,npi->ni", weights, candidates.origins[peaks])
    found["confidence"] = (
        (mass * near).sum(axis=1) / (mass.sum(axis=1) + rival_mass.sum(axis=1))
    ).clip(0, 1)
    turn_volumes = (2 * np.pi * candidates.variances[peaks]) ** 1.5 * len(group) / (8 * np.pi**2)
    shift_shares = np.minimum(candidates.variances[peaks] * LEVER**2 * origin_precision, 1)
    found["evidence"] = special.logsumexp(scores, axis=1, b=turn_volumes * shift_shares)
    gain = scores[:, 0] - special.logsumexp(candidates.coarse_scores, axis=1)
    found["doubtful"] = (gain < CONVINCING_GAIN) | (found["confidence"] < CONVINCING_CONFIDENCE)
    return found


def _traces(rotations: Array, mates: Array) -> Array:
    """tr(R·Mᵀ) of rotations (n, a, 3, 3) with mates (n, b, g, 3, 3): (n, a, b, g)."""
    n, count = rotations.shape[:2]
    products = rotations.reshape(n, count, 9) @ mates.reshape(n, -1, 9).transpose(0, 2, 1)
    return products.reshape(n, count, *mates.shape[1:3])
