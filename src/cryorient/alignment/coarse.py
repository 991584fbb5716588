"""Score every view, in-plane angle and trial shift of an image, from compressed templates."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from cryorient.alignment.gauss_newton import Candidates
from cryorient.alignment.peaks import PeakGrid, pick_peaks, row_maxima
from cryorient.alignment.plan import GridPlan
from cryorient.alignment.templates import compress_templates
from cryorient.alignment.view_prior import log_view_prior
from cryorient.arrays import Array
from cryorient.compute.devices import device_of
from cryorient.compute.lanes import WIDTH
from cryorient.geometry import psi_angles, rotations_from_views
from cryorient.imaging.disc import FourierDisc
from cryorient.imaging.steerable import Cells
from cryorient.imaging.steerable_kernels import LOWEST

# A cell is worth refining within this margin of the best, plus a fraction of the best's lead.
MARGIN, MARGIN_FRACTION = 8.0, 0.1
STEPS_APART = 1.1
# On noise every shift is as promising as the next, and trying them all would take very long.
MOST_PROMISING_SHIFTS = 16


class CoarseGrid:
    """Views, their opposites and in-plane angles, ready to score noise-weighted transforms on.

    A score is a log-likelihood plus log priors. Scores lie in cells (blocks, 2, psi, 16): view
    16·block + lane, or on side 1 its opposite. `psi_count` is a multiple of 8.
    """

    def __init__(
        self,
        transform: Array,
        plan: GridPlan,
        disc: FourierDisc,
        views: Array,
        psi_count: int,
        view_density: Array,
        scale: float,
    ) -> None:
        self.plan = plan
        padded = np.resize(views, (WIDTH * math.ceil(len(views) / WIDTH), 3))
        self._templates = compress_templates(transform, padded, plan, disc)
        direct = rotations_from_views(padded).reshape(-1, WIDTH, 3, 3)
        self._rotations = np.ascontiguousarray(np.stack([direct, direct * (1, -1, -1)], axis=1))
        log_prior = log_view_prior(view_density, self._rotations[..., 2].reshape(-1, 3))
        self._log_prior = log_prior.reshape(-1, 2, WIDTH).astype(np.float32)
        self._log_prior[-1, :, (len(views) - 1) % WIDTH + 1 :] = LOWEST / 2
        self._psi = np.radians(psi_angles(psi_count))
        self._scale = float(scale)

    def score(self, transforms: Array, shifts: Sequence[Array]) -> Iterator[Cells]:
        """Each image has its own trial shifts (·, 3): x, y and the log prior."""
        templates, device = self._templates, device_of(transforms)
        counts, all_shifts = np.array([len(own) for own in shifts]), np.concatenate(shifts)
        images = np.repeat(np.arange(len(transforms)), counts)
        shifted = templates.basis.expand(transforms, all_shifts, images)
        shifted *= self._scale
        norms = self._scale**2 * templates.ring_weights(transforms)
        norms = (norms @ device.keep(templates.ring_power)).reshape(len(transforms), -1, 1, WIDTH)
        offsets = device.keep(self._log_prior) - norms
        return templates.basis.layout.score_cells(
            shifted, all_shifts[:, 2], counts, offsets, templates.coefficients, len(self._psi)
        )

    def promising_shifts(self, transforms: Array, shifts: Array) -> Array:
        """(n, shifts) the best few of some shifts that have a cell near the image's best of all."""
        device = device_of(transforms)
        best = device.xp.empty((len(transforms), len(shifts)), np.float32)
        thresholds = device.xp.empty((len(transforms), 1), np.float32)
        for cells in self.score(transforms, [shifts] * len(transforms)):
            best[cells.images] = cells.by_shift.max(axis=1).reshape(-1, len(shifts))
            thresholds[cells.images, 0] = _thresholds(cells, best[cells.images])
        best, thresholds = device.get((best, thresholds))
        ranks = np.argsort(np.argsort(-best, axis=1), axis=1)
        return (ranks < MOST_PROMISING_SHIFTS) & (best >= thresholds)

    def candidates(self, transforms: Array, shifts: Sequence[Array], most: int) -> Candidates:
        """The best cells of each image that lie well apart, on the images' device."""
        device = device_of(transforms)
        found = device.put(Candidates.empty(len(transforms), most))
        grid = PeakGrid(
            device.keep(self._rotations),
            device.keep(self._log_prior),
            device.keep(self._psi),
            device.put(np.concatenate(shifts)),
            1 + 2 * math.cos(STEPS_APART * self.plan.angle_step),
        )
        for cells in self.score(transforms, shifts):
            maxima = row_maxima(cells.scores)
            own = Candidates(*(array[cells.images] for array in found))
            pick_peaks(cells, maxima, _thresholds(cells, maxima), grid, own)
        return found


def _thresholds(cells: Cells, maxima: Array) -> Array:
    """(images,) from some scores (images, ·) that include each image's best."""
    best, typical = maxima.max(axis=1), cells.scores[:, :, :, 0, 0].mean(axis=(1, 2))
    return best - MARGIN - MARGIN_FRACTION * (best - typical)
