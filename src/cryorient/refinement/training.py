"""Fit a `LikelihoodModel` to particles with poses."""

import numpy as np

from cryorient.alignment.model import FEWEST_SHELLS, LikelihoodModel
from cryorient.alignment.noise import image_statistics, mean_power
from cryorient.alignment.origin_prior import OriginPrior
from cryorient.alignment.view_prior import fit_view_density
from cryorient.errors import InputError
from cryorient.geometry import PointGroup
from cryorient.maps.denoising import denoise, filter_half_map
from cryorient.maps.fsc import compare_maps
from cryorient.maps.masks import automatic_mask
from cryorient.maps.projection import padded_transform
from cryorient.maps.volume import Map
from cryorient.particles import Particles
from cryorient.particles.normalising import NormalisingReader
from cryorient.reconstruction.backprojection import Target, backproject
from cryorient.reconstruction.inversion import invert

FEWEST_PARTICLES = 20
SAMPLE_SIZE = 1000
# Far above RELION's floor: a voxel that few images reach should shrink, not fill with noise.
WEIGHT_FLOOR = 0.2
LOWEST_USEFUL_FSC = 0.05


def fit_model(
    particles: Particles, group: PointGroup, box: int | None, seed: int
) -> LikelihoodModel:
    poses = particles.poses
    if len(particles) < FEWEST_PARTICLES:
        raise InputError(f"{particles.path}: training needs at least {FEWEST_PARTICLES} particles")
    grid = particles.grid.with_box(box)
    half = particles.halves(seed)
    sample = particles.sample_rows(SAMPLE_SIZE)
    power = mean_power(NormalisingReader(particles, grid, np.ones(1)), sample[::2])
    reader = NormalisingReader(particles, grid, power)

    sums = backproject(reader, [Target(poses, half == h) for h in (0, 1)], group)
    first, second = (invert(sums.pop(0), group, WEIGHT_FLOOR) for _ in range(2))
    mask = automatic_mask(Map(first.density + second.density, grid.pixel_size_angstrom))
    curve = compare_maps(first, second, mask).fsc
    end = curve.crossing(LOWEST_USEFUL_FSC) or grid.box
    fsc = np.where(np.arange(len(curve.values)) < end, curve.values, 0)
    fsc[0] = 1

    held_out = []
    for h, other in enumerate((second, first)):
        rows = sample[half[sample] == h]
        held_out.append(
            (rows, poses[rows], padded_transform(filter_half_map(other, mask, fsc), end))
        )
    statistics = image_statistics(reader, power, held_out)
    if not statistics.contrast_mean > 0 or np.count_nonzero(fsc > 0.5) < FEWEST_SHELLS:
        raise InputError(
            f"{particles.path}: the two half maps do not agree, so there is nothing to learn; "
            "check that the poses belong to these images"
        )
    usable = ~reader.unusable
    return LikelihoodModel(
        group,
        denoise(first, second, mask, fsc),
        (first, second),
        mask,
        fsc,
        statistics,
        OriginPrior.fit(poses.origins_angstrom[usable], grid),
        fit_view_density(poses.rotations[usable, :, 2], half[usable], group),
    )
