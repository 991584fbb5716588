"""Refinement with independent half sets (Scheres and Chen 2012).

Each half set is aligned to its own map only. So beyond the band that the two shared at the start,
their maps can agree only through what the images hold.
"""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from cryorient.alignment.engine import align
from cryorient.alignment.junk import likely_particles
from cryorient.alignment.posterior import PosePosterior
from cryorient.alignment.search import LocalSearch, align_globally
from cryorient.arrays import Array
from cryorient.maps.fsc import SHELLS_PAST_ALIGNMENT
from cryorient.particles.sources import ParticleSource
from cryorient.reconstruction.weighted_poses import WeightedPoses
from cryorient.refinement.maximisation import FEWEST_PARTICLES, NoAgreementError, fit_model
from cryorient.refinement.model import HalfSetModel
from cryorient.refinement.state import RefinementState

log = logging.getLogger(__name__)

JOINED_ANGSTROM = 40.0  # as in RELION
POSES_KEPT = 3
LOCAL_RANGE_DEGREES = 15.0
MOST_ITERATIONS = 12
# An iteration has gained if it resolves this fraction further.
LEAST_GAIN = 0.015
# Poses that shared a reference are found again from this fraction of the band that they suggest.
RESTART_FRACTION, SMALLEST_RESTART_RADIUS = 0.5, 6


@dataclass(frozen=True)
class Step:
    """One iteration.

    Attributes:
        range_degrees: of a local search, or None for a global one.
        shared: both half sets see both maps, and only within the state's shared radius.
    """

    range_degrees: float | None = LOCAL_RANGE_DEGREES
    shared: bool = False


def expect(images: ParticleSource, state: RefinementState, step: Step) -> PosePosterior:
    """A local search takes the rows that have poses, and a global one takes all."""
    model, rows = state.model, images.particles.storage_order
    joined = min(images.grid.side_angstrom / JOINED_ANGSTROM, state.shared_radius)
    joined, radius = (state.shared_radius,) * 2 if step.shared else (joined, math.inf)
    posterior = PosePosterior.blank(len(rows), POSES_KEPT, 1)
    for half in (0, 1):
        own, title = rows[state.half[rows] == half], f"Aligning half {half + 1}"
        image_model = model.image_model(model.half_reference(half, joined), radius)
        if step.range_degrees is None:
            found = align_globally(
                images, own, image_model, model.origins, poses_kept=POSES_KEPT, title=title
            )
        else:
            own = own[state.posterior.usable[own]]
            search = LocalSearch(model.origins, state.posterior.likeliest(), step.range_degrees)
            found = align(images, own, image_model, search, poses_kept=POSES_KEPT, title=title)
        posterior.assign(own, found)
    return posterior


def iterate(images: ParticleSource, state: RefinementState, step: Step) -> RefinementState:
    """Align each half set, drop junk, and reconstruct."""
    posterior, old = expect(images, state, step), state.model
    if np.count_nonzero(kept := particle_mask(posterior)) < FEWEST_PARTICLES:
        raise NoAgreementError(
            f"{images.particles.path}: only {np.count_nonzero(kept)} of the images show the map "
            "that their poses make, so they may be noise"
        )
    weighted = posterior.times(kept)
    model = fit_model(images, weighted, state.half, old.symmetry, noise=old.noise)
    history = np.append(state.resolved_radii, model.resolved_radius)
    resolution = images.grid.side_angstrom / model.resolved_radius
    log.info("Iteration %d: %.1f Å", len(history) - 1, resolution)
    return replace(state, model=model, posterior=posterior, resolved_radii=history)


def converge(images: ParticleSource, state: RefinementState) -> RefinementState:
    """Search locally until the resolution stops gaining."""
    for _ in range(MOST_ITERATIONS):
        state = iterate(images, state, Step())
        before, now = state.resolved_radii[-2:]
        if now < (1 + LEAST_GAIN) * before:
            break
    return state


def particle_mask(posterior: PosePosterior) -> Array:
    """(n,) which rows were aligned, and are likelier particles than junk."""
    mask = posterior.usable.copy()
    mask[mask] = likely_particles(posterior.particle_scores[mask])
    return mask


def made_independent(
    images: ParticleSource, model: HalfSetModel, poses: WeightedPoses, half: Array
) -> RefinementState:
    """Refine the poses of a model whose half sets shared a reference, from a coarser band."""
    radius = max(RESTART_FRACTION * np.count_nonzero(model.fsc > 0.5), SMALLEST_RESTART_RADIUS)
    state = iterate(images, RefinementState.at_start(model, poses, half, radius), Step(shared=True))
    return require_independent(images, converge(images, state))


def require_independent(images: ParticleSource, state: RefinementState) -> RefinementState:
    if state.model.resolved_radius < state.shared_radius + SHELLS_PAST_ALIGNMENT:
        raise NoAgreementError(
            f"{images.particles.path}: the half maps agree only as far as a shared reference makes "
            f"them ({images.grid.side_angstrom / state.shared_radius:.0f} Å), as maps of noise do"
        )
    return state
