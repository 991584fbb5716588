"""Each image's probabilities over a grid of rotations."""

from dataclasses import dataclass

import numpy as np

from cryorient.arrays import Array
from cryorient.errors import InputError


@dataclass(frozen=True, repr=False)
class PoseDistribution:
    """Probabilities (n, cells), which sum to 1 for each image, of rotations (cells, 3, 3)."""

    rotations: Array
    probabilities: Array

    def __repr__(self) -> str:
        return f"<{len(self.probabilities):,} distributions over {len(self.rotations):,} rotations>"

    def to_dict(self) -> dict[str, int]:
        return {"particles": len(self.probabilities), "rotations": len(self.rotations)}

    def top(self, k: int) -> tuple[Array, Array]:
        """Each image's k likeliest rotations (n, k, 3, 3), best first, and their probabilities."""
        if not 1 <= k <= len(self.rotations):
            raise InputError(f"--top must be from 1 to {len(self.rotations):,}, not {k}")
        cells = np.argpartition(self.probabilities, -k, axis=1)[:, -k:]
        values = np.take_along_axis(self.probabilities, cells, axis=1)
        ranks = np.argsort(-values, axis=1)
        cells, values = (np.take_along_axis(both, ranks, axis=1) for both in (cells, values))
        return self.rotations[cells], values
