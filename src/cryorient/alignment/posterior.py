"""What alignment finds out about each image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from cryorient.alignment.junk import is_too_faint, particle_probabilities
from cryorient.arrays import Array
from cryorient.geometry import PointGroup, Poses, rotations_from_euler
from cryorient.geometry.rotations import CLEAR_SCORE
from cryorient.geometry.vectors import rotations_from_vectors
from cryorient.reconstruction.weighted_poses import WeightedPoses

UNUSABLE_SCORE = -1000.0
_TETRAHEDRON = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])  # of unit covariance
_BY_POSE = ("rotations", "origins_angstrom", "scales", "weights", "classes", "variances")


@dataclass(frozen=True)
class PosePosterior(WeightedPoses):
    """For each of n images, a few weighted poses, given that it shows a particle.

    Log-likelihoods are relative to that of noise alone.

    Attributes:
        classes: (n, poses) the reference of each pose.
        variances: (n, poses) of its rotation about one axis, in radians².
        class_evidence: (n, references) the log-likelihood summed over poses, plus the log prior.
        junk_evidence: (n,) the log-likelihood of junk.
        peak: (n,) the log posterior density at its highest.
        confidence: (n,) the chance that the first rotation is within 5°.
        doubtful: (n,) whether a more thorough search might find another.
        usable: (n,) False for an image that was left out. It has no weight.
    """

    classes: Array
    variances: Array
    class_evidence: Array
    junk_evidence: Array
    peak: Array
    confidence: Array
    doubtful: Array
    usable: Array

    @classmethod
    def of_poses(cls, poses: WeightedPoses, evidence: Array, **known: Array) -> "PosePosterior":
        """For one reference. What is not `known` is that of a grid of poses, with no peaks."""
        zeros = np.zeros(len(poses))
        usual = {
            "classes": np.zeros(poses.weights.shape, np.int16),
            "variances": np.zeros(poses.weights.shape, np.float32),
            "class_evidence": evidence[:, None],
            "junk_evidence": zeros,
            "peak": evidence,
            "confidence": poses.weights.max(axis=1),
            "doubtful": zeros > 0,
            "usable": zeros == 0,
        }
        return cls(**poses.arrays() | usual | known)

    @classmethod
    def blank(cls, count: int, poses: int, references: int) -> "PosePosterior":
        """Of images that were left out."""
        shape = (count, poses)
        unweighted = WeightedPoses(
            np.tile(np.eye(3), (*shape, 1, 1)),
            np.zeros((*shape, 2)),
            np.ones(shape, np.float32),
            np.zeros(shape, np.float32),
        )
        return cls.of_poses(
            unweighted,
            np.zeros(count),
            class_evidence=np.full((count, references), UNUSABLE_SCORE),
            usable=np.zeros(count, bool),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        names = parts[0].arrays()
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})

    @classmethod
    def mixture(cls, parts: Sequence[Self], fractions: Array, poses: int) -> Self:
        """From the posteriors under each reference, and the fractions expected to show them."""
        if len(parts) == 1:
            return parts[0].likeliest_poses(poses)
        evidence = np.hstack([part.class_evidence for part in parts])
        evidence += np.log(fractions / fractions.sum())
        chances, best = special.softmax(evidence, axis=1), evidence.argmax(axis=1)
        images = np.arange(len(best))
        numbered = [
            replace(part.times(chances[:, index]), classes=part.classes + index)
            for index, part in enumerate(parts)
        ]
        arrays = {
            name: np.hstack([getattr(part, name) for part in numbered])
            if name in _BY_POSE
            else np.array([getattr(part, name) for part in parts])[best, images]
            for name in parts[0].arrays()
        }
        return cls(**arrays | {"class_evidence": evidence}).likeliest_poses(poses)

    def likeliest_poses(self, count: int) -> Self:
        """So many poses for each image, best first, which take over the others' weight."""
        ranked = np.argsort(-self.weights, axis=1, kind="stable")
        ranks = np.arange(count)
        chosen = np.arange(len(self))[:, None], ranked[:, ranks.clip(max=ranked.shape[1] - 1)]
        arrays = {name: getattr(self, name)[chosen] for name in _BY_POSE}
        weights = arrays["weights"] * (ranks < ranked.shape[1])
        totals = self.weights.sum(axis=1, keepdims=True)
        arrays["weights"] = weights * (
            totals / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)
        )
        return replace(self, **arrays)

    def assign(self, images: Array, other: Self) -> None:
        """Replace some images' posteriors, in place."""
        for name, array in self.arrays().items():
            array[images] = getattr(other, name)

    def of_class(self, index: int) -> Self:
        """With no weight on the other references."""
        return replace(self, weights=self.weights * (self.classes == index))

    def drawn(self, rng: np.random.Generator) -> WeightedPoses:
        """One pose for each image, drawn at random."""
        below = self.weights.cumsum(axis=1)[:, :-1] < rng.random((len(self), 1))
        chosen = np.arange(len(self))[:, None], below.sum(axis=1, keepdims=True)
        arrays = (self.rotations, self.origins_angstrom, self.scales)
        rotations, origins, scales = (array[chosen] for array in arrays)
        return WeightedPoses(rotations, origins, scales, self.usable[:, None] * 1.0)

    def spread(self, rng: np.random.Generator) -> WeightedPoses:
        """Four poses for each image that stand for all of its posterior, the peaks' widths too.

        Each goes to a peak in proportion to its weight, and to a corner of a tetrahedron there.
        """
        quantiles = (rng.random((len(self), 1)) + np.arange(4)) / 4
        totals = self.weights.sum(axis=1, keepdims=True)
        below = self.weights.cumsum(axis=1)[:, None, :-1] < (quantiles * totals)[:, :, None]
        chosen = np.arange(len(self))[:, None], below.sum(axis=2)
        frames = rotations_from_euler(rng.uniform(0, 360, (len(self), 3)))
        vectors = _TETRAHEDRON @ frames * np.sqrt(self.variances[chosen])[..., None]
        rotations = self.rotations[chosen] @ rotations_from_vectors(vectors)
        weights = np.repeat(totals / 4, 4, axis=1)
        return WeightedPoses(rotations, self.origins_angstrom[chosen], self.scales[chosen], weights)

    @property
    def evidence(self) -> Array:
        """(n,) the log-likelihood of a particle, summed over references and poses."""
        return np.logaddexp.reduce(self.class_evidence, axis=1)

    @property
    def particle_scores(self) -> Array:
        """(n,) the log of how much likelier each image is as a particle than as junk."""
        return self.evidence - self.junk_evidence

    def to_poses(self, group: PointGroup, shared_resolution_angstrom: float | None) -> Poses:
        """The likeliest poses. Their confidence allows for the chance that an image is junk."""
        scores = self.particle_scores
        poses = replace(
            self.likeliest(),
            confidence=self.confidence * particle_probabilities(scores),
            aligned_resolution_angstrom=shared_resolution_angstrom,
            particle_scores=scores,
            symmetry=group,
        )
        if poses.matches or not is_too_faint(self.junk_evidence[self.usable]):
            return poses
        # A faint image's evidence lies mostly outside the few peaks that a search sums.
        centred = scores - np.median(scores[self.usable])
        return replace(poses, particle_scores=np.minimum(centred, CLEAR_SCORE))
