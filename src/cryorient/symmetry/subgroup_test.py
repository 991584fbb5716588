"""From a leading group down through its subgroups, for as long as one beats its parent."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cryorient.alignment.matching import likely_particles
from cryorient.arrays import Array
from cryorient.compute.progress import progress
from cryorient.geometry import PointGroup
from cryorient.geometry.subgroups import maximal_subgroups
from cryorient.initial_model.sample import Sample
from cryorient.initial_model.searching import Run
from cryorient.maps.volume import Map
from cryorient.poses.likelihood import LikelihoodEstimator
from cryorient.symmetry.relaxation import Relaxation, Relaxed
from cryorient.symmetry.result import Candidate
from cryorient.symmetry.tolerance import COARSEST

Z_AT_ONE_PERCENT = 2.576  # two-sided, which also covers choosing the best of several
FINEST = 24  # cycles a diameter
# The resolution given is that to which this share of asymmetric power would have been found.
SHARE_TESTED = 0.2
REFINING_DEGREES = 8.0


@dataclass(frozen=True)
class Descent:
    """Where relaxing a group ended."""

    group: PointGroup
    density: Map
    frequency: float
    candidates: list[Candidate]
    mate_correlations: dict[str, tuple[Array, Array]]


def z_score(differences: Array) -> float:
    """The mean of per-image differences (n,), in standard errors."""
    error = differences.std(ddof=1) / math.sqrt(len(differences))
    return float(differences.mean() / max(error, 1e-12))


def descend(sample: Sample, leader: Run, seed: int) -> Descent | None:
    """None if the images are too faint to show that any group is broken."""
    poses, is_particle = leader.model.poses(sample, seed)
    particles = sample.particles.with_poses(poses)[is_particle]
    training = np.isin(np.flatnonzero(is_particle), sample.training)
    box = min(particles.grid.box, 2 * math.ceil(FINEST / sample.diameter), 80)
    group, candidates, curves = leader.model.group, [], {}
    rng = np.random.default_rng(seed)
    while True:
        estimator = LikelihoodEstimator(group, box=box, seed=seed).fit(particles[training])
        poses = estimator.refine(particles, REFINING_DEGREES)
        # A subgroup's extra freedom would fit junk, and images in a wrong pose.
        sound = likely_particles(poses)
        particles, training = particles.with_poses(poses)[sound], training[sound]
        model = estimator.fit(particles[training]).model_
        relaxation = Relaxation(model, particles, training, sample)
        coarsest = COARSEST / sample.diameter_angstrom
        if relaxation.tested_frequency(1) < coarsest and group == leader.model.group:
            return None
        frequency = max(relaxation.tested_frequency(SHARE_TESTED), coarsest)
        winners: list[Relaxed] = []
        for subgroup in maximal_subgroups(group) if len(group) > 1 else []:
            with progress(f"Relaxing {group} to {subgroup}", len(particles)):
                relaxed = relaxation.relax(subgroup, rng)
            z, asymmetry = z_score(relaxed.gains), relaxed.asymmetry
            verdict = f"does not beat {group}"
            if z > Z_AT_ONE_PERCENT:
                curves[f"{group} against {subgroup}"] = (
                    asymmetry.frequencies,
                    asymmetry.correlations,
                )
                frequency = min(frequency, asymmetry.holds_to())
                verdict = f"departs from {group} no more than real assemblies do"
                if asymmetry.exceeds_tolerance():
                    verdict = f"beats {group}"
                    winners.append(relaxed)
            candidates.append(
                Candidate(subgroup.name, verdict, None, float(relaxed.gains.mean()), z)
            )
        if not winners:
            return Descent(group, model.reference, frequency, candidates, curves)
        winner = max(winners, key=lambda own: own.gains.mean())
        group = winner.subgroup
        particles = particles.with_poses(replace(particles.poses, rotations=winner.rotations))
