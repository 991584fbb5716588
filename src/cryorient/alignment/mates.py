"""A search among the symmetry mates of known poses, for symmetry relaxation."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from cryorient.alignment.engine import BatchSearch
from cryorient.alignment.image_model import ImageModel
from cryorient.alignment.likelihood import log_likelihood, projections
from cryorient.alignment.posterior import PosePosterior
from cryorient.arrays import Array
from cryorient.compute.device import CPU
from cryorient.imaging.fourier_batch import FourierBatch
from cryorient.reconstruction.weighted_poses import WeightedPoses

POSES_PER_TASK = 256


@dataclass(frozen=True)
class MateSearch:
    """For centred residuals of a symmetric map, against the part of a map that breaks the group.

    Attributes:
        rotations: (·, 3, 3) for every row.
        operators: (mates, 3, 3).
    """

    rotations: Array
    operators: Array
    seconds_per_image: float = 0.0  # it has no kernel that a GPU could take

    @property
    def images_per_task(self) -> int:
        return POSES_PER_TASK // len(self.operators)

    def radius(self, model: ImageModel) -> float:
        return model.limit

    def prepare(self, model: ImageModel, index: int) -> BatchSearch:
        transform = model.references[index].transform

        def search(batch: FourierBatch) -> PosePosterior:
            match, norms = self.sums(transform, batch.on(CPU))
            norm = norms.diagonal(axis1=1, axis2=2)
            scores = log_likelihood(match, norm, model.scale.mean)
            poses = WeightedPoses(
                self.operators @ self.rotations[batch.rows, None],
                np.zeros((*scores.shape, 2)),
                np.ones(scores.shape),
                special.softmax(scores, axis=1),
            )
            evidence = np.logaddexp.reduce(scores, axis=1) - np.log(len(self.operators))
            return PosePosterior.of_poses(poses, evidence)

        return search

    def projections(self, transform: Array, batch: FourierBatch) -> Array:
        """(n, mates, tiles, 16), less their mean: what has the group was subtracted already."""
        signal = projections(transform, batch, self.operators @ self.rotations[batch.rows, None])
        signal -= signal.mean(axis=1, keepdims=True)
        return signal

    def sums(self, transform: Array, batch: FourierBatch) -> tuple[Array, Array]:
        """Each mate's match (n, mates), and the weighted products of mates (n, mates, mates)."""
        count = len(batch)
        signal = self.projections(transform, batch).reshape(count, len(self.operators), -1)
        parts, data = signal.view(np.float32), batch.values.reshape(count, -1).view(np.float32)
        weighted = parts * batch.weights.reshape(count, 1, -1).repeat(2, axis=2)
        return (parts @ data[:, :, None])[:, :, 0], weighted @ parts.transpose(0, 2, 1)
