"""A search among the symmetry mates of known poses, for symmetry relaxation."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from cryorient.alignment.engine import BatchSearch
from cryorient.alignment.image_model import ImageModel
from cryorient.alignment.likelihood import log_likelihood, products, projections
from cryorient.alignment.posterior import PosePosterior
from cryorient.arrays import Array
from cryorient.compute.devices import CPU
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
            match, norm = self.products(transform, batch.on(CPU)).sum(axis=(3, 4))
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

    def products(self, transform: Array, batch: FourierBatch) -> Array:
        """(2, n, mates, tiles, 16) the terms of each mate's match and norm."""
        signal = projections(transform, batch, self.operators @ self.rotations[batch.rows, None])
        signal -= signal.mean(axis=1, keepdims=True)  # what has the group was subtracted already
        return products(batch, signal)
