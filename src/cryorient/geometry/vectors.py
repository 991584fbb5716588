"""Rotation vectors. SciPy has them too, but takes as long to import as a small job to run."""

import numpy as np

from cryorient.arrays import Array


def rotations_from_vectors(vectors: Array) -> Array:
    """(..., 3, 3) rotations about (..., 3) vectors, by their lengths in radians (Rodrigues)."""
    turns = np.linalg.norm(vectors, axis=-1)[..., None, None] / (2 * np.pi)
    cross = np.cross(np.eye(3), vectors[..., None, :])
    return np.eye(3) + np.sinc(2 * turns) * cross + np.sinc(turns) ** 2 / 2 * (cross @ cross)
