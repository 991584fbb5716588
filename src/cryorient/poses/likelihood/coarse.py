"""Score every view, in-plane angle and trial shift of an image, from compressed templates."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.lanes import WIDTH, kernel
from cryorient.geometry import psi_angles, rotations_from_views
from cryorient.imaging.disc import WEIGHT, FourierDisc
from cryorient.imaging.steerable import as_pairs
from cryorient.imaging.steerable_kernels import LOWEST, score_cells
from cryorient.poses.likelihood.fine import Candidates
from cryorient.poses.likelihood.plan import GridPlan
from cryorient.poses.likelihood.templates import compress_templates
from cryorient.poses.likelihood.view_prior import log_view_prior

# A cell is worth refining within this margin of the best, plus a share of the best's lead.
MARGIN, MARGIN_SHARE = 8.0, 0.1
STEPS_APART = 1.1
CELLS_PER_PEAK = 8
# On noise every shift is as promising as the next, and trying them all would take very long.
MOST_PROMISING_SHIFTS = 16


class Prepared(NamedTuple):
    """One image, ready to score.

    Attributes:
        coefficients: (shifts, coefficients, real or imaginary).
        offsets: (blocks, 2, 16) each view's log prior less its squared norm.
        shifts: (shifts, 3) x and y in fractions of the box, and the log prior.
    """

    coefficients: Array
    offsets: Array
    shifts: Array

    def at_shift(self, number: int) -> "Prepared":
        one = slice(number, number + 1)
        return Prepared(self.coefficients[one], self.offsets, self.shifts[one])


class CoarseGrid:
    """Views, their opposites and in-plane angles, ready to score noise-weighted spectra on.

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
        contrast: float,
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
        self._waves = self._templates.basis.layout.quarter_waves(psi_count)
        self._contrast = contrast

    def prepare(self, spectra: Array, shifts: Sequence[Array]) -> Iterator[Prepared]:
        """Expand each spectrum in the templates' basis, at each of its own trial shifts."""
        templates, counts = self._templates, [len(own) for own in shifts]
        images, all_shifts = np.repeat(np.arange(len(spectra)), counts), np.concatenate(shifts)
        coefficients = self._contrast * templates.basis.expand(spectra, all_shifts, images)
        weights = spectra[:, : len(templates.basis.frequencies), WEIGHT].reshape(len(spectra), -1)
        norms = self._contrast**2 * (weights @ templates.ring_of_sample) @ templates.ring_power
        offsets = self._log_prior - norms.reshape(len(spectra), -1, 1, WIDTH)
        by_image = np.split(as_pairs(coefficients), np.cumsum(counts[:-1]))
        return map(Prepared, by_image, offsets, shifts)

    def score(self, image: Prepared) -> tuple[Array, Array, Array]:
        """Each cell's best score over the shifts, that shift's number, and each shift's best."""
        blocks, layout = self._templates.coefficients, self._templates.basis.layout
        return score_cells(*image, blocks, layout.starts, layout.even_orders, self._waves)

    def promising_shifts(self, image: Prepared) -> Array:
        """The numbers of the best few shifts that have some cell near the best of all."""
        scores, _, by_shift = self.score(image)
        best = by_shift.max(axis=1)
        ranked = np.argsort(-best)[:MOST_PROMISING_SHIFTS]
        return ranked[best[ranked] >= _threshold(scores, by_shift)]

    def candidates(self, spectra: Array, shifts: Sequence[Array], most: int) -> Candidates:
        """The best cells of each image that lie well apart."""
        found = Candidates.empty(len(spectra), most)
        apart, enough = STEPS_APART * self.plan.angle_step, CELLS_PER_PEAK * most
        for i, image in enumerate(self.prepare(spectra, shifts)):
            scores, numbers, by_shift = self.score(image)
            cells = np.flatnonzero(scores >= _threshold(scores, by_shift))
            if len(cells) > enough:
                cells = cells[np.argpartition(scores.take(cells), -enough)[-enough:]]
            cells = cells[np.argsort(-scores.take(cells))]
            peaks = _distinct_peaks(cells, self._rotations, self._psi, apart, found.rotations[i])
            block, side, _, lane = np.unravel_index(peaks, scores.shape)
            found.coarse_scores[i, : len(peaks)] = scores.take(peaks)
            found.origins[i, : len(peaks)] = image.shifts[numbers.take(peaks).astype(int), :2]
            found.log_view_priors[i, : len(peaks)] = self._log_prior[block, side, lane]
        found.scores[:] = found.coarse_scores
        return found


def _threshold(scores: Array, by_shift: Array) -> float:
    best, typical = by_shift.max(), scores[:, :, 0, 0].mean()
    return best - MARGIN - MARGIN_SHARE * (best - typical)


@kernel
def _distinct_peaks(
    cells: Array, view_rotations: Array, psi: Array, apart_radians: float, out: Array
) -> Array:
    """Of cell numbers, best first, those not near a better one. Their rotations fill `out`."""
    closest = 1 + 2 * math.cos(apart_radians)
    peaks, count = np.empty(len(out), np.int64), 0
    for cell in cells:
        rest, lane = divmod(cell, WIDTH)
        rest, angle = divmod(rest, len(psi))
        block, side = divmod(rest, 2)
        cos, sin = math.cos(psi[angle]), math.sin(psi[angle])
        for row in range(3):
            x, y, z = view_rotations[block, side, lane, row]
            out[count, row, 0], out[count, row, 1], out[count, row, 2] = (
                x * cos + y * sin,
                y * cos - x * sin,
                z,
            )
        for other in range(count):
            trace = 0.0
            for i, j in np.ndindex(3, 3):
                trace += out[count, i, j] * out[other, i, j]
            if trace > closest:
                break
        else:
            peaks[count] = cell
            count += 1
            if count == len(out):
                break
    return peaks[:count]
