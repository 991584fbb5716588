"""From images' matches with a grid of templates to their evidence, and to cells drawn at random."""

import math
from collections.abc import Iterable

import numpy as np

from cryorient.alignment.likelihood import ScalePrior, likeliest_scale, log_posterior
from cryorient.arrays import Array
from cryorient.compute.devices import device_of
from cryorient.compute.lanes import (
    WIDTH,
    exp_of_negative,
    if_greater,
    kernel,
    largest,
    load,
    scalar_tasks,
    spread,
    store,
    tasks,
    total,
)
from cryorient.imaging.steerable import Cells
from cryorient.imaging.steerable_kernels import LOWEST

NEGLIGIBLE_LOG_ODDS = 12


def draw_cells(
    scored: Iterable[Cells],
    norms: Array,
    log_prior: Array,
    scale_prior: ScalePrior,
    quantiles: Array,
) -> tuple[Array, Array, Array]:
    """Each image's log evidence (n,), and the flat cell and shift row at its quantiles (n, draws).

    Args:
        scored: twice the matches, on the device that holds the norms.
        norms: (n, blocks, 16) each template's weighted power.
        log_prior: (blocks, 16) of each of a template's cells.
    """
    device, xp = device_of(norms), device_of(norms).xp
    log_prior, quantiles = device.put((log_prior, np.maximum(quantiles, 1e-9)))
    evidence, drawn = xp.empty(len(norms)), xp.empty((2, *quantiles.shape), np.int64)
    for own, scores, rows, _ in scored:
        count = len(scores)
        mass, rows = scores.reshape(count, -1, WIDTH), rows.reshape(count, -1)
        cumulative = xp.empty(mass.shape[:2])
        device.run(
            _weigh, count, mass, norms[own], log_prior, scale_prior, cumulative, evidence[own]
        )
        found = (drawn[0, own], drawn[1, own])
        device.run(_draw, count, mass, cumulative, rows, quantiles[own], *found)
    return device.get((evidence, drawn[0], drawn[1]))


@kernel
def _weigh(
    count: int,
    mass: Array,
    norms: Array,
    log_prior: Array,
    scale_prior: ScalePrior,
    cumulative: Array,
    evidence: Array,
) -> None:
    """Make twice the matches (n, rows, 16) posterior mass at the best scale, and sum it by row."""
    rows_per_block = mass.shape[1] // len(log_prior)
    for image in tasks(count):
        tops = spread(LOWEST)
        for block in range(len(log_prior)):
            norm, offset = load(norms, (image, block)), load(log_prior, (block,))
            for row in range(block * rows_per_block, (block + 1) * rows_per_block):
                match = load(mass, (image, row)) * 0.5
                scale = likeliest_scale(match, norm, scale_prior)
                scale = if_greater(scale, 0, scale, 0)
                score = log_posterior(match, norm, scale, scale_prior) + offset
                store(mass, (image, row), score)
                tops = if_greater(score, tops, score, tops)
        top, running = largest(tops), 0.0
        for row in range(mass.shape[1]):
            if largest(load(mass, (image, row))) > top - NEGLIGIBLE_LOG_ODDS:
                store(mass, (image, row), exp_of_negative(load(mass, (image, row)) - top))
                running += total(load(mass, (image, row)))
            cumulative[image, row] = running
        evidence[image] = top + math.log(running)


@kernel
def _draw(
    count: int,
    mass: Array,
    cumulative: Array,
    shift_rows: Array,
    quantiles: Array,
    cells: Array,
    drawn_rows: Array,
) -> None:
    for image in scalar_tasks(count):
        sums = cumulative[image]
        for draw in range(quantiles.shape[1]):
            target, row, last = quantiles[image, draw] * sums[len(sums) - 1], 0, len(sums) - 1
            while row < last:
                middle = (row + last) // 2
                row, last = (middle + 1, last) if sums[middle] < target else (row, middle)
            rest = target - (sums[row - 1] if row else 0.0)
            for lane in range(WIDTH):
                if mass[image, row, lane] > 0 and rest > 0:
                    cells[image, draw] = row * WIDTH + lane
                    rest -= mass[image, row, lane]
            drawn_rows[image, draw] = int(shift_rows[image, cells[image, draw]])
