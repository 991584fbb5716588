"""The posterior over a grid of poses: how well a map explains each image, and poses drawn from it.

Images and templates are expanded in Fourier-Bessel functions that fit the particle and the band.
Those do not depend on the map, so a new map costs little, and all maps are judged alike.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.spatial.transform import Rotation

from cryorient.alignment.pose_sampling import draw_cells
from cryorient.arrays import Array
from cryorient.compute.devices import Device, choose_device
from cryorient.compute.lanes import WIDTH
from cryorient.compute.threads import joined, parallel_map, pieces
from cryorient.geometry import (
    PointGroup,
    asymmetric_unit,
    healpix_views,
    psi_angles,
    rotations_from_views,
)
from cryorient.geometry.grids import hexagonal_lattice
from cryorient.imaging.disc import WEIGHT, FourierDisc
from cryorient.imaging.fourier_bessel import fourier_bessel_functions
from cryorient.imaging.steerable import SteerableBasis, in_blocks
from cryorient.imaging.steerable_kernels import LOWEST
from cryorient.maps.projection import padded_transform, slices
from cryorient.maps.volume import Map

IMAGES_PER_TASK, TRIAL_IMAGES = 64, 8
SECONDS_PER_CELL = 2e-9
# A search computes this many posteriors, or more, and they share the cost of starting a GPU.
POSTERIORS_PER_SEARCH = 200
DRAWS = 4
# A disc has no zero frequency, so the function that holds a particle's bulk seems to leak badly.
LEAST_INSIDE = 0.1
SHIFT_STEP_CYCLES = 0.25


@dataclass(frozen=True)
class Band:
    """The first tiles of a sample's disc, out to a radius in cycles a box.

    Attributes:
        ring_means: (samples, rings) averages samples around rings,
        ring_sums: and this sums them.
    """

    radius: float
    disc: FourierDisc
    basis: SteerableBasis
    ring_sums: Array
    ring_means: Array


def band_of(whole: FourierDisc, radius: float, support: float) -> Band:
    """For particles within a support radius, which is a fraction of the box."""
    counted = whole.counted * (whole.radii < radius)
    tiles = np.flatnonzero(counted.any(axis=1))[-1] + 1
    disc = FourierDisc(whole.box, whole.frequencies[:tiles], counted[:tiles])
    basis = SteerableBasis.from_radial(
        disc.frequencies, fourier_bessel_functions(disc, support, LEAST_INSIDE)
    )
    rings = np.rint(2 * disc.radii).reshape(-1, 1)
    sums = ((rings == np.unique(rings)) * np.floor(disc.counted).reshape(-1, 1)).astype(np.float32)
    return Band(radius, disc, basis, sums, sums / np.maximum(sums.sum(axis=0), 1))


class Posterior(NamedTuple):
    """For n images.

    Attributes:
        evidence: (n,) the log-likelihood, summed over poses, less that of noise alone.
        rotations: (n, DRAWS, 3, 3), drawn from the posterior,
        origins: (n, DRAWS, 2) and in fractions of the box.
        weights: (n, DRAWS), which sum to 1. A pose drawn twice has its weight in one place.
    """

    evidence: Array
    rotations: Array
    origins: Array
    weights: Array

    def likeliest(self) -> tuple[Array, Array]:
        """The rotation (n, 3, 3) and origin (n, 2) that each image drew most often."""
        best = np.arange(len(self.weights)), self.weights.argmax(axis=1)
        return self.rotations[best], self.origins[best]


def turned_views(nside: int, group: PointGroup, rng: np.random.Generator) -> Array:
    """A grid turned at random, with one view of each set that symmetry and mirroring relate."""
    views = Rotation.random(random_state=rng).apply(healpix_views(nside))
    inside = asymmetric_unit(views, np.concatenate([group.operators, -group.operators]))
    return views[inside] if inside.any() else views[:1]


def posterior(
    density: Map,
    spectra: Array,
    band: Band,
    views: Array,
    nside: int,
    with_shifts: bool,
    rng: np.random.Generator,
    view_penalties: Array | float = 0.0,
) -> Posterior:
    """Score noise-weighted spectra at views (·, 3), their opposites, and every in-plane angle.

    `nside` is that of the views. The images are centred already, but can try a step each way.
    `view_penalties` (views,) are taken from the log prior.
    """
    psi_count, shifts = 8 * math.ceil(0.75 * nside), _trial_shifts(band, with_shifts)
    basis, layout, tiles = band.basis, band.basis.layout, len(band.disc)
    # Otherwise all views of a ring around z would miss an image's in-plane angle by as much.
    direct = rotations_from_views(views, rng.uniform(0, 360, len(views)))
    values = slices(padded_transform(density, band.radius), direct[:, :, :2], basis.frequencies)
    planes = np.stack([values.real, values.imag], axis=2)
    templates = basis.expand(planes, np.zeros((len(views), 2)))
    power = (basis.synthesise(templates) ** 2).sum(axis=2).reshape(len(views), -1)
    ring_power = np.pad(power @ band.ring_means, ((0, -len(views) % WIDTH), (0, 0))).T
    blocks = in_blocks(templates.conj())
    log_prior = np.full(ring_power.shape[1], LOWEST, np.float32)
    log_prior[: len(views)] = -math.log(2 * len(views) * psi_count) - view_penalties
    quantiles = (rng.random((len(spectra), 1)) + np.arange(DRAWS) / DRAWS) % 1

    def score(device: Device, piece: slice) -> tuple[Array, Array, Array]:
        own, count, xp = device.put(spectra[piece]), len(quantiles[piece]), device.xp
        images, trials = np.repeat(np.arange(count), len(shifts)), np.tile(shifts, (count, 1))
        ring_weights = own[:, :tiles, WEIGHT].reshape(count, -1) @ device.keep(band.ring_sums)
        norms = (ring_weights @ device.keep(ring_power)).reshape(count, -1, WIDTH)
        scored = layout.score_cells(
            basis.expand(own, trials, images),
            trials[:, 2],
            np.full(count, len(shifts)),
            xp.zeros((count, len(blocks), 2, WIDTH), np.float32),
            blocks,
            psi_count,
        )
        return draw_cells(scored, norms, log_prior.reshape(-1, WIDTH), quantiles[piece])

    cells_in_all = len(spectra) * len(shifts) * 2 * len(views) * psi_count
    device = choose_device(
        "ab initio",
        SECONDS_PER_CELL * cells_in_all * POSTERIORS_PER_SEARCH,
        lambda own: score(own, slice(TRIAL_IMAGES))[0],
    )
    tasks = pieces(len(spectra), IMAGES_PER_TASK * device.batch_factor)
    parts = parallel_map(partial(score, device), tasks)
    evidence, cells, shift_rows = joined(parts)
    block, side, psi, lane = np.unravel_index(cells, (len(blocks), 2, psi_count, WIDTH))
    sides = np.stack([direct, direct * (1, -1, -1)])
    turns = rotations_from_views(np.array([0.0, 0.0, 1.0]), psi_angles(psi_count))
    same = cells[:, :, None] == cells[:, None]
    weights = same.mean(axis=2) * (same.argmax(axis=2) == np.arange(DRAWS))
    rotations = sides[side, WIDTH * block + lane] @ turns[psi]
    return Posterior(evidence, rotations, shifts[shift_rows % len(shifts), :2], weights)


def _trial_shifts(band: Band, with_shifts: bool) -> Array:
    """(shifts, 3) x and y in fractions of the box, and the log prior."""
    step = SHIFT_STEP_CYCLES / band.radius
    points = hexagonal_lattice(step, 1.01 * step * with_shifts)
    prior = special.log_softmax(-(points**2).sum(axis=1) / step**2)
    return np.column_stack([points, prior]).astype(np.float32)
