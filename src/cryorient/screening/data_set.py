"""Screen one data set: poses, junk, half maps, a resolution that can be believed, a difference."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cryorient.alignment.adaptation import adapt, with_fitting_sign
from cryorient.alignment.noise import NoiseModel
from cryorient.alignment.posterior import PosePosterior
from cryorient.alignment.search import align_globally
from cryorient.arrays import Array
from cryorient.errors import InputError
from cryorient.geometry.coverage import missing_views, view_coverage
from cryorient.geometry.rotations import UNDECIDED_SCORE
from cryorient.maps.fsc import SHELLS_PAST_ALIGNMENT
from cryorient.maps.postprocessing import HalfMaps
from cryorient.maps.volume import Map
from cryorient.particles import Particles
from cryorient.particles.sources import ParticleSource
from cryorient.reconstruction.half_maps import half_maps
from cryorient.reconstruction.weighted_poses import WeightedPoses
from cryorient.refinement.gold_standard import particle_mask
from cryorient.refinement.maximisation import FEWEST_PARTICLES
from cryorient.screening.reference import BAND_FRACTION, NARROWEST_BAND, Reference

log = logging.getLogger(__name__)

ATTEMPTS = 3


class NoMapError(Exception):
    """The `status` is "no-match" or "undecided", and the message says how that shows."""

    def __init__(self, status: str, cause: str) -> None:
        super().__init__(cause)
        self.status = status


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
    missing_views: str | None

    def to_dict(self) -> dict[str, Any]:
        grid, fsc = self.sharpened.grid, self.halves.fsc
        position = (self.peak.voxel - grid.box // 2) * grid.pixel_size_angstrom
        return {
            "particles_kept": len(self.kept),
            "resolution_angstrom": fsc.resolution_angstrom(0.143),
            "limited_by_nyquist": fsc.crossing(0.143) is None,
            "aligned_resolution_angstrom": self.aligned_resolution_angstrom,
            "directional_range_angstrom": self.halves.masked.directional_range_angstrom(),
            "view_coverage": self.coverage,
            "missing_views": self.missing_views,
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
    model, half = reference.model, particles.halves(seed)
    images = ParticleSource.of(particles, model.grid)
    images = with_fitting_sign(images, model.image_model(model.reference), model.origins)
    band = reference.band_for(len(particles), particles.recorded_resolution_angstrom / 2)
    for _ in range(ATTEMPTS):
        posterior, noise, radius = align_halves(reference, images, half, band)
        particles.report_unusable(~posterior.usable, "left out")
        poses = posterior.to_poses(model.symmetry, model.grid.side_angstrom / radius)
        if not poses.matches:
            raise NoMapError(str(poses.status), poses.why_no_match.removeprefix("no match: "))
        kept = particle_mask(posterior)
        if np.bincount(half[kept], minlength=2).min() < FEWEST_PARTICLES // 4:
            break
        # Weighted by confidence, since an image in a wrong pose only echoes the reference.
        weighted = WeightedPoses.of(poses, poses.weights * kept)
        maps = half_maps(images.weighted(noise.weigh), weighted, half, model.symmetry)
        aligned = poses.aligned_resolution_angstrom
        first, second = (replace(own, aligned_resolution_angstrom=aligned) for own in maps)
        halves = HalfMaps(first, second, reference.halves.mask)
        reached = halves.fsc.crossing(0.143) or halves.mask.grid.box / 2
        if reached >= band + SHELLS_PAST_ALIGNMENT:
            posed = images.particles.with_poses(poses).with_halves(half)
            return _compared(reference, posed[kept], None if kept.all() else posed[~kept], halves)
        if (band := int(BAND_FRACTION * reached)) < NARROWEST_BAND:
            break
        log.info("The half maps agree only as far as they were aligned: aligning less far")
    cause = "the half maps agree only as far as the reference was used"
    if np.median(posterior.particle_scores) > UNDECIDED_SCORE:
        raise NoMapError("undecided", f"too few or too faint to tell: {cause}")
    raise NoMapError("no-match", cause)


def align_halves(
    reference: Reference, images: ParticleSource, half: Array, band: int
) -> tuple[PosePosterior, NoiseModel, float]:
    """The posterior of every row, the images' noise, and the radius that alignment reached."""
    trained, rows, radius = reference.model, images.particles.storage_order, 0.0
    posterior = PosePosterior.blank(len(rows), 1, 1)
    for h, density in enumerate(reference.references):
        own = rows[half[rows] == h]
        model, origins = adapt(images, own, trained.image_model(density, band), trained.origins)
        posterior.assign(own, align_globally(images, own, model, origins, title="Predicting"))
        radius = max(radius, model.radius)
    return posterior, replace(trained.noise, group_factors=model.noise.group_factors), radius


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
        missing_views(kept.poses.rotations[:, :, 2], reference.model.symmetry),
    )


def _strongest_peak(difference: Map, mask: Map) -> Peak:
    inside = mask.density > 0.5
    values = difference.density[inside]
    spread = max(1.48 * float(np.median(np.abs(values))), 1e-30)
    strongest = np.abs(values).argmax()
    voxel = np.unravel_index(np.flatnonzero(inside)[strongest], inside.shape)
    return Peak(float(values[strongest] / spread), np.array(voxel[::-1]))
