"""The likelihood estimator: compute the posterior over poses from a reconstructed map."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from cryorient.alignment.adaptation import adapt
from cryorient.alignment.model import LikelihoodModel
from cryorient.alignment.plan import THOROUGH
from cryorient.alignment.prediction import predict_poses
from cryorient.alignment.search import IMAGES_PER_TASK
from cryorient.arrays import Array
from cryorient.compute.memory import require_memory
from cryorient.compute.threads import parallel_map, pieces
from cryorient.errors import InputError
from cryorient.geometry import PointGroup, Poses, point_group, so3_grid
from cryorient.maps.fsc import FscCurve
from cryorient.maps.projection import transform_bytes
from cryorient.particles import Particles
from cryorient.poses.distribution import PoseDistribution
from cryorient.poses.estimator import StoredEstimator
from cryorient.refinement.training import fit_model

log = logging.getLogger(__name__)

USUAL_RANGE_DEGREES, WIDEST_RANGE_DEGREES = 15.0, 45.0


class LikelihoodEstimator(StoredEstimator):
    """Aligns images to a map that it reconstructs from the training particles.

    Args:
        symmetry: the point group that the training poses are in.
        box: resample the training images to this many pixels. The default is their own.
        seed: for the split into half sets, where the table has none.

    Attributes:
        model_: what `fit` learnt.
    """

    method: ClassVar[str] = "likelihood"
    model_: LikelihoodModel

    def __init__(
        self, symmetry: str | PointGroup = "C1", *, box: int | None = None, seed: int = 0
    ) -> None:
        self.symmetry, self.box, self.seed = symmetry, box, seed

    def fit(self, particles: Particles) -> Self:
        group = point_group(self.symmetry)
        self.model_ = fit_model(particles, group, self.box, self.seed)
        return self

    def predict(self, particles: Particles) -> Poses:
        """Each image's rotation and origin, the chance that it is within 5°, and its score."""
        self._require_memory(0, particles, "use a model trained with a smaller --box")
        return _noting_mismatch(predict_poses(self.model_, particles), particles)

    def refine(self, particles: Particles, range_degrees: float = USUAL_RANGE_DEGREES) -> Poses:
        """Polish the particles' own rotations, and find their origins afresh.

        Rotations within the range are tried as starts. The confidence assumes that the true one is
        among them. Unusable particles keep their poses.
        """
        if not 0 <= range_degrees <= WIDEST_RANGE_DEGREES:
            raise InputError(
                f"--range must be from 0 to {WIDEST_RANGE_DEGREES:g}°, not {range_degrees:g}; "
                "`predict` searches all rotations"
            )
        starts, rows = particles.poses, particles.storage_order
        self._require_memory(0, particles, "use a model trained with a smaller --box")
        search, prior = adapt(self.model_, particles)
        found = search.align_all("Refining", rows, prior, search.around(starts, range_degrees))
        search.reader.report_unusable("given zero confidence")
        refined, kept = search.as_poses(found[np.argsort(rows)]), search.reader.unusable
        refined.rotations[kept] = starts.rotations[kept]
        refined.origins_angstrom[kept] = starts.origins_angstrom[kept]
        return _noting_mismatch(refined, particles)

    def pose_distribution(
        self, particles: Particles, order: int = 3, *, expand_symmetry: bool = False
    ) -> PoseDistribution:
        """Each image's posterior over `so3_grid(order)`, summed over shifts.

        The grid covers the asymmetric unit, or with `expand_symmetry` all of SO(3), so that each
        symmetry mate of a pose has its share. For many images, pass slices of the particles.
        """
        if order < 2:
            raise InputError(f"the grid order must be at least 2, not {order}")
        rotations = so3_grid(order, "C1" if expand_symmetry else self.model_.symmetry)
        views, psi_count = rotations.shape[:2]
        self._require_memory(
            4 * len(particles) * views * psi_count, particles, "pass fewer particles at a time"
        )
        search, prior = adapt(self.model_, particles)
        grid = search.coarse_grid(
            search.profile.plan_grid(THOROUGH, 2**order), rotations[:, 0, :, 2], psi_count
        )
        probabilities = np.zeros((len(particles), views * psi_count), np.float32)

        def fill(piece: slice) -> None:
            spectra = search.read(np.arange(piece.start, piece.stop))
            shifts = search.trial_shifts(spectra, prior, grid.plan)
            for out, spectrum, own in zip(probabilities[piece], spectra, shifts, strict=True):
                # Each shift counts as an image, so that the best does not hide the others.
                copies = np.repeat(spectrum[None], len(own), axis=0)
                total = np.full(1, -np.inf, np.float32)
                for cells in grid.score(copies, list(own[:, None])):
                    total = np.logaddexp(total, np.logaddexp.reduce(cells.scores[:, :, 0]))
                total = np.swapaxes(total, 1, 2).ravel()[: len(out)]
                out[:] = np.exp(np.maximum(total - total.max(), -80))
                out /= out.sum(dtype=float)

        parallel_map(fill, pieces(len(particles), IMAGES_PER_TASK))
        search.reader.report_unusable("given the prior distribution")
        return PoseDistribution(rotations.reshape(-1, 3, 3), probabilities)

    def to_dict(self) -> dict[str, Any]:
        model = self.model_
        return {
            "method": self.method,
            "symmetry": model.symmetry.name,
            "box": model.grid.box,
            "pixel_size_angstrom": model.grid.pixel_size_angstrom,
            "reference_resolution_angstrom": FscCurve(model.fsc, model.grid).resolution_angstrom(
                0.143
            ),
            "origin_range_angstrom": model.origins.range_angstrom,
        }

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return self.model_.to_stored()

    @classmethod
    def from_stored(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        model = LikelihoodModel.from_stored(settings, arrays)
        estimator = cls(model.symmetry.name)
        estimator.model_ = model
        return estimator

    def _require_memory(self, result_bytes: int, particles: Particles, remedy: str) -> None:
        require_memory(
            transform_bytes(self.model_.grid.box) + result_bytes,
            f"{particles.path}: the search",
            remedy,
        )


def _noting_mismatch(poses: Poses, particles: Particles) -> Poses:
    if not poses.matches:
        log.warning(
            "%s: no match: only %.1f%% of the images clearly show the model's molecule, so these "
            "poses mean nothing, and a map made from them would only resemble the reference",
            particles.path,
            100 * poses.clear_share,
        )
    return poses
