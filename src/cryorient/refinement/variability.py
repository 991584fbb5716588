"""3D variability: a few principal maps of the residuals from a consensus, and images' coordinates.

It is probabilistic PCA (Tipping and Bishop 1999; Punjani and Fleet 2021). Neighbours, ice and
contaminants vary too, but do not turn with the molecule. So a map's noise is measured by scoring it
at a wrong in-plane angle, and only the variance beyond that counts.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

from cryorient.alignment.image_model import ImageModel
from cryorient.arrays import Array
from cryorient.compute.memory import require_memory
from cryorient.geometry import Poses, rotations_from_euler
from cryorient.imaging import soft_edge
from cryorient.imaging.disc import FourierDisc
from cryorient.maps.masks import WORKING_BOX
from cryorient.maps.volume import Map
from cryorient.particles.sources import ImageSource
from cryorient.refinement.difference_maps import DifferenceMaps, MapLearner
from cryorient.refinement.residuals import Residuals, Scores

COMPONENTS = 6
# A clear difference takes three to six iterations to emerge from a random start.
ITERATIONS = (7, 14)  # the fewest, and the most while a map still grows or none has emerged
GROWTH = 0.1  # of a map's signal-to-noise ratio, in one iteration
HELD_OUT_FRACTION = 0.25
WRONG_ANGLES_DEGREES = (50.0, 310.0)
CONTROLS_HELD_OUT = 4  # wrong angles for each image that is held out, so that they add little error
CLEAR_STANDARD_ERRORS = 3.5
# Of a coordinate. Two equal classes along a weaker one could be told apart only two times in three.
LEAST_SIGNAL_TO_NOISE = 0.2
LEAST_PRIOR = 0.02  # the signal-to-noise ratio that a map is given while it has found nothing
LEAST_INDEPENDENCE = 0.05  # of a map's power, which other maps must leave unexplained
# Fourier shells across the molecule: enough to see a domain move, and few enough to be quick.
SHELLS_ACROSS, RADIUS_RANGE = 14.0, (10.0, 30.0)
MASK_GROWTH = 0.05  # of the molecule's diameter: a rare state may reach beyond the consensus


@dataclass(frozen=True)
class Variability:
    """Principal maps, strongest first, scaled so that their amplitudes have unit variance.

    Attributes:
        scores: of every image as if it had been left out, and weighted by the noise as measured.
        signal_to_noise: (m,) the variance of an amplitude, over that of its error in one image.
        noise: (m,) the variance of each map's matches at wrong angles, over that expected.
    """

    maps: DifferenceMaps
    scores: Scores
    signal_to_noise: Array
    noise: Array

    @classmethod
    def empty(cls, maps: DifferenceMaps) -> Self:
        """With none of the maps."""
        shape = (*maps.echoes.shape[:2], 0)
        scores = Scores(np.zeros(shape), np.zeros((*shape, 0)))
        return cls(maps[:0], scores, np.zeros(0), np.zeros(0))

    def __len__(self) -> int:
        return len(self.maps)

    def __getitem__(self, maps: Array) -> Self:
        scores = self.scores.along(np.eye(len(self))[:, maps])
        return type(self)(self.maps[maps], scores, self.signal_to_noise[maps], self.noise[maps])

    @property
    def coordinates(self) -> Array:
        """(n, m) each image's likeliest amplitudes, in its own pose."""
        return posterior_amplitudes(self.scores)[0]

    def scores_of(self, others: Residuals) -> Scores:
        """Of images that played no part, in every symmetry mate."""
        return others.scores(self.maps.transforms, others.mates).with_noise(self.noise)


def find_variability(
    images: ImageSource,
    rows: Array,
    poses: Poses,
    model: ImageModel,
    mask: Map,
    *,
    radius: float | None = None,
    components: int = COMPONENTS,
    seed: int = 0,
) -> Variability:
    """How some particles differ from the model's first reference. There may be no map at all.

    The maps have no symmetry, and only those that images which were held out confirm are kept.

    Args:
        poses: of these rows, which should hold no junk.
        mask: where to look, such as `grown(consensus_mask)`.
        radius: in Fourier pixels. By default `radius_for(mask)`.
    """
    rng, radius = np.random.default_rng(seed), min(radius or radius_for(mask), model.limit)
    require_memory(held_bytes(len(rows), radius), "3D variability", "pass fewer particles")
    residuals = Residuals.of(images, rows, poses, model, radius)
    learner = MapLearner(residuals, rng.random(len(rows)) >= HELD_OUT_FRACTION, mask, rng)
    return principal_maps(learner, components, rng)


def principal_maps(
    learner: MapLearner, count: int, rng: np.random.Generator, at_least: int = 0
) -> Variability:
    """At most so many, from a random start: those that the images which are held out confirm."""
    residuals, learnt, own = learner.residuals, learner.learnt, slice(1)
    maps = learner.learn(rng.standard_normal((len(residuals), count)), np.zeros((count, count)))
    found = measured(residuals, maps, learnt, rng, own)
    for iteration in range(1, ITERATIONS[1] + 1):
        means, covariances = posterior_amplitudes(found.scores)
        maps = learner.learn(means, covariances[learnt].mean(axis=0), old=found.maps)
        before, found = found.signal_to_noise, measured(residuals, maps, learnt, rng, own)
        if iteration >= ITERATIONS[0] and _has_settled(before, found.signal_to_noise):
            break
    is_confirmed = _confirmed(residuals, found.maps, ~learnt, rng)
    return found[is_confirmed | (np.arange(len(found)) < at_least)]


