"""The inner loops of the coarse search. `coarse.py` describes their arrays."""

import math

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.lanes import (
    WIDTH,
    Lanes,
    if_greater,
    inline,
    kernel,
    load,
    rotate_phase,
    spread,
    store,
)
from cryorient.particles.spectra import IMAGINARY, REAL

LOWEST = np.float32(-1e30)

Quad = tuple[Lanes, Lanes, Lanes, Lanes]


@kernel
def shift_spectra(spectra: Array, frequencies: Array, images: Array, shifts: Array) -> Array:
    """Spectrum `images[row]` moved by `shifts[row]`: (real or imaginary, rows, samples)."""
    out = np.empty((2, len(images), len(frequencies) * WIDTH), np.float32)
    for row, image in enumerate(images):
        for tile in range(len(frequencies)):
            kx, ky = load(frequencies, (tile, 0)), load(frequencies, (tile, 1))
            real, imaginary = rotate_phase(
                load(spectra, (image, tile, REAL)),
                load(spectra, (image, tile, IMAGINARY)),
                kx * -shifts[row, 0] - ky * shifts[row, 1],
            )
            store(out, (0, row, tile * WIDTH), real)
            store(out, (1, row, tile * WIDTH), imaginary)
    return out


@inline
def _maximum(a: Lanes, b: Lanes) -> Lanes:
    return if_greater(a, b, a, b)


@inline
def _add_order(sums: Quad, terms: Array, waves: Array, psi: int, m: int) -> Quad:
    cos, sin = waves[np.uint64(psi), np.uint64(m), 0], waves[np.uint64(psi), np.uint64(m), 1]
    return (
        sums[0] + load(terms, (m, 0)) * cos,
        sums[1] + load(terms, (m, 1)) * sin,
        sums[2] + load(terms, (m, 2)) * cos,
        sums[3] + load(terms, (m, 3)) * sin,
    )


@inline
def _series(terms: Array, waves: Array, psi: int, first: int, last: int) -> tuple[Quad, Quad]:
    """Cosine and sine sums over some orders, for the views and their opposites, at two angles."""
    here = next_angle = (spread(0), spread(0), spread(0), spread(0))
    for m in range(first, last):
        here = _add_order(here, terms, waves, psi, m)
        next_angle = _add_order(next_angle, terms, waves, psi + 1, m)
    return here, next_angle


@inline
def _record(
    best: Array,
    numbers: Array,
    block: int,
    side: int,
    psi: int,
    sums: Quad,
    offset: Lanes,
    number: Lanes,
) -> Lanes:
    """The even and odd sums at ψ give the cells ψ, π − ψ, π + ψ and −ψ. Returns their best."""
    even_cos, even_sin, odd_cos, odd_sin = sums
    half = best.shape[2] // 2
    even_forward, even_back = even_cos + offset - even_sin, even_cos + offset + even_sin
    odd_forward, odd_back = odd_cos - odd_sin, odd_cos + odd_sin
    angles = (psi, half - 1 - psi, half + psi, 2 * half - 1 - psi)
    scores = (
        even_forward + odd_forward,
        even_back - odd_back,
        even_forward - odd_forward,
        even_back + odd_back,
    )
    for i in range(4):
        cell = (block, side, angles[i])
        old = load(best, cell)
        store(numbers, cell, if_greater(scores[i], old, number, load(numbers, cell)))
        store(best, cell, _maximum(scores[i], old))
    return _maximum(_maximum(scores[0], scores[1]), _maximum(scores[2], scores[3]))


@kernel
def score_cells(
    image: Array,
    offsets: Array,
    shifts: Array,
    templates: Array,
    starts: Array,
    even_orders: int,
    waves: Array,
) -> tuple[Array, Array, Array]:
    """Each cell's best score over the shifts, that shift's number, and each shift's best."""
    quarter, orders = waves.shape[:2]
    best = np.full((len(templates), 2, 4 * quarter, WIDTH), LOWEST)
    numbers = np.zeros_like(best)
    by_shift = np.full((len(shifts), WIDTH), LOWEST)
    terms = np.empty((orders, 4, WIDTH), np.float32)
    for block in range(len(templates)):
        for shift in range(np.uint64(len(shifts))):
            for m in range(orders):
                rr = ii = ri = ir = spread(0)
                for q in range(np.uint64(starts[m]), np.uint64(starts[m + 1])):
                    real, imaginary = load(templates, (block, q, 0)), load(templates, (block, q, 1))
                    u, v = image[shift, q, 0], image[shift, q, 1]
                    rr, ii, ri, ir = (
                        rr + real * u,
                        ii + imaginary * v,
                        ri + real * v,
                        ir + imaginary * u,
                    )
                store(terms, (m, 0), rr - ii)
                store(terms, (m, 1), ri + ir)
                store(terms, (m, 2), rr + ii)
                store(terms, (m, 3), ri - ir)
            direct = load(offsets, (block, 0)) + shifts[shift, 2]
            opposite = load(offsets, (block, 1)) + shifts[shift, 2]
            top, number = load(by_shift, (shift,)), spread(shift)
            for psi in range(0, quarter, 2):
                a, b = _series(terms, waves, psi, 0, even_orders)
                c, d = _series(terms, waves, psi, even_orders, orders)
                top = _maximum(
                    top, _record(best, numbers, block, 0, psi, a[:2] + c[:2], direct, number)
                )
                top = _maximum(
                    top, _record(best, numbers, block, 1, psi, a[2:] + c[2:], opposite, number)
                )
                top = _maximum(
                    top, _record(best, numbers, block, 0, psi + 1, b[:2] + d[:2], direct, number)
                )
                top = _maximum(
                    top, _record(best, numbers, block, 1, psi + 1, b[2:] + d[2:], opposite, number)
                )
            store(by_shift, (shift,), top)
    return best, numbers, by_shift


@kernel
def distinct_peaks(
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
