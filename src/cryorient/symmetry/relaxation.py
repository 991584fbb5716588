"""Look for detail that breaks a group, as far in resolution as the images allow.

Under the group each image has a precise pose, known up to its symmetry mates. Under a subgroup the
map gains an asymmetric part, and the mates differ. That part is learnt by expectation-maximisation
over the mates alone, and then has to improve the likelihood of the images that were left out.
"""

from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage, special

from cryorient.alignment.model import FEWEST_SHELLS, LikelihoodModel
from cryorient.arrays import Array
from cryorient.compute.threads import parallel_map, pieces
from cryorient.geometry import PointGroup
from cryorient.imaging.disc import IMAGINARY, REAL, WEIGHT, FourierDisc
from cryorient.initial_model.abinitio import sphere_mask
from cryorient.initial_model.sample import Sample
from cryorient.maps.projection import padded_transform, slices
from cryorient.maps.volume import Map
from cryorient.particles import Particles
from cryorient.particles.normalising import NormalisingReader
from cryorient.reconstruction.accumulator import FourierSums
from cryorient.reconstruction.inversion import invert
from cryorient.refinement.training import WEIGHT_FLOOR
from cryorient.symmetry.tolerance import Asymmetry

IMAGES_PER_TASK = 64
# In cycles a diameter. Below the first lie neighbours and gradients in the ice, which mates could
# model. Most rounds stop at the second, since they only have to find a start.
LOWEST, STARTING_BAND = 2.0, 9.0
STARTING_ROUNDS, FINAL_ROUNDS = 14, 2
# While it is learnt, the asymmetric part is scaled to add at least this to an image's likelihood.
LEAST_SIGNAL = 4.0
# The share of the map's power that it is expected to have.
PRIOR_SHARE = 0.1
USEFUL_FSC = 0.3
# An asymmetry that adds this much to each image's likelihood is found.
DETECTABLE_SIGNAL = 4.0


@dataclass(frozen=True)
class Relaxed:
    """A subgroup's model.

    Attributes:
        gains: (held out,) its log-likelihood over that of the group.
        rotations: (n, 3, 3) each image's likeliest mate.
    """

    subgroup: PointGroup
    gains: Array
    asymmetry: Asymmetry
    rotations: Array


