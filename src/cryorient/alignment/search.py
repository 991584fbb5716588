"""The search for poses in one data set: scout the shifts, score a grid, then refine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from cryorient.alignment.coarse import CoarseGrid
from cryorient.alignment.gauss_newton import Images, Priors, Stage, refine
from cryorient.alignment.junk import JunkModel
from cryorient.alignment.local import LocalGrid
from cryorient.alignment.matching import particle_chances
from cryorient.alignment.model import ImageStatistics, LikelihoodModel
from cryorient.alignment.origin_prior import OriginPrior
from cryorient.alignment.plan import (
    QUICK,
    SCOUTING,
    THOROUGH,
    Effort,
    GridPlan,
    SignalProfile,
)
from cryorient.alignment.posterior import ALIGNMENT, summarise
from cryorient.arrays import Array
from cryorient.compute.cluster import map_shares
from cryorient.compute.devices import CPU, Device, choose_device
from cryorient.compute.progress import Advance
from cryorient.compute.threads import parallel_map, split, thread_count
from cryorient.geometry import Poses, asymmetric_unit, healpix_views
from cryorient.maps.projection import compact, padded_transform
from cryorient.particles import Particles
from cryorient.particles.normalising import NormalisingReader

IMAGES_PER_TASK, TRIAL_IMAGES = 32, 16
SECONDS_PER_CANDIDATE = 1e-4
SCOUT_ABOVE_SHIFTS = 40
UNUSABLE_SCORE = -1000.0
# Distances in steps of the coarse grid.
BOUNDARY_MARGIN, SAME_PEAK = 0.3, 0.4
# Rounds of refinement: how far from the coarse band to the final one, steps, survivors, margin.
Funnel = Sequence[tuple[float, int, int, float]]
NARROW_FUNNEL: Funnel = ((0, 1, 8, 6), (0.35, 1, 4, 5), (0.7, 1, 2, 4), (1, 1, 2, 4), (1, 3, 2, 8))
WIDE_FUNNEL: Funnel = ((0, 1, 20, 9), (0.5, 1, 10, 8), (0.5, 1, 5, 7), (1, 2, 3, 5), (1, 3, 3, 8))
LOCAL_CANDIDATES, NARROW_CANDIDATES, WIDE_CANDIDATES = 4, 16, 48
MARGIN_SHARE, TOLERANCE = 0.02, 0.5


@dataclass(frozen=True)
class Pass:
    """A coarse grid, how many of its cells to refine, and how."""

    grid: CoarseGrid | LocalGrid
    candidates: int
    stages: list[Stage]


class Search:
    """A model made ready for one data set."""

    def __init__(
        self, model: LikelihoodModel, statistics: ImageStatistics, particles: Particles
    ) -> None:
        self.model, self.statistics = model, statistics
        recorded = model.grid.side_angstrom / (2 * particles.grid.pixel_size_angstrom)
        limit = min(model.band, model.grid.box / 2, recorded)
        self.transform = compact(padded_transform(model.reference, limit))
        self.profile = SignalProfile.measure(self.transform, statistics, limit)
        self.reader = NormalisingReader(
            particles, model.grid, statistics.power, self.profile.final_radius
        )
        self._precision = 1 / self.reader.disc.spread_shells(statistics.noise)[:, None]
        self._junk = JunkModel.like(
            self.transform,
            self.profile.plan_grid(THOROUGH),
            self.reader.disc,
            statistics.contrast_mean,
        )
        self.scout = self._search_grid(SCOUTING)

    @cached_property
    def quick(self) -> Pass:
        """For every particle."""
        return self._pass(self._search_grid(QUICK), NARROW_CANDIDATES, NARROW_FUNNEL)

    @cached_property
    def thorough(self) -> Pass:
        """For those that the quick pass leaves in doubt."""
        return self._pass(self._search_grid(THOROUGH), WIDE_CANDIDATES, WIDE_FUNNEL)

    def around(self, starts: Poses, range_degrees: float) -> Pass:
        """For particles whose rotations are roughly known; `starts` has one for each row."""
        plan, side = self.profile.plan_grid(QUICK), self.model.grid.side_angstrom
        contrast = self.statistics.contrast_mean
        grid = LocalGrid(
            self.transform, plan, self.reader.disc, contrast, side, starts, range_degrees
        )
        return self._pass(grid, LOCAL_CANDIDATES, NARROW_FUNNEL)

    def align_all(self, title: str, rows: Array, prior: OriginPrior, how: Pass) -> Array:
        """`align` with progress, and on the cluster if there is one."""
        found = np.concatenate(list(map_shares(title, partial(self.align, prior, how), rows)))
        self.reader.unusable[rows] = ~found["usable"]
        return found

    def align(
        self, prior: OriginPrior, how: Pass, rows: Array, advance: Advance | None = None
    ) -> Array:
        """(n,) ALIGNMENT records. Unusable particles get no turn, no shift and zero confidence."""
        device = CPU
        if advance:  # a pilot is too small to gain from a GPU
            device = choose_device(
                "the search",
                SECONDS_PER_CANDIDATE * how.candidates * len(rows),
                lambda own: self._align_on(own, rows[:TRIAL_IMAGES], prior, how)["score"],
                self.transform.nbytes,
            )

        def align_piece(own: Array) -> Array:
            found = self._align_on(device, own, prior, how)
            if advance:
                advance(len(own))
            return found

        size = min(IMAGES_PER_TASK, len(rows) // (4 * thread_count())) * device.batch_factor
        return np.concatenate(parallel_map(align_piece, split(rows, size)))

    def as_poses(self, found: Array) -> Poses:
        side = self.model.grid.side_angstrom
        return Poses(
            found["rotation"].copy(),
            found["origin"] * side,
            found["confidence"] * particle_chances(found["particle_score"]),
            side / self.profile.final_radius,
            found["particle_score"].copy(),
            self.model.symmetry,
        )

    def read(self, rows: Array) -> Array:
        """Spectra divided by the noise variance."""
        spectra = self.reader.read(rows).transforms
        spectra *= self._precision
        return spectra

    def coarse_grid(self, plan: GridPlan, views: Array, psi_count: int) -> CoarseGrid:
        density, contrast = self.model.view_density, self.statistics.contrast_mean
        return CoarseGrid(
            self.transform, plan, self.reader.disc, views, psi_count, density, contrast
        )

    def trial_shifts(self, spectra: Array, prior: OriginPrior, plan: GridPlan) -> list[Array]:
        """The shifts worth trying for each image. Where there are many, a rough search picks."""
        side = self.model.grid.side_angstrom
        shifts = prior.trial_shifts(plan.shift_step, side)
        if len(shifts) <= SCOUT_ABOVE_SHIFTS:
            return [shifts] * len(spectra)
        rough = prior.trial_shifts(self.scout.plan.shift_step, side)
        x, y = (shifts[:, None, axis] - rough[:, axis] for axis in (0, 1))
        distances = np.hypot(x, y)
        reach = np.maximum(0.7 * self.scout.plan.shift_step, distances.min(axis=1, keepdims=True))
        near = distances <= np.maximum(reach, distances.min(axis=0))
        tried = self.scout.promising_shifts(spectra, rough).astype(np.float32) @ near.T > 0
        return [shifts[own] for own in tried]

    def _align_on(self, device: Device, rows: Array, prior: OriginPrior, how: Pass) -> Array:
        found, spectra = np.zeros(len(rows), ALIGNMENT), self.read(rows)
        found["rotation"], found["particle_score"] = np.eye(3), UNUSABLE_SCORE
        if (usable := ~self.reader.unusable[rows]).any():
            spectra = device.put(spectra if usable.all() else spectra[usable])
            found[usable] = self._align(rows[usable], spectra, prior, how)
        found["usable"] = usable
        return found

    def _align(self, rows: Array, spectra: Array, prior: OriginPrior, how: Pass) -> Array:
        side, statistics, group = (
            self.model.grid.side_angstrom,
            self.statistics,
            self.model.symmetry,
        )
        shifts = self.trial_shifts(spectra, prior, how.grid.plan)
        grid = how.grid.for_rows(rows) if isinstance(how.grid, LocalGrid) else how.grid
        candidates = grid.candidates(spectra, shifts, how.candidates)
        priors = Priors(
            statistics.contrast_mean,
            statistics.contrast_sd**-2,
            prior.x_angstrom / side,
            prior.y_angstrom / side,
            (side / prior.sd_angstrom) ** 2,
        )
        magnifications = self.reader.magnifications[self.reader.group_index[rows]]
        images = Images(spectra, self.reader.disc.frequencies, magnifications.astype(np.float32))
        candidates = refine(self.transform, images, group.operators, priors, how.stages, candidates)
        found = summarise(candidates, group, how.grid.plan.angle_step, priors.origin_precision)
        found["particle_score"] = found["evidence"] - self._junk.log_evidence(
            spectra, found["origin"]
        )
        return found

    def _pass(self, grid: CoarseGrid | LocalGrid, candidates: int, funnel: Funnel) -> Pass:
        disc = self.reader.disc
        first, last, same = (
            grid.plan.radius,
            self.profile.final_radius,
            SAME_PEAK * grid.plan.angle_step,
        )
        stages = []
        for way, steps, survivors, margin in funnel:
            tiles = len(disc) if way == 1 else disc.tiles_within(first * (last / first) ** way)
            stages.append(
                Stage(tiles, steps, TOLERANCE, survivors, float(margin), MARGIN_SHARE, same)
            )
        return Pass(grid, candidates, stages)

    def _search_grid(self, effort: Effort) -> CoarseGrid:
        """With one view of each set that symmetry and mirroring relate."""
        plan = self.profile.plan_grid(effort)
        views, operators = healpix_views(plan.nside), self.model.symmetry.operators
        margin = BOUNDARY_MARGIN * plan.angle_step
        while not (
            inside := asymmetric_unit(views, np.concatenate([operators, -operators]), margin)
        ).any():
            margin *= 2
        psi_count = 8 * math.ceil(0.75 * plan.nside - 0.3)
        return self.coarse_grid(plan, views[inside], psi_count)
