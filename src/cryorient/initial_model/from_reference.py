"""Poses for particles that have none, from a rough map of any scale."""

import math
from dataclasses import replace

import numpy as np

from cryorient.alignment.likelihood import products, projections
from cryorient.errors import InputError
from cryorient.geometry import PointGroup, Poses, healpix_views, rotations_from_views
from cryorient.initial_model.abinitio import final_iterations, frequency_marching, maximise
from cryorient.initial_model.sample import NothingToMap, Sample, draw_sample
from cryorient.maps.molecule_extent import locate
from cryorient.maps.projection import padded_transform
from cryorient.maps.symmetry_mates import has_symmetry
from cryorient.maps.volume import Map
from cryorient.particles import Particles
from cryorient.particles.sources import ParticleSource
from cryorient.reconstruction.weighted_poses import WeightedPoses
from cryorient.refinement.gold_standard import Step, converge, expect, particle_mask
from cryorient.refinement.maximisation import fit_model
from cryorient.refinement.state import RefinementState

FIRST_FRACTION = 0.7
# The log-likelihood that a typical image owes to its particle. Only the first round depends on it.
USUAL_SIGNAL = 20.0
DIAMETERS_ALIKE = 1.8


def pose_by_reference(
    particles: Particles, reference: Map, group: PointGroup, box: int | None, seed: int
) -> Particles:
    """Those that are no junk, with poses on the reference's axes and about its centre of mass.

    Beyond the low resolution of the start, the two half sets are refined independently.
    """
    try:
        sample = draw_sample(particles, seed)
    except NothingToMap as reason:
        raise InputError(f"{particles.path}: cannot be aligned: {reason}") from reason
    start, rng = _starting_map(reference, sample, group), np.random.default_rng(seed)
    rounds = frequency_marching(FIRST_FRACTION, 8, 600) + final_iterations(3, 2000)
    model = maximise(sample, np.arange(len(sample)), group, rounds, rng, start)
    rough, is_particle = model.poses(sample, seed)

    rotations, origins = np.tile(np.eye(3), (len(particles), 1, 1)), np.zeros((len(particles), 2))
    weights, half = np.zeros(len(particles)), particles.halves(seed)
    rotations[sample.rows], origins[sample.rows] = rough.rotations, rough.origins_angstrom
    weights[sample.rows] = is_particle
    poses = WeightedPoses.of(Poses(rotations, origins), weights)
    images = ParticleSource.of(particles, particles.grid.with_box(box)).cached()
    state = RefinementState.at_start(
        fit_model(images, poses, half, group), poses, half, sample.radius
    )
    state = converge(images, state)
    posterior = expect(images, state, Step(None))
    posed = particles.with_poses(replace(state, posterior=posterior).poses()).with_halves(half)
    return posed[particle_mask(posterior)]


def _starting_map(reference: Map, sample: Sample, group: PointGroup) -> Map:
    """The reference, centred and on the scale of the sample's images."""
    centre, diameter = locate(reference)
    if not 1 / DIAMETERS_ALIKE < diameter / sample.diameter_angstrom < DIAMETERS_ALIKE:
        raise InputError(
            f"{sample.particles.path}: the particles are about {sample.diameter_angstrom:.0f} Å "
            f"across and the reference {diameter:.0f} Å; check both pixel sizes"
        )
    band = sample.band(1.0)
    grid = sample.particles.grid.with_box(2 * math.ceil(band.radius) + 8)
    small = reference.resampled(reference.grid.with_box(min(reference.grid.box, 64)))
    centred = small.turned(np.eye(3), centre)
    flat = Map(centred.density - centred.solvent_level, centred.pixel_size_angstrom).resampled(grid)
    if not has_symmetry(flat, group):
        raise InputError(
            f"{sample.particles.path}: the reference does not have symmetry {group} on RELION's "
            "axes; `cryorient symmetry` turns a map onto them"
        )
    batch = sample.images.read(np.arange(48))
    signal = projections(padded_transform(flat), batch, rotations_from_views(healpix_views(2)))
    norm = products(batch, signal * (batch.disc.radii > 0))[1].sum() / len(batch)
    scale = math.sqrt(USUAL_SIGNAL / norm)
    return Map(flat.density * np.float32(scale), flat.pixel_size_angstrom)
