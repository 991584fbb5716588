"""Fit each image's elastic strain, so that a squashed molecule is not taken for an asymmetric one.

Under a linear map A, a molecule's transform at k is the rigid one at Aᵀk (Bracewell and others
1993). So an image is still a central slice, along a 3×2 matrix that need not be orthonormal:
a rotation, times a 2×2 magnification.
"""

from dataclasses import replace

import numpy as np

from cryorient.alignment.likelihood import ScalePrior
from cryorient.arrays import Array
from cryorient.geometry import Poses
from cryorient.imaging.fourier_batch import FourierBatch
from cryorient.maps.projection import slices

# The prior on a step, in each entry of the matrix: 5%, or 3°. It only restrains low-SNR images.
STEP_SD = 0.05
SHIFT_SD = 0.02  # of the box, likewise
DIFFERENCE_STEP = 0.1  # in Fourier pixels


def fit_strain(
    transform: Array, batch: FourierBatch, poses: Poses, scale: ScalePrior
) -> tuple[FourierBatch, Poses]:
    """One Gauss-Newton step in pose, scale factor and strain, for weighted images.

    Returns the same images with their strain in `magnifications`, and their poses.
    """
    count, disc = len(batch), batch.disc
    centred = batch.centred(poses.origins_angstrom)
    planes = poses.rotations[:, :, :2] @ batch.magnifications
    # A third coordinate of 1 offsets the slice along each of the map's axes.
    points = np.concatenate([disc.frequencies, np.ones_like(disc.frequencies[:, :1])], axis=1)
    offsets = np.broadcast_to(DIFFERENCE_STEP * np.eye(4, 3, -1)[:, :, None], (count, 4, 3, 1))
    matrices = np.concatenate([np.repeat(planes[:, None], 4, axis=1), offsets], axis=3)
    values = slices(transform, matrices.reshape(-1, 3, 3), points).reshape(count, 4, -1)
    root = np.sqrt(centred.weights).reshape(count, 1, -1)
    values *= np.float32(scale.mean) * root
    signal = values[:, :1]
    terms = np.empty((count, 10, signal.shape[2]), np.complex64)  # 9 derivatives, and the residual
    slopes = (values[:, 1:] - signal) / np.float32(DIFFERENCE_STEP)
    np.multiply(slopes, disc.flat[0], out=terms[:, 0:6:2])
    np.multiply(slopes, disc.flat[1], out=terms[:, 1:6:2])
    np.multiply(signal, np.complex64(2j * np.pi) * disc.flat, out=terms[:, 6:8])
    terms[:, 8:9] = signal
    terms[:, 9:] = centred.values.reshape(root.shape) / np.maximum(root, 1e-15) - signal
    parts = terms.view(np.float32)
    sums = 2 * (parts[:, :9] @ parts.transpose(0, 2, 1)).astype(float)
    prior = np.diag(np.repeat([STEP_SD, SHIFT_SD, scale.sd / scale.mean], [6, 2, 1]) ** -2.0)
    step = np.linalg.solve(sums[:, :, :9] + prior, sums[:, :, 9:])[:, :, 0]
    step /= (1 + step[:, 8:]).clip(0.5)  # the derivatives were those of an image of mean scale
    rotations, magnifications = _polar(planes + step[:, :6].reshape(count, 3, 2))
    origins = poses.origins_angstrom + step[:, 6:8] * batch.grid.side_angstrom
    return replace(batch, magnifications=magnifications), Poses(rotations, origins)


def _polar(planes: Array) -> tuple[Array, Array]:
    """Rotations R (n, 3, 3) and symmetric M (n, 2, 2), with `planes` = R[:, :, :2] @ M."""
    left, _, right = np.linalg.svd(planes, full_matrices=False)
    axes = left @ right
    rotations = np.dstack([axes, np.cross(axes[:, :, 0], axes[:, :, 1])])
    return rotations, axes.transpose(0, 2, 1) @ planes
