"""Screen one data set: poses, junk, half maps, a resolution that can be believed, a difference."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from cryorient.alignment.matching import likely_particles
from cryorient.alignment.prediction import predict_poses
from cryorient.arrays import Array
from cryorient.errors import InputError
from cryorient.geometry import Poses
from cryorient.geometry.coverage import view_coverage
from cryorient.maps.postprocessing import HalfMaps
from cryorient.maps.volume import Map
from cryorient.particles import Particles
from cryorient.particles.normalising import NormalisingReader
from cryorient.reconstruction.backprojection import SHELLS_PAST_ALIGNMENT, Target, backproject
from cryorient.reconstruction.inversion import invert
from cryorient.refinement.training import WEIGHT_FLOOR
from cryorient.screening.reference import BAND_SHARE, NARROWEST_BAND, Reference

log = logging.getLogger(__name__)

FEWEST_PARTICLES = 20
ATTEMPTS = 3


class NoMatchError(Exception):
    """The particles are not the model's molecule. The message says how that shows."""


@dataclass(frozen=True)
class Peak:
    """The largest difference inside the mask.

    Attributes:
        sigma: its height over the spread of the difference there; negative for missing density.
        voxel: its indices (x, y, z).
    """

    sigma: float
    voxel: Array


@dataclass(frozen=True)
class Screened:
    """A data set that matches. Its maps are on the reference's grid and scale."""

    kept: Particles
    junk: Particles | None
    halves: HalfMaps
    sharpened: Map
    difference: Map
    peak: Peak
    aligned_resolution_angstrom: float
    coverage: float

    def to_dict(self) -> dict[str, Any]:
        grid, fsc = self.sharpened.grid, self.halves.fsc
        position = (self.peak.voxel - grid.box // 2) * grid.pixel_size_angstrom
        return {
            "particles_kept": len(self.kept),
            "resolution_angstrom": fsc.resolution_angstrom(0.143),
            "limited_by_nyquist": fsc.crossing(0.143) is None,
            "aligned_resolution_angstrom": self.aligned_resolution_angstrom,
            "view_coverage": self.coverage,
            "peak_sigma": self.peak.sigma,
            "peak_position_angstrom": position.tolist(),
            "peak_voxel": self.peak.voxel.tolist(),
        }


def screen_particles(reference: Reference, particles: Particles, seed: int) -> Screened:
    """Each half set sees only its own reference, and only short of the resolution that it reaches.

    Beyond that band the half maps can agree only through what the images hold.
    """
    if len(particles) < FEWEST_PARTICLES:
        raise InputError(f"{particles.path}: screening needs at least {FEWEST_PARTICLES} particles")
    half = particles.halves(seed)
    band = reference.band_for(len(particles), particles.grid.pixel_size_angstrom)
    for _ in range(ATTEMPTS):
        parts = [predict_poses(reference.for_half(h, band), particles[half == h]) for h in (0, 1)]
        poses = Poses.by_half(parts, half)
        if not poses.matches:
            raise NoMatchError(
                f"only {poses.clear_share:.1%} of the images clearly show the molecule"
            )
        kept = likely_particles(poses)
        if np.bincount(half[kept], minlength=2).min() < FEWEST_PARTICLES // 4:
            break
        posed = particles.with_poses(poses).with_halves(half)
        halves = _half_maps(reference, posed, half, kept)
        reached = halves.fsc.crossing(0.143) or halves.mask.grid.box / 2
        if reached >= band + SHELLS_PAST_ALIGNMENT:
            return _compared(reference, posed[kept], None if kept.all() else posed[~kept], halves)
        if (band := int(BAND_SHARE * reached)) < NARROWEST_BAND:
            break
        log.info("The half maps agree only as far as they were aligned: aligning less far")
    if poses.clear_share > 0.5:
        raise InputError(f"{particles.path}: has too few particles for a resolution to be measured")
    raise NoMatchError("the half maps agree only as far as the reference was used")


def _half_maps(reference: Reference, particles: Particles, half: Array, kept: Array) -> HalfMaps:
    """Weighted by confidence, since an image in a wrong pose only echoes the reference."""
    model, maps = reference.model, []
    for own in (particles[kept & (half == h)] for h in (0, 1)):
        reader = NormalisingReader(own, model.grid, model.statistics.power)
        (sums,) = backproject(reader, [Target(own.poses, own.poses.weights)], model.symmetry)
        maps.append(invert(sums, model.symmetry, WEIGHT_FLOOR))
        del sums
    return HalfMaps(maps[0], maps[1], model.mask)


def _compared(
    reference: Reference, kept: Particles, junk: Particles | None, halves: HalfMaps
) -> Screened:
    scale = halves.scale_to(reference.halves)
    difference = halves.difference_from(reference.halves, scale)
    return Screened(
        kept,
        junk,
        halves,
        halves.sharpened(reference.halves.b_factor_angstrom2, scale),
        difference,
        _strongest_peak(difference, halves.mask),
        float(kept.aligned_resolution_angstrom or 0),
        view_coverage(kept.poses.rotations[:, :, 2], reference.model.symmetry),
    )


def _strongest_peak(difference: Map, mask: Map) -> Peak:
    inside = mask.density > 0.5
    values = difference.density[inside]
    spread = max(1.48 * float(np.median(np.abs(values))), 1e-30)
    strongest = np.abs(values).argmax()
    voxel = np.unravel_index(np.flatnonzero(inside)[strongest], inside.shape)
    return Peak(float(values[strongest] / spread), np.array(voxel[::-1]))
