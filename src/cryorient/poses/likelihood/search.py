"""The search for poses in one data set: scout the shifts, score a grid, then refine."""

import math
from functools import cached_property

import numpy as np

from cryorient.arrays import Array
from cryorient.geometry import Poses, asymmetric_unit, healpix_views
from cryorient.maps.projection import padded_transform
from cryorient.particles import Particles
from cryorient.poses.likelihood.coarse import CoarseGrid
from cryorient.poses.likelihood.fine import Priors, Stage, refine
from cryorient.poses.likelihood.model import ImageStatistics, LikelihoodModel
from cryorient.poses.likelihood.normalising import NormalisingReader
from cryorient.poses.likelihood.origin_prior import OriginPrior
from cryorient.poses.likelihood.plan import FULL, SCOUTING, GridPlan, SignalProfile
from cryorient.poses.likelihood.posterior import summarise

MOST_CANDIDATES = 24
SCOUT_ABOVE_SHIFTS = 40
RADIUS_RATIO = 1.6  # at most, from one stage of refinement to the next
# Distances in steps of the coarse grid.
BOUNDARY_MARGIN, SAME_PEAK, SAME_BASIN = 0.3, 0.5, 1.7


class Search:
    """A model made ready for one data set. `find_poses` is thread-safe."""

    def __init__(self, model: LikelihoodModel, statistics: ImageStatistics, particles: Particles) -> None:
        self.model, self.statistics = model, statistics
        recorded = model.grid.side_angstrom / (2 * particles.grid.pixel_size_angstrom)
        limit = min(np.count_nonzero(model.fsc), model.grid.box / 2, recorded)
        self.transform = padded_transform(model.reference, limit)
        self.profile = SignalProfile.measure(self.transform, statistics, limit)
        self.reader = NormalisingReader(particles, model.grid, statistics.power, self.profile.final_radius)
        self._precision = 1 / self.reader.disc.spread_shells(statistics.noise)[:, None]
        self.grid = self._search_grid(self.profile.plan_grid(FULL))
        self.scout = self._search_grid(self.profile.plan_grid(SCOUTING))

    @property
    def aligned_resolution_angstrom(self) -> float:
        return self.model.grid.side_angstrom / self.profile.final_radius

    def read(self, rows: Array) -> Array:
        """Spectra divided by the noise variance."""
        spectra = self.reader.read(rows)
        spectra *= self._precision
        return spectra

    def coarse_grid(self, plan: GridPlan, views: Array, psi_count: int) -> CoarseGrid:
        density, contrast = self.model.view_density, self.statistics.contrast_mean
        return CoarseGrid(self.transform, plan, self.reader.disc, views, psi_count, density, contrast)

    def trial_shifts(self, spectra: Array, prior: OriginPrior) -> list[Array]:
        """The shifts worth trying for each image. Where there are many, a rough search picks."""
        side = self.model.grid.side_angstrom
        shifts = prior.trial_shifts(self.grid.plan.shift_step, side)
        if len(shifts) <= SCOUT_ABOVE_SHIFTS:
            return [shifts] * len(spectra)
        rough = prior.trial_shifts(self.scout.plan.shift_step, side)
        x, y = (shifts[:, None, axis] - rough[:, axis] for axis in (0, 1))
        distances = np.hypot(x, y)
        reach = np.maximum(0.7 * self.scout.plan.shift_step, distances.min(axis=1, keepdims=True))
        near = distances <= np.maximum(reach, distances.min(axis=0))
        images = self.scout.prepare(spectra, [rough] * len(spectra))
        return [shifts[near[:, self.scout.promising_shifts(image)].any(axis=1)] for image in images]

    def find_poses(self, rows: Array, prior: OriginPrior) -> Poses:
        """Unusable particles get no turn, no shift and zero confidence."""
        rotations, origins = np.tile(np.eye(3), (len(rows), 1, 1)), np.zeros((len(rows), 2))
        confidence = np.zeros(len(rows))
        spectra = self.read(rows)
        usable = ~self.reader.unusable[rows]
        if usable.any():
            found = self._align(rows[usable], spectra if usable.all() else spectra[usable], prior)
            rotations[usable], origins[usable], confidence[usable] = found
        side = self.model.grid.side_angstrom
        return Poses(rotations, origins * side, confidence, self.aligned_resolution_angstrom)

    def _align(self, rows: Array, spectra: Array, prior: OriginPrior) -> tuple[Array, Array, Array]:
        side, statistics, group = self.model.grid.side_angstrom, self.statistics, self.model.symmetry
        candidates = self.grid.candidates(spectra, self.trial_shifts(spectra, prior), MOST_CANDIDATES)
        priors = Priors(
            statistics.contrast_mean, statistics.contrast_sd**-2,
            prior.x_angstrom / side, prior.y_angstrom / side, (side / prior.sd_angstrom) ** 2,
        )
        contrasts = np.full(candidates.scores.shape, statistics.contrast_mean)
        magnifications = self.reader.magnifications[self.reader.group_index[rows]]
        images = (spectra, self.reader.disc.frequencies, magnifications)
        for stage in self._stages:
            refine(self.transform, *images, group.operators, priors, stage, candidates, contrasts)
        return summarise(candidates, group, SAME_BASIN * self.grid.plan.angle_step)

    @cached_property
    def _stages(self) -> list[Stage]:
        disc, first, last = self.reader.disc, self.grid.plan.radius, self.profile.final_radius
        count = math.ceil(math.log(last / first) / math.log(RADIUS_RATIO))
        tiles = [disc.tiles_within(radius) for radius in np.geomspace(first, last, count + 1)]
        same = SAME_PEAK * self.grid.plan.angle_step
        return [
            Stage(tiles[0], 2, 0.1, 10, 7.0, 0.03, same),
            *(Stage(middle, 3, 0.1, 5, 5.0, 0.03, same) for middle in tiles[1:-1]),
            Stage(len(disc), 2, 0.05, 3, 4.0, 0.01, same),
            Stage(len(disc), 4, 0.05, 3, 8.0, 0.0, same),
        ]

    def _search_grid(self, plan: GridPlan) -> CoarseGrid:
        """One view of each set that symmetry and mirroring relate."""
        views, operators = healpix_views(plan.nside), self.model.symmetry.operators
        margin = BOUNDARY_MARGIN * plan.angle_step
        while not (inside := asymmetric_unit(views, np.concatenate([operators, -operators]), margin)).any():
            margin *= 2
        psi_count = 8 * math.ceil(0.75 * plan.nside - 0.3)
        return self.coarse_grid(plan, views[inside], psi_count)
