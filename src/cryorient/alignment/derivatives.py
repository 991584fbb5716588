"""The log-likelihood of one pose, with its gradient and Fisher matrix.

The five parameters are a small rotation about the image's own x, y and z axes, and the origin.
`likelihood` defines the match X and the norm N.
"""

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.lanes import Lanes, inline, kernel, load, rotate_phase, spread, total
from cryorient.imaging.disc import IMAGINARY, REAL, WEIGHT
from cryorient.maps.projection import Complex, interpolate


@inline
def _dot(a: Complex, b: Complex) -> Lanes:
    return a[0] * b[0] + a[1] * b[1]


@inline
def _times(a: Complex, factor: Lanes) -> Complex:
    return a[0] * factor, a[1] * factor


@inline
def _along(gradient: tuple[Complex, ...], x: Lanes, y: Lanes, z: Lanes) -> Complex:
    dx, dy, dz = gradient
    return dx[0] * x + dy[0] * y + dz[0] * z, dx[1] * x + dy[1] * y + dz[1] * z


@kernel
def linearise(
    transform: Array,
    image_transform: Array,
    frequencies: Array,
    tiles: int,
    magnification: Array,
    rotation: Array,
    origin: Array,
    scale: float,
    gradient: Array,
    hessian: Array,
) -> tuple[float, float]:
    """Return X and N over the first tiles of a noise-weighted image.

    Fills in `gradient` (5,) and the lower triangle of `hessian` (5, 5).
    """
    r, m = rotation, magnification
    match = norm = g0 = g1 = g2 = g3 = g4 = spread(0)
    h00 = h10 = h11 = h20 = h21 = h22 = h30 = h31 = h32 = h33 = h40 = h41 = h42 = h43 = h44 = norm
    for tile in range(tiles):
        u, v = load(frequencies, (tile, 0)), load(frequencies, (tile, 1))
        kx, ky = u * m[0, 0] + v * m[0, 1], u * m[1, 0] + v * m[1, 1]
        x, y, z = (
            kx * r[0, 0] + ky * r[0, 1],
            kx * r[1, 0] + ky * r[1, 1],
            kx * r[2, 0] + ky * r[2, 1],
        )
        sample = interpolate(transform, x, y, z)
        value, slope = sample[0], sample[1:]
        # The value changes as ky·normal, −kx·normal, around, u·i·value and v·i·value.
        normal = _along(slope, r[0, 2], r[1, 2], r[2, 2])
        around = _along(
            slope,
            kx * r[0, 1] - ky * r[0, 0],
            kx * r[1, 1] - ky * r[1, 0],
            kx * r[2, 1] - ky * r[2, 0],
        )
        moved = (-value[1], value[0])
        data = rotate_phase(
            load(image_transform, (tile, REAL)),
            load(image_transform, (tile, IMAGINARY)),
            u * -origin[0] - v * origin[1],
        )
        weight = load(image_transform, (tile, WEIGHT))
        expected = _times(value, weight * spread(scale))
        residual = (data[0] - expected[0], data[1] - expected[1])
        match += _dot(data, value)
        by_normal, by_move = _dot(residual, normal), _dot(residual, moved)
        g0, g1, g2 = g0 + ky * by_normal, g1 - kx * by_normal, g2 + _dot(residual, around)
        g3, g4 = g3 + u * by_move, g4 + v * by_move
        nn, an, aa = (
            weight * _dot(normal, normal),
            weight * _dot(around, normal),
            weight * _dot(around, around),
        )
        mn, ma, mm = (
            weight * _dot(moved, normal),
            weight * _dot(moved, around),
            weight * _dot(value, value),
        )
        norm += mm
        h00, h10, h11 = h00 + ky * nn * ky, h10 - ky * nn * kx, h11 + kx * nn * kx
        h20, h21, h22 = h20 + ky * an, h21 - kx * an, h22 + aa
        h30, h31, h32, h33 = h30 + u * mn * ky, h31 - u * mn * kx, h32 + u * ma, h33 + u * mm * u
        h40, h41, h42 = h40 + v * mn * ky, h41 - v * mn * kx, h42 + v * ma
        h43, h44 = h43 + u * mm * v, h44 + v * mm * v
    slopes = (total(g0), total(g1), total(g2), total(g3), total(g4))
    curvatures = (
        total(h00),
        total(h10),
        total(h11),
        total(h20),
        total(h21),
        total(h22),
        total(h30),
        total(h31),
        total(h32),
        total(h33),
        total(h40),
        total(h41),
        total(h42),
        total(h43),
        total(h44),
    )
    units = (1.0, 1.0, 1.0, 2 * np.pi, 2 * np.pi)
    for i in range(5):
        gradient[i] = 2 * scale * units[i] * slopes[i]
        for j in range(i + 1):
            hessian[i, j] = 2 * scale**2 * units[i] * units[j] * curvatures[i * (i + 1) // 2 + j]
    return total(match), total(norm)
