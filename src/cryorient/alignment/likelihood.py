"""The likelihood of an image in a pose (Sigworth 1998; Scheres 2012).

An image's transform is F = a·c·exp(2πi k·o)·V(R·k) + noise, for a scale factor a, the CTF c, the
origin o, the rotation R and the reference V. With the match X = Σ Re(c·F·conj V)/σ² and the norm
N = Σ c²·|V|²/σ², its log-likelihood, over that of noise alone, is 2aX − a²N.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from cryorient.arrays import Array
from cryorient.imaging.fourier_batch import FourierBatch
from cryorient.maps.projection import slices

# These serve NumPy's arrays, and a kernel's numbers and lanes.
_everywhere = register_jitable(forceinline=True, fastmath=True, error_model="numpy")


class ScalePrior(NamedTuple):
    """A Gaussian prior on an image's scale factor."""

    mean: float
    sd: float


@_everywhere
def log_likelihood(match: Any, norm: Any, scale: Any) -> Any:
    return scale * (2 * match - scale * norm)


@_everywhere
def likeliest_scale(match: Any, norm: Any, prior: ScalePrior) -> Any:
    """It may be negative, which callers rule out."""
    precision = 1 / (2 * prior.sd * prior.sd)
    return (match + precision * prior.mean) / (norm + precision)


@_everywhere
def log_posterior(match: Any, norm: Any, scale: Any, prior: ScalePrior) -> Any:
    deviation = (scale - prior.mean) * (1 / prior.sd)
    return log_likelihood(match, norm, scale) - deviation * deviation * 0.5


def projections(transform: Array, batch: FourierBatch, rotations: Array) -> Array:
    """(n, ..., tiles, 16) V at the samples of each image, for its rotations (n, ..., 3, 3)."""
    magnifications = batch.magnifications.reshape(-1, *[1] * (rotations.ndim - 3), 2, 2)
    planes = rotations[..., :2] @ magnifications
    values = slices(transform, planes.reshape(-1, 3, 2), batch.disc.frequencies)
    return values.reshape(*planes.shape[:-2], *values.shape[1:])


def products(batch: FourierBatch, signal: Array) -> Array:
    """(2, n, ..., tiles, 16) the terms of X and N, for centred images and their `projections`."""
    shape = (len(batch), *[1] * (signal.ndim - 3), *batch.transforms.shape[1:])
    real, imaginary, weight = np.moveaxis(batch.transforms.reshape(shape), -2, 0)
    return np.array(
        [real * signal.real + imaginary * signal.imag, weight * (signal.real**2 + signal.imag**2)]
    )


def residuals(batch: FourierBatch, signal: Array, scales: Array) -> FourierBatch:
    """Centred images less their `projections`, at scale factors (n,)."""
    expected = scales.astype(np.float32)[:, None, None] * batch.weights * signal
    return batch.with_planes(batch.values - expected, batch.weights)