class Relaxation:
    """What a model leaves unexplained in particles with poses. `training` (n,) marks its own."""

    def __init__(
        self, model: LikelihoodModel, particles: Particles, training: Array, sample: Sample
    ) -> None:
        self.model, self._poses, self._training = model, particles.poses, training
        self._diameter, self._support = sample.diameter, sample.support
        fsc = model.fsc.clip(0, 0.999)
        self._signal_to_noise = 2 * fsc / (1 - fsc) / len(model.symmetry)  # of a map in C1
        self._radius = float(
            np.clip(np.sum(model.fsc > USEFUL_FSC), FEWEST_SHELLS, model.grid.box / 2)
        )
        reader = NormalisingReader(particles, model.grid, model.statistics.power, self._radius)
        self._disc, self._residuals = reader.disc, reader.empty(len(particles))
        shell = np.rint(self._disc.radii).reshape(-1, 1)
        self._shells = (shell == np.arange(1, round(self._radius))).astype(np.float32)
        self._magnifications = reader.magnifications[reader.group_index]
        transform = padded_transform(model.reference, self._radius)
        parts = parallel_map(
            lambda piece: self._subtract(reader, transform, piece),
            pieces(len(particles), IMAGES_PER_TASK),
        )
        weight, first, second = np.sum(parts, axis=0) / len(particles)
        self._power, self._precision = self._by_shell(second), self._by_shell(weight)
        sphere = self._by_shell(first) ** 2 / np.maximum(self._by_shell(weight), 1e-30)
        # By shell, the log-likelihood that an image owes to what is not spherical in the map.
        self._signal = self._power - sphere

    def tested_frequency(self, share: float) -> float:
        """In 1/Å: had this share of the power broken the group from here on, it would be found."""
        ratio = share * self._signal_to_noise[1 : len(self._signal) + 1]
        beyond = np.cumsum((share * self._signal.clip(0) * ratio / (1 + ratio))[::-1])
        shells = np.arange(len(beyond), 0, -1) - 0.5
        radius = np.interp(DETECTABLE_SIGNAL, beyond, shells, right=0)
        return float(radius / self.model.grid.side_angstrom)

    def relax(self, subgroup: PointGroup, rng: np.random.Generator) -> Relaxed:
        """`subgroup` is on the axes of the model's group."""
        mates = _coset_representatives(self.model.symmetry, subgroup)
        training, held_out = np.flatnonzero(self._training), np.flatnonzero(~self._training)
        start = min(STARTING_BAND / self._diameter, self._radius)
        # Halves take turns, so that no round fits the noise of its own images again.
        rounds = [(training[number % 2 :: 2], start) for number in range(STARTING_ROUNDS)]
        part = self._reconstruct(training, rng.choice(mates, len(training)), subgroup, start)
        for rows, radius in rounds + [(training, self._radius)] * FINAL_ROUNDS:
            matches, norms = (own.sum(axis=2) for own in self._match(part, rows, mates))
            scale = max(np.sqrt(LEAST_SIGNAL / max(norms.mean(), 1e-12)), 1)
            scores = 2 * scale * matches - scale**2 * norms
            drawn = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
            part = self._reconstruct(rows, mates[drawn], subgroup, radius)

        matches, norms = self._match(part, np.arange(len(self._poses)), mates)
        by_shell = 2 * matches - norms
        scores = by_shell.sum(axis=2)
        weights = special.softmax(scores[held_out], axis=1)
        broken = np.einsum("nm,nms->s", weights, by_shell[held_out]) / len(held_out)
        side, precision = self.model.grid.side_angstrom, np.maximum(self._precision, 1e-30)
        asymmetry = Asymmetry(
            np.arange(1, len(broken) + 1) / side,
            broken / precision,
            (self._power + broken.clip(0)) / precision,
            len(mates),
            self._diameter * side,
        )
        gains = special.logsumexp(scores[held_out], axis=1) - np.log(len(mates))
        rotations = mates[scores.argmax(axis=1)] @ self._poses.rotations
        return Relaxed(subgroup, gains, asymmetry, rotations)

    def _by_shell(self, values: Array) -> Array:
        """Sum (..., tiles, 16) in shells from 1 to the band's edge."""
        samples = values.shape[-2] * values.shape[-1]
        return (values.reshape(-1, samples) @ self._shells[:samples]).reshape(
            *values.shape[:-2], -1
        )

    def _subtract(self, reader: NormalisingReader, transform: Array, piece: slice) -> Array:
        """Store centred, noise-weighted residuals at each image's own contrast. Returns sums."""
        disc, statistics, poses = self._disc, self.model.statistics, self._poses[piece]
        spectra = reader.read(
            np.arange(piece.start, piece.stop), out=self._residuals[piece]
        ).transforms
        spectra /= disc.spread_shells(statistics.noise)[:, None]
        data, weight = spectra[:, :, REAL] + 1j * spectra[:, :, IMAGINARY], spectra[:, :, WEIGHT]
        data *= disc.shift_factors(-poses.origins_angstrom / self.model.grid.side_angstrom)
        planes = poses.rotations[:, :, :2] @ self._magnifications[piece]
        signal = slices(transform, planes, disc.frequencies)
        power = signal.real**2 + signal.imag**2
        match, norm = (
            (data * signal.conj()).real.sum(axis=(1, 2)),
            (weight * power).sum(axis=(1, 2)),
        )
        prior = statistics.contrast_sd**-2
        contrast = (2 * match + prior * statistics.contrast_mean) / (2 * norm + prior)
        contrast = contrast.clip(0).astype(np.float32)[:, None, None]
        weight *= contrast**2
        data = (contrast * data - weight * signal) * (disc.radii * self._diameter > LOWEST)
        spectra[:, :, REAL], spectra[:, :, IMAGINARY] = data.real, data.imag
        return np.array([(weight * own).sum(axis=0) for own in (1, signal.real, power)], float)

    def _match(self, part: Map, rows: Array, mates: Array) -> tuple[Array, Array]:
        """(rows, mates, shells) products of an asymmetric part with the residuals and itself."""
        transform = padded_transform(part)
        tiles = self._disc.tiles_within(part.grid.box / 2)

        def match(piece: slice) -> Array:
            own = rows[piece]
            planes = (
                mates @ (self._poses.rotations[own, :, :2] @ self._magnifications[own])[:, None]
            )
            values = slices(transform, planes.reshape(-1, 3, 2), self._disc.frequencies[:tiles])
            values = values.reshape(len(own), len(mates), tiles, -1)
            values -= values.mean(axis=1, keepdims=True)  # what has the group is in the model
            real, imaginary, weight = np.moveaxis(self._residuals[own, None, :tiles], 3, 0)
            products = real * values.real + imaginary * values.imag
            return self._by_shell(np.array([products, weight * (values.real**2 + values.imag**2)]))

        size = 4 * IMAGES_PER_TASK // len(mates)
        matches, norms = np.concatenate(parallel_map(match, pieces(len(rows), size)), axis=1)
        return matches, norms

    def _reconstruct(self, rows: Array, mates: Array, subgroup: PointGroup, radius: float) -> Map:
        box = min(2 * fft.next_fast_len(max(round(radius), 4), real=True), self.model.grid.box)
        grid = self.model.grid.with_box(box)
        tiles = self._disc.tiles_within(box / 2)
        disc = FourierDisc(box, self._disc.frequencies[:tiles], self._disc.counted[:tiles])
        planes = mates @ self._poses.rotations[rows, :, :2] @ self._magnifications[rows]

        sums, count = FourierSums(grid), len(rows)
        sums.insert(
            self._residuals[rows, :tiles], disc, planes, np.zeros((count, 2)), np.ones(count)
        )
        sums.fold()
        # What only one subunit has can lie outside the group's mask.
        mask = np.maximum(
            self.model.mask.resampled(grid).density, sphere_mask(box, self._support) / 2
        )
        ratio = PRIOR_SHARE * self._signal_to_noise * len(subgroup) * count / self._training.sum()
        gain = ratio / (1 + ratio) * (np.arange(len(ratio)) * self._diameter > LOWEST)
        masked = Map(invert(sums, subgroup, WEIGHT_FLOOR).density * mask, grid.pixel_size_angstrom)
        # Asymmetry is mostly local, so quiet places are mostly noise.
        part = masked.filtered(gain).density
        envelope = ndimage.gaussian_filter(part**2, 1.0) + 1e-30
        part *= envelope / (envelope + np.average(envelope, weights=mask))
        return Map(part, grid.pixel_size_angstrom)


def _coset_representatives(group: PointGroup, subgroup: PointGroup) -> Array:
    """(mates, 3, 3) one operator of each set that the subgroup makes equivalent."""
    chosen: list[Array] = []
    for operator in group.operators:
        coset = subgroup.operators @ operator
        if not any(np.abs(coset - own).max(axis=(1, 2)).min() < 1e-6 for own in chosen):
            chosen.append(operator)
    return np.array(chosen)
