"""What an image is inserted with: one pose, or the several that its posterior allows."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry import Poses


@dataclass(frozen=True)
class WeightedPoses:
    """Some poses for each of n images, the likeliest first.

    Attributes:
        rotations: (n, poses, 3, 3).
        origins_angstrom: (n, poses, 2).
        scales: (n, poses) the image's scale factor in that pose.
        weights: (n, poses). A pose of weight zero costs nothing.
    """

    rotations: Array
    origins_angstrom: Array
    scales: Array
    weights: Array

    @staticmethod
    def of(poses: Poses, weights: Array | float = 1.0) -> "WeightedPoses":
        """One pose an image, with (n,) weights."""
        ones = np.broadcast_to(np.float32(1), (len(poses), 1))
        column = ones * np.reshape(weights, (-1, 1)).astype(np.float32)
        return WeightedPoses(
            poses.rotations[:, None], poses.origins_angstrom[:, None], ones, column
        )

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, images: Array | slice) -> Self:
        return replace(self, **{name: array[images] for name, array in self.arrays().items()})

    def arrays(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def times(self, image_weights: Array) -> Self:
        """With all of each image's weights multiplied by one of (n,) numbers."""
        return replace(self, weights=self.weights * image_weights[:, None].astype(np.float32))

    def likeliest(self) -> Poses:
        return Poses(self.rotations[:, 0], self.origins_angstrom[:, 0])
