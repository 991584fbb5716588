"""Poses for particles that have none, from a rough map of any scale."""

import math

import numpy as np

from cryorient.alignment.matching import likely_particles
from cryorient.arrays import Array
from cryorient.errors import InputError
from cryorient.geometry import PointGroup, Poses, healpix_views, rotations_from_views
from cryorient.imaging.disc import WEIGHT
from cryorient.initial_model.abinitio import marching, maximise, settling
from cryorient.initial_model.sample import NothingToMap, Sample, draw_sample
from cryorient.maps.molecule_extent import locate
from cryorient.maps.projection import padded_transform, slices
from cryorient.maps.symmetry_mates import SYMMETRIC_ENOUGH, symmetry_correlation
from cryorient.maps.volume import Map
from cryorient.particles import Particles
from cryorient.poses.likelihood import LikelihoodEstimator

FIRST_SHARE = 0.7
# The log-likelihood that a typical image owes to its particle. Only the first round depends on it.
USUAL_SIGNAL = 20.0
REFINEMENTS = 3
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
    rounds = marching(FIRST_SHARE, 8, 600) + settling(3, 2000)
    model = maximise(sample, np.arange(len(sample)), group, rounds, rng, start)
    rough, is_particle = model.poses(sample, seed)

    half, parts = particles.halves(seed), []
    for own in (half == 0, half == 1):
        estimator = LikelihoodEstimator(group, box=box, seed=seed)
        posed = sample.particles.with_poses(rough)[is_particle & own[sample.rows]]
        for _ in range(REFINEMENTS):
            posed = posed.with_poses(estimator.fit(posed).refine(posed))
        parts.append(estimator.fit(posed).predict(particles[own]))
    poses = Poses.by_half(parts, half)
    return particles.with_poses(poses).with_halves(half)[likely_particles(poses)]


def _starting_map(reference: Map, sample: Sample, group: PointGroup) -> Map:
    """The reference, centred and on the scale of the sample's spectra."""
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
    if len(group) > 1 and symmetry_correlation(flat, group) < SYMMETRIC_ENOUGH:
        raise InputError(
            f"{sample.particles.path}: the reference does not have symmetry {group} on RELION's "
            "axes; `cryorient symmetry` turns a map onto them"
        )
    planes = rotations_from_views(healpix_views(2))[:, :, :2]
    power: Array = np.abs(slices(padded_transform(flat), planes, band.disc.frequencies)) ** 2
    weights = sample.spectra[:, : len(band.disc), WEIGHT].mean(axis=0) * (band.disc.radii > 0)
    scale = math.sqrt(USUAL_SIGNAL / (power.mean(axis=0) * weights).sum())
    return Map(flat.density * np.float32(scale), flat.pixel_size_angstrom)
