"""Name the point group of particles, by the likelihood of images that no model was fitted to.

Maps made in C1 suggest groups. Each is imposed and refined, and the largest that explains the
held-out images about as well as any model does leads. It must beat noise, a smooth ring and every
rival. Last, it is relaxed to its subgroups at full resolution, and gives way to any that beats it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.progress import progress
from cryorient.compute.threads import parallel_map
from cryorient.errors import InputError
from cryorient.geometry import PointGroup, point_group
from cryorient.geometry.subgroups import contains, maximal_subgroups
from cryorient.maps.volume import Map
from cryorient.particles import Particles
from cryorient.poses.likelihood import LikelihoodEstimator
from cryorient.symmetry.from_map import pseudo_symmetry
from cryorient.symmetry.relaxation import Relaxation, Relaxed
from cryorient.symmetry.result import Candidate, Symmetry
from cryorient.symmetry.sample import NothingToMap, Sample, draw_sample
from cryorient.symmetry.searching import Run, Searcher
from cryorient.symmetry.self_rotation import SelfRotation
from cryorient.symmetry.subject import Subject
from cryorient.symmetry.tolerance import COARSEST

Z_AT_ONE_PERCENT = 2.576  # two-sided, which also covers choosing the best of several
RIVALS, WORTH_IMPOSING = (2, 6), 0.15
RING = point_group("C64")
# A group leads if it loses less than this share of what the best model gains over a ring.
SLACK = 0.1
FINEST = 24  # cycles a diameter
# The resolution given is that to which this share of asymmetric power would have been found.
SHARE_TESTED = 0.2
REFINING_DEGREES = 8.0


@dataclass(frozen=True)
class _Descent:
    """Where relaxing a group ended."""

    group: PointGroup
    density: Map
    frequency: float
    candidates: list[Candidate]
    mate_correlations: dict[str, tuple[Array, Array]]


def symmetry_of_particles(particles: Particles, seed: int) -> Symmetry:
    """No pose, origin or symmetry that comes with the particles is read."""
    try:
        sample = draw_sample(particles, seed)
    except NothingToMap as reason:
        return Symmetry(None, str(reason))
    searcher = Searcher(sample, seed)
    free, doubt = searcher.free_run()
    with progress("Imposing the likeliest groups", len(sample)):
        runs, ring = _imposed_runs(searcher, free)
    leader = _leader(runs, ring)
    candidates, unbeaten = _compare(leader, runs, ring)
    result = Symmetry(
        None,
        doubt or unbeaten or "the images show too little detail to test a group",
        candidates=candidates,
        aligned=leader.model.density,
        particles_fitted=len(sample.training),
        particles_held_out=len(sample.held_out),
        self_rotation=free.self_rotation,
        class_averages=sample.class_averages(seed),
    )
    if doubt or unbeaten:
        return result
    try:
        descent = _descend(sample, leader, seed)
    except InputError:  # the half maps do not agree
        return result
    return _named(result, descent, leader) if descent else result


def _imposed_runs(searcher: Searcher, free: Run) -> tuple[list[Run], Run]:
    """The free run and the likeliest groups, and a ring. Relaxation covers clear subgroups."""
    fits = free.self_rotation.fits
    first = free.suggestion or fits[0]
    others = [fit for fit in fits if not contains(first.group.name, fit.group.name)]
    others = others[: np.clip(sum(fit.score > WORTH_IMPOSING for fit in others), *RIVALS)]
    jobs = [(fit.group, fit.frame) for fit in (first, *others)]
    jobs.append((RING, free.self_rotation.ring_frame))
    *runs, ring = parallel_map(lambda job: searcher.imposed(free, *job), jobs)
    return [free, *runs], ring


def _z(differences: Array) -> float:
    error = differences.std(ddof=1) / math.sqrt(len(differences))
    return float(differences.mean() / max(error, 1e-12))


def _leader(runs: list[Run], ring: Run) -> Run:
    """The largest group that the free map suggests or that does about as well as any model.

    A grid of poses flatters maps with more freedom, so subgroups must win later, on precise poses.
    """
    best, suggestion = max(runs, key=lambda run: run.gain), runs[0].suggestion
    allowed = SLACK * max(best.gain - ring.gain, 0)
    close = [
        run
        for run in runs
        if best.gain - run.gain <= allowed
        or _z(best.log_likelihoods - run.log_likelihoods) < Z_AT_ONE_PERCENT
        or (suggestion and run.model.group == suggestion.group)
    ]
    larger = [run for run in close if contains(run.model.group.name, best.model.group.name)]
    return max(larger, key=lambda run: len(run.model.group))


def _compare(leader: Run, runs: list[Run], ring: Run) -> tuple[list[Candidate], str | None]:
    """Every model against the leader, and what keeps that from being named, if anything does."""
    name, scores = leader.model.group.name, runs[0].self_rotation.scores
    others = {run.model.group.name: run.log_likelihoods for run in runs if run is not leader}
    others |= {"ring": ring.log_likelihoods, "noise": 0 * ring.log_likelihoods}
    candidates, doubt = [], None
    for other, values in others.items():
        differences = values - leader.log_likelihoods
        z = _z(differences)
        if other not in ("ring", "noise") and contains(name, other):
            verdict = "a subgroup"
        elif z < -Z_AT_ONE_PERCENT:
            verdict = "rejected"
        else:
            verdict = "not rejected"
            what = {"ring": "a smooth ring", "noise": "noise"}.get(other, other)
            doubt = f"{what} explains the images as well as {name}"
        candidates.append(
            Candidate(other, verdict, scores.get(other), float(differences.mean()), z)
        )
    candidates.sort(key=lambda candidate: -(candidate.log_likelihood or 0))
    return [Candidate(name, "leads", scores.get(name), 0.0), *candidates], doubt


def _descend(sample: Sample, leader: Run, seed: int) -> _Descent | None:
    """None if the images are too faint to show that any group is broken."""
    poses, is_particle = leader.model.poses(sample, seed)
    particles = sample.particles.with_poses(poses)[is_particle]
    training = np.isin(np.flatnonzero(is_particle), sample.training)
    box = min(particles.grid.box, 2 * math.ceil(FINEST / sample.diameter), 80)
    group, candidates, curves = leader.model.group, [], {}
    rng = np.random.default_rng(seed)
    while True:
        estimator = LikelihoodEstimator(group, box=box, seed=seed).fit(particles[training])
        particles = particles.with_poses(estimator.refine(particles, REFINING_DEGREES))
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
            z, asymmetry = _z(relaxed.gains), relaxed.asymmetry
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
            return _Descent(group, model.reference, frequency, candidates, curves)
        winner = max(winners, key=lambda own: own.gains.mean())
        group = winner.subgroup
        particles = particles.with_poses(replace(particles.poses, rotations=winner.rotations))


def _named(result: Symmetry, descent: _Descent, leader: Run) -> Symmetry:
    name, led = descent.group.name, leader.model.group.name
    subject = Subject.of(descent.density)
    rotation = SelfRotation(subject, subject.cropped.grid.side_angstrom * descent.frequency)
    pseudo = pseudo_symmetry(rotation, name)
    pseudo_name = led if name != led else pseudo.group.name if pseudo else None
    density = descent.density
    if name != led and name != "C1":
        density = density.turned(rotation.polish(rotation.fit(point_group(name))).frame)
    elif name == led == "C1" and pseudo:
        density = density.turned(pseudo.frame)
    first, *others = result.candidates
    scores = result.self_rotation.scores if result.self_rotation else {}
    relaxed = {candidate.group for candidate in descent.candidates}
    candidates = [
        replace(first, verdict="named" if name == led else "pseudo-symmetry"),
        *(replace(own, self_rotation=scores.get(own.group)) for own in descent.candidates),
        *(own for own in others if own.group not in relaxed),
    ]
    candidates.sort(key=lambda own: (own.group != name, -(own.log_likelihood or 0)))
    return replace(
        result,
        group=name,
        reason="it beats every rival on the held-out images, and no subgroup beats it",
        resolution_angstrom=1 / descent.frequency,
        pseudo_symmetry=pseudo_name,
        candidates=candidates,
        aligned=density,
        mate_correlations=descent.mate_correlations,
    )
