"""Name the point group of particles, by the likelihood of images that no model was fitted to.

Maps made in C1 suggest groups. Each is imposed and refined, and the largest that explains the
held-out images about as well as any model does leads. It must beat noise, a smooth ring and every
rival. Last, it is relaxed to its subgroups at full resolution, and gives way to any that beats it.
"""

from dataclasses import replace

import numpy as np

from cryorient.compute.progress import progress
from cryorient.compute.threads import parallel_map
from cryorient.geometry import point_group
from cryorient.geometry.subgroups import contains
from cryorient.initial_model.sample import NothingToMap, draw_sample
from cryorient.initial_model.searching import Run, Searcher
from cryorient.maps.molecule_extent import Subject
from cryorient.maps.self_rotation import SelfRotation
from cryorient.particles import Particles
from cryorient.refinement.maximisation import NoAgreementError
from cryorient.symmetry.from_map import pseudo_symmetry
from cryorient.symmetry.result import Candidate, Symmetry
from cryorient.symmetry.subgroup_test import (
    Z_AT_ONE_PERCENT,
    SubgroupTest,
    relax_to_subgroups,
    z_score,
)

RIVALS, WORTH_IMPOSING = (2, 6), 0.15
RING = point_group("C64")
# A group leads if it loses less than this fraction of what the best model gains over a ring.
SLACK = 0.1


def symmetry_of_particles(particles: Particles, seed: int) -> Symmetry:
    """No pose, origin or symmetry that comes with the particles is read."""
    try:
        sample = draw_sample(particles, seed)
    except NothingToMap as reason:
        return Symmetry(None, str(reason))
    searcher = Searcher(sample, seed)
    free, doubt = searcher.run_in_c1()
    with progress("Imposing the likeliest groups", len(sample)):
        runs, ring = _imposed_runs(searcher, free)
    leader = _leader(runs, ring)
    candidates, unbeaten = _compare(leader, runs, ring)
    result = Symmetry(
        None,
        doubt or unbeaten or "the images show too little detail to test a group",
        candidates=candidates,
        aligned=free.model.density,
        particles_fitted=len(sample.training),
        particles_held_out=len(sample.held_out),
        self_rotation=free.self_rotation,
        class_averages=sample.class_averages(seed),
    )
    if doubt or unbeaten:
        return result
    try:
        tested = relax_to_subgroups(sample, leader, seed)
    except NoAgreementError:
        return result
    return _named(result, tested, leader) if tested else result


def _imposed_runs(searcher: Searcher, free: Run) -> tuple[list[Run], Run]:
    """The run in C1 and the likeliest groups, and a ring. Relaxation covers clear subgroups."""
    fits = free.self_rotation.fits
    first = free.suggestion or fits[0]
    others = [fit for fit in fits if not contains(first.group.name, fit.group.name)]
    others = others[: np.clip(sum(fit.score > WORTH_IMPOSING for fit in others), *RIVALS)]
    jobs = [(fit.group, fit.frame) for fit in (first, *others)]
    jobs.append((RING, free.self_rotation.ring_frame))
    *runs, ring = parallel_map(lambda job: searcher.imposed(free, *job), jobs)
    return [free, *runs], ring


def _leader(runs: list[Run], ring: Run) -> Run:
    """The largest group that the map in C1 suggests or that does about as well as any model.

    A grid of poses flatters maps with more freedom, so subgroups must win later, on precise poses.
    """
    best, suggestion = max(runs, key=lambda run: run.gain), runs[0].suggestion
    allowed = SLACK * max(best.gain - ring.gain, 0)
    close = [
        run
        for run in runs
        if best.gain - run.gain <= allowed
        or z_score(best.log_likelihoods - run.log_likelihoods) < Z_AT_ONE_PERCENT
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
        z = z_score(differences)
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


def _named(result: Symmetry, tested: SubgroupTest, leader: Run) -> Symmetry:
    name, led = tested.group.name, leader.model.group.name
    density, subject = tested.density, Subject.of(tested.density)
    zoom = subject.cropped.grid.side_angstrom / density.grid.side_angstrom
    rotation = SelfRotation(subject, leader.sample.radius * zoom)
    pseudo = pseudo_symmetry(rotation, name)
    pseudo_name = pseudo.group.name if pseudo else None
    if name == "C1" and pseudo:
        density = density.turned(pseudo.frame)
    elif name not in ("C1", led):
        density = density.turned(rotation.polish(rotation.fit(point_group(name))).frame)
    verdict = "named" if name == led else "pseudo-symmetry" if pseudo_name == led else "rejected"
    first, *others = result.candidates
    scores = result.self_rotation.scores if result.self_rotation else {}
    relaxed = {candidate.group for candidate in tested.candidates}
    candidates = [
        replace(first, verdict=verdict),
        *(replace(own, self_rotation=scores.get(own.group)) for own in tested.candidates),
        *(own for own in others if own.group not in relaxed),
    ]
    candidates.sort(key=lambda own: (own.group != name, -(own.log_likelihood or 0)))
    return replace(
        result,
        group=name,
        reason="it beats every rival on the held-out images, and no subgroup beats it",
        resolution_angstrom=1 / tested.frequency,
        pseudo_symmetry=pseudo_name,
        candidates=candidates,
        aligned=density,
        mate_correlations=tested.mate_correlations,
    )