def _has_settled(before: Array, now: Array) -> bool:
    before, now = (np.sort(own[own > LEAST_SIGNAL_TO_NOISE]) for own in (before, now))
    return 0 < len(now) == len(before) and bool((now < (1 + GROWTH) * before).all())


def measured(
    residuals: Residuals,
    maps: DifferenceMaps,
    learnt: Array,
    rng: np.random.Generator,
    mates: slice = slice(None),
) -> Variability:
    """The principal axes of the span of some maps, by the images (n,) that they came from."""
    rotations = np.hstack(
        [residuals.mates[:, mates], _at_wrong_angles(residuals.rotations, 1, rng)]
    )
    matches, norms = residuals.scores(maps.transforms, rotations)
    matches[:, :-1] -= maps.echoes[:, mates]

    mean_norms = norms[learnt, 0].mean(axis=0)
    units = 1 / np.sqrt(mean_norms.diagonal() + 1e-300)
    values, axes = np.linalg.eigh(mean_norms * np.outer(units, units))
    axes = (units[:, None] * axes / np.sqrt(np.abs(values) + 1e-30))[:, values > LEAST_INDEPENDENCE]
    white = matches[learnt, 0] @ axes
    axes = axes @ np.linalg.eigh(white.T @ white)[1][:, ::-1]

    matches, norms = Scores(matches, norms).along(axes)
    powers, expected = matches**2, norms.diagonal(0, 2, 3)
    noise = powers[:, -1].sum(axis=0) / expected[:, -1].sum(axis=0)
    ratios = powers[learnt, 0].mean(axis=0) / noise - 1
    # An image that sees more of a map has a larger signal as well as a larger noise.
    spread = (expected[learnt, 0] ** 2).mean(axis=0)
    sds = np.sqrt(np.maximum(ratios, LEAST_PRIOR) * noise / spread)
    scores = Scores(matches[:, :-1], norms[:, :-1]).with_noise(noise).along(np.diag(sds))
    return Variability(maps.along(axes * sds), scores, ratios / spread, noise)


def posterior_amplitudes(scores: Scores) -> tuple[Array, Array]:
    """Means (n, m) and covariances (n, m, m) in the first mate, for a standard normal prior."""
    covariances = np.linalg.inv(scores.norms[:, 0] + np.eye(scores.norms.shape[-1]))
    return (covariances @ scores.matches[:, 0, :, None])[..., 0], covariances


def _confirmed(
    residuals: Residuals, maps: DifferenceMaps, held_out: Array, rng: np.random.Generator
) -> Array:
    """(m,) which maps clearly vary more in the right pose than in wrong ones."""
    residuals = residuals[np.flatnonzero(held_out)]
    wrong = _at_wrong_angles(residuals.rotations, CONTROLS_HELD_OUT, rng)
    rotations = np.hstack([residuals.rotations[:, None], wrong])
    matches, norms = residuals.scores(maps.transforms, rotations)
    powers = matches**2 / (norms.diagonal(0, 2, 3).mean(axis=0) + 1e-300)
    noise = powers[:, 1:].mean(axis=1)
    excess = powers[:, 0] - noise
    is_clear = excess.sum(axis=0) > CLEAR_STANDARD_ERRORS * excess.std(axis=0) * len(excess) ** 0.5
    return is_clear & (excess.sum(axis=0) > LEAST_SIGNAL_TO_NOISE * noise.sum(axis=0))


def _at_wrong_angles(rotations: Array, count: int, rng: np.random.Generator) -> Array:
    """(n, count, 3, 3) the same views, at other in-plane angles."""
    angles = np.zeros((len(rotations), count, 3))
    angles[..., 2] = rng.uniform(*WRONG_ANGLES_DEGREES, angles.shape[:2])
    return rotations[:, None] @ rotations_from_euler(angles)


def radius_for(mask: Map) -> float:
    """The band to look for differences in, in Fourier pixels. A small mask affords a wide one."""
    return float(np.clip(SHELLS_ACROSS / _diameter(mask), *RADIUS_RANGE))


def held_bytes(count: int, radius: float) -> int:
    """The memory that so many residuals take."""
    return count * 3 * FourierDisc.of(2 * math.ceil(radius), radius).counted.nbytes


def grown(mask: Map) -> Map:
    """A consensus's mask, with room for what its rarer states have outside it."""
    coarse = mask.resampled(mask.grid.with_box(min(mask.grid.box, WORKING_BOX)))
    distance = ndimage.distance_transform_edt(coarse.density < 0.5).astype(np.float32)
    growth = MASK_GROWTH * _diameter(coarse) * coarse.grid.box
    return replace(coarse, density=soft_edge(distance, growth, 3))


def _diameter(mask: Map) -> float:
    """In boxes, of the ball with the same radius of gyration."""
    inside = np.argwhere(mask.density > mask.density.max() / 2) / mask.grid.box
    return max(2 * math.sqrt(5 / 3 * inside.var(axis=0).sum()), 1 / mask.grid.box)
