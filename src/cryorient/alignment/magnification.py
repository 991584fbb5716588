"""Find the pixel size at which images fit a reference.

A pixel size that is 3% off moves the rim of a molecule by a helix's radius. If the defocus was
fitted at the wrong pixel size, it is off by the square of that factor, and the CTF is right as it
is. If it was not, the CTF is wrong too. The images tell which.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np

from cryorient.alignment.engine import align
from cryorient.alignment.image_model import ImageModel
from cryorient.alignment.likelihood import log_likelihood, products, projections
from cryorient.alignment.origin_prior import OriginPrior
from cryorient.alignment.posterior import PosePosterior
from cryorient.alignment.search import GlobalSearch
from cryorient.arrays import Array
from cryorient.compute.threads import evenly
from cryorient.io.star import with_columns
from cryorient.particles import Particles
from cryorient.particles.metadata import PIXEL_SIZE, as_numbers
from cryorient.particles.sources import ParticleSource

log = logging.getLogger(__name__)

FIRST_SAMPLE, LATER_SAMPLE, FEWEST_PARTICLES = 96, 192, 16
STEP = 0.015  # a tenth of a cycle at the rim of a molecule, 20 shells out
TRIAL_FACTORS = 1 + STEP * np.arange(-3, 4)
MOST_ROUNDS = 4
# Coarser shells show the mask and the neighbours as much as the size of the molecule.
FIRST_SHELL, FEWEST_SHELLS = 10, 4
# A factor is applied if it is so far from 1, and so many standard errors. Less costs no resolution.
SMALLEST_CORRECTION, STANDARD_ERRORS = 0.004, 3.5
DEFOCUS = ("rlnDefocusU", "rlnDefocusV")


@dataclass(frozen=True)
class Magnification:
    """The true pixel size over the stated one, and whether the defocus scales with its square."""

    factor: float = 1.0
    scales_defocus: bool = False

    def applied_to(self, particles: Particles) -> Particles:
        """The same images, with a table that has the true pixel size."""
        if self.factor == 1:
            return particles
        metadata = particles.metadata
        rows, optics = metadata.rows, metadata.optics
        if PIXEL_SIZE not in metadata:
            stated = np.full(len(optics), particles.grid.pixel_size_angstrom)
            optics = with_columns(optics, {PIXEL_SIZE: stated})
        factors = {PIXEL_SIZE: self.factor}
        factors |= dict.fromkeys(DEFOCUS if self.scales_defocus else (), self.factor**2)
        for label, factor in factors.items():
            rows, optics = (
                with_columns(table, {label: factor * as_numbers(metadata.path, table, label)})
                if label in table.column_names
                else table
                for table in (rows, optics)
            )
        return replace(
            particles,
            metadata=replace(metadata, rows=rows, optics=optics),
            stated_sign=particles.contrast_sign,
            inherited_survey=None,
        )


def fit_magnification(
    images: ParticleSource,
    rows: Array,
    model: ImageModel,
    origins: OriginPrior,
    likely_factor: float = 1.0,
) -> Magnification:
    """From a sample of some rows. The factor is exactly 1 unless they clearly call for another.

    Args:
        likely_factor: if known from elsewhere. It is taken as it is, and the images tell the CTF.
    """

    def aligned(magnification: Magnification, count: int) -> _Trial:
        particles, sample = magnification.applied_to(images.particles), evenly(rows, count)
        source = ParticleSource.of(particles, images.grid, model.radius)
        return _Trial(
            magnification, source, sample, align(source, sample, model, GlobalSearch(origins))
        )

    def likelier_form(factor: float) -> _Trial:
        forms = (Magnification(factor, scales_defocus) for scales_defocus in (True, False))
        trials = (aligned(form, LATER_SAMPLE) for form in forms)
        return max(trials, key=lambda trial: trial.posterior.evidence.sum())

    if likely_factor != 1:
        best = likelier_form(likely_factor).magnification
    else:
        trial = aligned(best := Magnification(), FIRST_SAMPLE)
        factor, error = trial.likeliest_factor(model)
        if abs(factor - 1) > max(STANDARD_ERRORS * error, SMALLEST_CORRECTION):
            for _ in range(MOST_ROUNDS):  # poses that were fitted at a wrong size hide some of it
                trial = likelier_form(best.factor * factor)
                best, (factor, _) = trial.magnification, trial.likeliest_factor(model)
                if abs(factor - 1) < SMALLEST_CORRECTION:
                    break
            best = replace(best, factor=best.factor * factor)
    if best.factor != 1:
        log.warning(
            "%s: the images fit the model at %.3f times their stated pixel size, which is used%s",
            images.particles.path,
            best.factor,
            ", with the defocus scaled to match" * best.scales_defocus,
        )
    return best


@dataclass(frozen=True)
class _Trial:
    """Some rows, read at a magnification and aligned."""

    magnification: Magnification
    images: ParticleSource
    rows: Array
    posterior: PosePosterior

    def likeliest_factor(self, model: ImageModel) -> tuple[float, float]:
        """A further one, at these poses, and its standard error from how the images scatter."""
        images, rows, posterior = self.images, self.rows, self.posterior
        chosen = np.flatnonzero(posterior.usable & (posterior.particle_scores > 0))
        if len(chosen) < FEWEST_PARTICLES:
            return 1.0, np.inf
        poses = posterior.likeliest()[chosen]
        first = max(min(FIRST_SHELL, round(model.radius) - FEWEST_SHELLS), 1)
        batch = (
            images.weighted(model.noise.weigh).read(rows[chosen]).centred(poses.origins_angstrom)
        )

        def scores(factor: float) -> Array:
            """With a scale for each shell, or the fit would stretch the reference's falloff too."""
            signal = projections(model.references[0].transform, batch, poses.rotations / factor)
            match, norm = batch.disc.shell_sums(products(batch, signal))[..., first:]
            scales = match.sum(axis=0).clip(0) / np.maximum(norm.sum(axis=0), 1e-30)
            return log_likelihood(match, norm, scales).sum(axis=1)

        by_factor = np.array([scores(factor) for factor in TRIAL_FACTORS], float)
        top = int(np.clip(by_factor.sum(axis=1).argmax(), 1, len(TRIAL_FACTORS) - 2))
        below, middle, above = by_factor[top - 1 : top + 2]
        slopes, curvature = (above - below) / 2, max((2 * middle - above - below).sum(), 1e-9)
        offset = np.clip(slopes.sum() / curvature, -1, 1)
        error = min(slopes.std() * np.sqrt(len(slopes)) / max(curvature, abs(slopes.sum())), 1e3)
        return float(TRIAL_FACTORS[top] + STEP * offset), float(STEP * error)
