"""A refinement between two iterations: arrays, which can be saved and taken up again."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np

from cryorient.alignment.posterior import PosePosterior
from cryorient.arrays import Array
from cryorient.errors import InputError
from cryorient.geometry import Poses
from cryorient.io.models import StoredModel, damaged_model, read_model, write_model
from cryorient.reconstruction.weighted_poses import WeightedPoses
from cryorient.refinement.model import HalfSetModel

KIND = "refinement"


@dataclass(frozen=True)
class RefinementState:
    """The model, and the poses that it was made from.

    Attributes:
        posterior: for every row of the table. One that is not aligned yet is not `usable`.
        half: (n,) 0 or 1.
        shared_radius: in Fourier pixels, within which the half sets have seen one reference.
        resolved_radii: (iterations + 1,) where the FSC fell to 0.143, at the start and since.
    """

    model: HalfSetModel
    posterior: PosePosterior
    half: Array
    shared_radius: float
    resolved_radii: Array

    @classmethod
    def at_start(
        cls, model: HalfSetModel, poses: WeightedPoses, half: Array, shared_radius: float
    ) -> Self:
        """From a model and the poses behind it. Rows with no weight count as not aligned yet."""
        aligned = poses.weights.max(axis=1) > 0
        posterior = PosePosterior.of_poses(poses, np.zeros(len(poses)), usable=aligned)
        return cls(model, posterior, half, shared_radius, np.array([model.resolved_radius]))

    def poses(self) -> Poses:
        shared_angstrom = self.model.grid.side_angstrom / self.shared_radius
        return self.posterior.to_poses(self.model.symmetry, shared_angstrom)

    def write(self, path: Path) -> None:
        settings, arrays = self.model.to_stored()
        arrays |= {f"posterior/{name}": array for name, array in self.posterior.arrays().items()}
        arrays |= {"half": self.half, "resolved_radii": self.resolved_radii}
        if self.model.noise.group_factors is not None:
            arrays["group_factors"] = self.model.noise.group_factors
        write_model(
            path, StoredModel(KIND, settings | {"shared_radius": self.shared_radius}, arrays)
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_model(path)
        if stored.method != KIND:
            raise InputError(f"{path}: is a {stored.method!r} model, not the state of a refinement")
        settings, arrays = stored.settings, stored.arrays
        try:
            names = (field.name for field in fields(PosePosterior))
            return cls(
                HalfSetModel.from_stored(settings, arrays),
                PosePosterior(**{name: arrays[f"posterior/{name}"] for name in names}),
                arrays["half"],
                float(settings["shared_radius"]),
                arrays["resolved_radii"],
            )
        except (KeyError, TypeError, ValueError) as error:
            raise damaged_model(path, error) from error
