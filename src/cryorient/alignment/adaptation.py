"""Fit a search to the data set in hand.

New particles often differ from the training set: raw picks lie further off centre than refined
particles, and another microscope has other noise. A pilot run on a sample looks for that. What
training learnt is replaced only where the sample clearly disagrees, so on like data a particle's
pose does not depend on which others are in the file.
"""

import logging
from dataclasses import replace

import numpy as np

from cryorient.alignment.model import ImageStatistics, LikelihoodModel
from cryorient.alignment.noise import image_statistics, mean_power
from cryorient.alignment.origin_prior import OriginPrior
from cryorient.alignment.search import Search
from cryorient.arrays import Array
from cryorient.particles import Particles
from cryorient.particles.normalising import NormalisingReader

log = logging.getLogger(__name__)

PILOT_SIZE = 64
FEWEST_FOR_STATISTICS = 32
PILOT_RANGE = 0.22  # of the box
SURE = 0.5
CLEAR_SCORE = 25.0  # the log of far more poses than a search tries
# What counts as clear disagreement: a factor in noise or contrast, and a share of the origins.
CLEAR_FACTOR = 1.3
CLEAR_SHARE_OUTSIDE = 0.12


def adapt(model: LikelihoodModel, particles: Particles) -> tuple[Search, OriginPrior]:
    """A search and a prior on origins that suit these particles."""
    rows = particles.sample_rows(PILOT_SIZE)
    statistics = _with_own_spectrum(model, particles, rows)
    search = Search(model, statistics, particles)
    trained = model.origins
    reach = max(PILOT_RANGE * model.grid.side_angstrom, trained.range_angstrom)
    wide = replace(trained, sd_angstrom=reach / 2, range_angstrom=reach)
    found = search.align(wide, search.quick, rows)
    pilot = search.as_poses(found)

    # Junk would lower the contrast. Where nearly all looks like junk, the contrast may be why.
    usable = found["particle_score"] > 0
    if usable.sum() < FEWEST_FOR_STATISTICS:
        usable = ~search.reader.unusable[rows]
    if usable.sum() >= FEWEST_FOR_STATISTICS:
        sample = (rows[usable], pilot[usable], search.transform)
        own = image_statistics(search.reader, statistics.power, [sample])
        ratio = own.contrast_mean / statistics.contrast_mean
        if ratio > 0 and not 1 / CLEAR_FACTOR < ratio < CLEAR_FACTOR:
            log.info("The signal is %.2g times as strong as in training", ratio)
            search = Search(model, own, particles)

    # Noise too finds a best pose somewhere in a wide search, so only clear particles count.
    is_clear = (found["confidence"] > SURE) & (~found["doubtful"] | (found["score"] > CLEAR_SCORE))
    origins = pilot.origins_angstrom[is_clear]
    outside = (
        trained.distances_angstrom(origins)
        > trained.range_angstrom + model.grid.pixel_size_angstrom
    )
    if outside.sum() <= CLEAR_SHARE_OUTSIDE * len(rows):
        return search, trained
    prior = OriginPrior.fit(origins, model.grid) if len(rows) >= FEWEST_FOR_STATISTICS else wide
    log.info(
        "The particles are further off centre than in training: searching %.0f Å",
        prior.range_angstrom,
    )
    return search, prior


def _with_own_spectrum(
    model: LikelihoodModel, particles: Particles, rows: Array
) -> ImageStatistics:
    trained = model.statistics
    if len(rows) < FEWEST_FOR_STATISTICS:
        return trained
    reader = NormalisingReader(particles, model.grid, trained.power, model.band)
    ratio = mean_power(reader, rows) / trained.power
    if np.sqrt(np.mean(np.log(ratio[3 : model.band]) ** 2)) < np.log(CLEAR_FACTOR):
        return trained
    log.info("The noise spectrum differs from that of training: using these particles' own")
    return replace(trained, power=trained.power * ratio, noise=trained.noise * ratio)
