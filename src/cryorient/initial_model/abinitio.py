"""Stochastic expectation-maximisation: a map from images that have no poses.

Each round scores a batch of images on a grid of poses that is turned at random, draws poses from
the posterior, and adds the images to running sums from which the next map is made.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import fft, special
from scipy.spatial.transform import Rotation

from cryorient.arrays import Array
from cryorient.geometry import PointGroup, Poses, point_group
from cryorient.imaging import distance_from_centre, soft_edge
from cryorient.initial_model.expectation import Band, Posterior, posterior, turned_views
from cryorient.initial_model.sample import Sample
from cryorient.maps.volume import Map, fourier_radii
from cryorient.reconstruction.accumulator import FourierSums
from cryorient.reconstruction.inversion import invert

# HEALPix nside for each cycle a diameter. A search can be coarse, since its grid keeps turning.
SEARCH_FINENESS, TEST_FINENESS = 0.6, 1.0
WEIGHT_FLOOR = 0.3
# In C1, the images of a symmetric particle with favoured views tend to gather at one of their mates
# and leave the map smeared. So a crowded view is penalised by this times the log of its crowding.
BALANCE = 5.0
CROWD_RADIANS, RECENT_VIEWS = 0.25, 1000
LOG_JUNK_ODDS = math.log(0.2)
MASK_EDGE = 0.06  # of the box


class Round(NamedTuple):
    """One batch.

    Attributes:
        share: of the sample's radius that it uses.
        memory: the weight of the sums so far.
        rough: whether to cut off negative density and balance the views. Both steer a rough map
            well, and blur a good one.
    """

    share: float
    images: int
    memory: float
    rough: bool


def marching(first_share: float, rounds: int, images: int) -> list[Round]:
    """Rounds whose resolution rises in steps of an eighth."""
    shares = np.floor(8 * np.linspace(first_share, 1.12, rounds)) / 8
    return [Round(float(share), images, 0.6, True) for share in shares]


def settling(rounds: int, images: int) -> list[Round]:
    """Rounds that average many images, to end with little noise."""
    return [Round(1.0, images, 0.9, False)] * rounds


@dataclass(frozen=True)
class Model:
    """A map, on the scale of a sample's spectra, that has a group's symmetry."""

    group: PointGroup
    density: Map

    def posterior(self, sample: Sample, rows: Array, seed: int) -> Posterior:
        """On a fine grid over all rotations, which is the same for every model."""
        rng, band = np.random.default_rng(seed), sample.band(1.0)
        nside = max(round(TEST_FINENESS * band.radius * sample.diameter), 4)
        views = turned_views(nside, point_group("C1"), rng)
        return posterior(self.density, sample.spectra[rows], band, views, nside, True, rng)

    def poses(self, sample: Sample, seed: int) -> tuple[Poses, Array]:
        """A pose for each image, and (n,) whether it holds a particle rather than junk."""
        rng, band = np.random.default_rng(seed), sample.band(1.0)
        nside = _nside(sample, band, self.group, TEST_FINENESS)
        views = turned_views(nside, self.group, rng)
        found = posterior(self.density, sample.spectra, band, views, nside, True, rng)
        rotations, origins = found.likeliest()
        origins = (origins + sample.origins) * sample.particles.grid.side_angstrom
        return Poses(rotations, origins), particle_odds(found.evidence) > 0.5


def log_likelihoods(found: Posterior) -> Array:
    """(n,) of images that may also be junk, less that of images known to hold no particle."""
    return np.logaddexp(found.evidence, LOG_JUNK_ODDS) - np.logaddexp(0, LOG_JUNK_ODDS)


def maximise(
    sample: Sample,
    rows: Array,
    group: PointGroup,
    rounds: Sequence[Round],
    rng: np.random.Generator,
    start: Map | None = None,
) -> Model:
    """Fit a map to some rows, from a map on the group's axes or else from random poses."""
    density, running, recent = start, None, np.empty((0, 3))
    for round_ in rounds:
        band = sample.band(round_.share)
        spectra = sample.spectra[rng.choice(rows, min(round_.images, len(rows)), replace=False)]
        if density is None:
            found = _random_poses(len(spectra), rng)
        else:
            nside = _nside(sample, band, group, SEARCH_FINENESS)
            balanced = round_.rough and len(group) == 1
            views = turned_views(nside, group, rng)
            crowding = BALANCE * _log_crowding(views, recent) if balanced else 0.0
            found = posterior(
                density, spectra, band, views, nside, round_.share > 0.8, rng, crowding
            )
        recent = np.concatenate([found.likeliest()[0][:, :, 2], recent])[:RECENT_VIEWS]
        sums = _backproject(sample, spectra, band, found)
        if running is not None and running.grid == sums.grid:
            running.voxels *= round_.memory
            sums.voxels += running.voxels
        running = sums
        density = _constrained(invert(sums, group, WEIGHT_FLOOR), sample.support, round_.rough)
    assert density is not None
    return Model(group, density)


