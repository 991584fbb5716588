"""From the scores of a coarse grid to a few candidates that lie well apart."""

import math
from typing import NamedTuple

import numpy as np

from cryorient.alignment.gauss_newton import Candidates
from cryorient.arrays import Array
from cryorient.compute.devices import device_of
from cryorient.compute.lanes import WIDTH, inline, kernel, largest, load, scalar_tasks, tasks
from cryorient.imaging.steerable import Cells

CELLS_PER_PEAK = 8


class PeakGrid(NamedTuple):
    """What cells stand for.

    Attributes:
        view_rotations: (blocks, 2, 16, 3, 3), and `log_view_priors` (blocks, 2, 16).
        psi: the in-plane angles, in radians.
        shifts: (rows, 3) as they were scored.
        closest: the trace of the smallest rotation between two peaks.
    """

    view_rotations: Array
    log_view_priors: Array
    psi: Array
    shifts: Array
    closest: float


def row_maxima(scores: Array) -> Array:
    """(images, rows) the largest of each 16 scores."""
    device, rows = device_of(scores), scores.reshape(-1, WIDTH)
    maxima = device.xp.empty(len(rows), np.float32)
    device.run(_row_maxima, len(rows), rows, maxima)
    return maxima.reshape(len(scores), -1)


def pick_peaks(
    cells: Cells, maxima: Array, thresholds: Array, grid: PeakGrid, found: Candidates
) -> None:
    """Fill `found` with the best cells above each image's threshold that are near no better one."""
    device, (count, most) = device_of(maxima), found.scores.shape
    heaps = device.workspace(count, (CELLS_PER_PEAK * most,), np.int64)
    scores, rows = cells.scores.reshape(count, -1), cells.rows.reshape(count, -1)
    device.run(_pick_peaks, count, scores, rows, maxima, thresholds, heaps, grid, found)


@kernel
def _row_maxima(count: int, rows: Array, maxima: Array) -> None:
    for row in tasks(count):
        maxima[row] = largest(load(rows, (row,)))


@kernel
def _pick_peaks(
    count: int,
    scores: Array,
    shift_rows: Array,
    maxima: Array,
    thresholds: Array,
    heaps: Array,
    grid: PeakGrid,
    found: Candidates,
) -> None:
    for image in scalar_tasks(count):
        ranked, rotations, peak = heaps[image % len(heaps)], found.rotations[image], 0
        for cell in ranked[: _rank(scores[image], maxima[image], thresholds[image], ranked)]:
            rest, lane = divmod(cell, WIDTH)
            rest, angle = divmod(rest, len(grid.psi))
            block, side = divmod(rest, 2)
            view = grid.view_rotations[block, side, lane]
            cos, sin = math.cos(grid.psi[angle]), math.sin(grid.psi[angle])
            for i in range(3):
                rotations[peak, i, 0] = view[i, 0] * cos + view[i, 1] * sin
                rotations[peak, i, 1] = view[i, 1] * cos - view[i, 0] * sin
                rotations[peak, i, 2] = view[i, 2]
            if _is_near_an_earlier(rotations, peak, grid.closest):
                continue
            for axis in range(2):
                found.origins[image, peak, axis] = grid.shifts[int(shift_rows[image, cell]), axis]
            found.log_view_priors[image, peak] = grid.log_view_priors[block, side, lane]
            found.coarse_scores[image, peak] = found.scores[image, peak] = scores[image, cell]
            peak += 1
            if peak == len(rotations):
                break


@inline
def _is_near_an_earlier(rotations: Array, last: int, closest: float) -> bool:
    for other in range(last):
        trace = 0.0
        for i in range(3):
            for j in range(3):
                trace += rotations[last, i, j] * rotations[other, i, j]
        if trace > closest:
            return True
    return False


@inline
def _rank(scores: Array, maxima: Array, threshold: float, heap: Array) -> int:
    """Put the best cells that reach the threshold in `heap`, best first, and count them."""
    size = 0
    for row in range(len(maxima)):
        if maxima[row] < threshold:
            continue
        for cell in range(row * WIDTH, (row + 1) * WIDTH):
            if scores[cell] < threshold:
                continue
            if size < len(heap):
                _rise(heap, size, cell, scores)
                size += 1
            else:
                _sink(heap, size, cell, scores)
            if size == len(heap):
                threshold = scores[heap[0]]
    for end in range(size - 1, 0, -1):
        worst = heap[0]
        _sink(heap, end, heap[end], scores)
        heap[end] = worst
    return size


@inline
def _rise(heap: Array, place: int, cell: int, scores: Array) -> None:
    """Add a cell to a heap that has its worst on top."""
    while place and scores[cell] < scores[heap[(place - 1) // 2]]:
        heap[place] = heap[(place - 1) // 2]
        place = (place - 1) // 2
    heap[place] = cell


@inline
def _sink(heap: Array, size: int, cell: int, scores: Array) -> None:
    """Replace the worst cell."""
    place, child = 0, 1
    while child < size:
        if child + 1 < size and scores[heap[child + 1]] < scores[heap[child]]:
            child += 1
        if scores[cell] <= scores[heap[child]]:
            break
        heap[place] = heap[child]
        place, child = child, 2 * child + 1
    heap[place] = cell
