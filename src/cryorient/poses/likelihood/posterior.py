"""From refined candidates to one pose and a confidence."""

import math

import numpy as np
from scipy import special

from cryorient.arrays import Array
from cryorient.geometry import PointGroup
from cryorient.poses.likelihood.fine import Candidates

CONFIDENCE_DEGREES = 5.0
# The height of a noisy peak overstates its mass, so differences between peaks are softened.
TEMPERATURE = 1.5
MOST_PEAKS = 8


def summarise(candidates: Candidates, group: PointGroup, basin_radians: float) -> tuple[Array, Array, Array]:
    """The posterior mean within the likeliest basin: rotations, origins and confidence (n,).

    Each candidate stands for a Gaussian peak. The confidence is their mass within
    `CONFIDENCE_DEGREES` of the answer.
    """
    image = np.arange(len(candidates.scores))[:, None]
    peaks = np.argsort(-candidates.scores, axis=1)[:, :MOST_PEAKS]
    rotations, origins, _, scores, variances = (values[image, peaks] for values in candidates)
    mass = special.softmax(scores / TEMPERATURE, axis=1)

    mates = group.operators @ rotations[:, :, None]  # (n, peaks, operators, 3, 3)
    traces = rotations.reshape(*peaks.shape, 9) @ mates.reshape(len(image), -1, 9).transpose(0, 2, 1)
    traces = traces.reshape(*peaks.shape, *mates.shape[1:3])
    in_basin = (traces.max(axis=3) > 1 + 2 * math.cos(basin_radians)) * mass[:, None]
    centre = (in_basin.sum(axis=2) + 1e-3 * mass).argmax(axis=1)
    weights = in_basin[image[:, 0], centre]
    weights /= weights.sum(axis=1, keepdims=True)
    nearest = mates[image, np.arange(peaks.shape[1]), traces[image[:, 0], centre].argmax(axis=2)]
    left, _, right = np.linalg.svd(np.einsum("np,npij->nij", weights, nearest))
    mean = left @ right

    distances = np.arccos(np.clip((np.einsum("nij,npij->np", mean, nearest) - 1) / 2, -1, 1))
    variances = np.maximum(variances, math.radians(0.2) ** 2)
    near = special.chndtr(math.radians(CONFIDENCE_DEGREES) ** 2 / variances, 3, distances**2 / variances)
    return mean, np.einsum("np,npi->ni", weights, origins), (mass * near).sum(axis=1).clip(0, 1)