def sphere_mask(box: int, support: float) -> Array:
    """(box, box, box) for a radius that is a fraction of the box."""
    return soft_edge(distance_from_centre(box, 3) / box, support - MASK_EDGE / 2, MASK_EDGE)


def _nside(sample: Sample, band: Band, group: PointGroup, fineness: float) -> int:
    """A large group leaves few views to try, so they can be closer."""
    return max(round(fineness * band.radius * sample.diameter * min(len(group), 24) ** 0.15), 3)


def _log_crowding(views: Array, recent: Array) -> Array:
    """(views,) how often images lately took each view or its opposite, relative to uniform."""
    counts = np.exp(((views @ recent.T) ** 2 - 1) / CROWD_RADIANS**2).sum(axis=1)
    return np.log(counts / max(counts.mean(), 1e-9) + 0.3)


def _random_poses(count: int, rng: np.random.Generator) -> Posterior:
    rotations = Rotation.random(count, random_state=rng).as_matrix()[:, None]
    return Posterior(np.zeros(count), rotations, np.zeros((count, 1, 2)), np.ones((count, 1)))


def particle_odds(evidence: Array) -> Array:
    """The chance that each image is no junk. A poor map must not reject most of them."""
    return special.expit(evidence - min(LOG_JUNK_ODDS, np.median(evidence) - 2))


def _backproject(sample: Sample, spectra: Array, band: Band, found: Posterior) -> FourierSums:
    box = 2 * fft.next_fast_len(max(math.ceil(band.radius) + 1, 4), real=True)
    sums = FourierSums(sample.particles.grid.with_box(box))
    weights = found.weights * particle_odds(found.evidence)[:, None]
    drawn = np.nonzero(weights > 0.01)
    spectra = (spectra[:, : len(band.disc)] * (band.disc.counted > 0)[:, None])[drawn[0]]
    planes = found.rotations[drawn][:, :, :2]
    sums.insert(spectra, band.disc, planes, found.origins[drawn], weights[drawn])
    sums.fold()
    return sums


def _constrained(raw: Map, support: float, positive: bool) -> Map:
    """Flatten the solvent. Each shell is then scaled to fit the images as well as it can."""
    box = raw.grid.box
    mask = sphere_mask(box, support)
    density = raw.density - np.average(raw.density, weights=mask * (1 - mask))
    density = mask * (density.clip(0) if positive else density)
    before, after = fft.rfftn(raw.density), fft.rfftn(density)
    shell = np.rint(fourier_radii(box)).astype(int).ravel()
    cross, power = (np.bincount(shell, (a * after.conj()).real.ravel()) for a in (before, after))
    gain = (cross / np.maximum(power, 1e-30)).clip(0, 1.5)
    gain[0] = gain[1]
    return Map(density, raw.pixel_size_angstrom).filtered(gain)
