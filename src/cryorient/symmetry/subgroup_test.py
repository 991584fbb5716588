"""From a leading group down through its subgroups, for as long as one beats its parent."""

import math
from dataclasses import dataclass

import numpy as np

from cryorient.alignment.engine import align
from cryorient.alignment.search import LocalSearch
from cryorient.arrays import Array
from cryorient.compute.progress import progress
from cryorient.geometry import PointGroup
from cryorient.geometry.subgroups import maximal_subgroups
from cryorient.initial_model.sample import Sample
from cryorient.initial_model.searching import Run
from cryorient.maps.volume import Map
from cryorient.particles.sources import ParticleSource
from cryorient.reconstruction.weighted_poses import WeightedPoses
from cryorient.refinement.gold_standard import particle_mask
from cryorient.refinement.maximisation import fit_model
from cryorient.refinement.model import LikelihoodModel
from cryorient.symmetry.relaxation import Relaxation, Relaxed
from cryorient.symmetry.result import Candidate
from cryorient.symmetry.tolerance import COARSEST

Z_AT_ONE_PERCENT = 2.576  # two-sided, which also covers choosing the best of several
FINEST, LARGEST_BOX = 24, 80  # cycles across the particle, and pixels
# The resolution given is the highest at which an asymmetric part with this much power is found.
FRACTION_TESTED = 0.2
REFINING_DEGREES = 8.0


@dataclass(frozen=True)
class SubgroupTest:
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


def relax_to_subgroups(sample: Sample, leader: Run, seed: int) -> SubgroupTest | None:
    """None if the images are too faint to show that any group is broken."""
    poses, is_particle = leader.model.poses(sample, seed)
    particles, rows = sample.particles, np.flatnonzero(is_particle)
    is_training, half = np.isin(np.arange(len(sample)), sample.training), particles.halves(seed)
    box = min(particles.grid.box, 2 * math.ceil(FINEST / sample.diameter), LARGEST_BOX)
    images = ParticleSource.of(particles, particles.grid.with_box(box)).cached()
    group, candidates, curves = leader.model.group, [], {}
    rng = np.random.default_rng(seed)

    def fit() -> LikelihoodModel:
        weights = is_training & np.isin(np.arange(len(sample)), rows)
        return fit_model(images, WeightedPoses.of(poses, weights), half, group).finished()

    while True:
        model = fit()
        search = LocalSearch(model.origins, poses, REFINING_DEGREES)
        found = align(images, rows, model.image_model(model.reference), search, title="Refining")
        # A subgroup's extra freedom would fit junk, and images in a wrong pose.
        sound = particle_mask(found)
        rows, found = rows[sound], found[sound]
        poses.rotations[rows] = found.rotations[:, 0]
        poses.origins_angstrom[rows] = found.origins_angstrom[:, 0]
        model = fit()
        relaxation = Relaxation(model, images, rows, poses[rows], is_training[rows], sample)
        coarsest = COARSEST / sample.diameter_angstrom
        if relaxation.tested_frequency(1) < coarsest and group == leader.model.group:
            return None
        frequency = max(relaxation.tested_frequency(FRACTION_TESTED), coarsest)
        winners: list[Relaxed] = []
        for subgroup in maximal_subgroups(group) if len(group) > 1 else []:
            with progress(f"Relaxing {group} to {subgroup}", len(rows)):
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
            return SubgroupTest(group, model.reference, frequency, candidates, curves)
        winner = max(winners, key=lambda own: own.gains.mean())
        group = winner.subgroup
        poses.rotations[rows] = winner.rotations
