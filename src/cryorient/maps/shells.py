"""Sums over the shells of a map's Fourier transform."""

import math

import numpy as np
from scipy import fft

from cryorient.arrays import Array
from cryorient.compute.lanes import inline, kernel
from cryorient.compute.threads import thread_count


def transform_of(density: Array) -> Array:
    return fft.rfftn(density, workers=thread_count())


def shell_products(first: Array, second: Array) -> Array:
    """(3, box // 2 + 1) the cross power of two `rfftn`s in each shell, and the power of each."""
    return in_shells(half_shell_products(first, second)[:, 0])


def shell_sizes(box: int) -> Array:
    """(box // 2 + 1,) how many samples each shell has."""
    ones = np.ones((box, box, box // 2 + 1), np.complex64)
    return shell_products(ones, ones)[0]


def in_shells(half_shells: Array, floored: bool = False) -> Array:
    """(..., box // 2 + 1) shells of rounded radius, as in RELION, or of n ≤ r < n + 1."""
    count = (half_shells.shape[-1] // 2 - 1) // 2 + 1
    padded = np.pad(half_shells, [(0, 0)] * (half_shells.ndim - 1) + [(int(not floored), 0)])
    return padded[..., : 2 * count].reshape(*padded.shape[:-1], count, 2).sum(axis=-1)


def sector_directions(cells: int) -> Array:
    """(3·cells², 3) the unit vectors of the sectors of `half_shell_products`."""
    steps = (np.arange(cells) + 0.5) * 2 / cells - 1
    face = np.stack(np.broadcast_arrays(1.0, steps[:, None], steps), axis=2).reshape(-1, 3)
    directions = np.concatenate([np.roll(face, axis, axis=1) for axis in range(3)])
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def half_shell_products(first: Array, second: Array, cells: int = 0) -> Array:
    """(3, sectors, 2·box + 2) as `shell_products`, in steps of half a Fourier pixel.

    Args:
        cells: divide the directions into sectors, by so many cells along the edges of a cube.
    """
    return _half_shell_products(first, second, cells)


@inline
def _sector(x: int, y: int, z: int, cells: int) -> int:
    if abs(x) >= abs(y) and abs(x) >= abs(z):
        face, along, u, v = 0, x if x else 1, y, z
    elif abs(y) >= abs(z):
        face, along, u, v = 1, y, z, x
    else:
        face, along, u, v = 2, z, x, y
    half, scale = cells / 2, 0.49999 * cells / along
    return (face * cells + int(half + u * scale)) * cells + int(half + v * scale)


@kernel
def _half_shell_products(first: Array, second: Array, cells: int) -> Array:
    box = len(first)
    sums = np.zeros((3, max(3 * cells**2, 1), 2 * box + 2))
    for k, j in np.ndindex(box, box):
        z, y = k if 2 * k <= box else k - box, j if 2 * j <= box else j - box
        for x in range(first.shape[2]):
            a, b = complex(first[k, j, x]), complex(second[k, j, x])
            copies = 1.0 if x == 0 or 2 * x == box else 2.0
            step = int(2 * math.sqrt(x * x + y * y + z * z) + 1e-9)
            sector = _sector(x, y, z, cells) if cells else 0
            sums[0, sector, step] += copies * a.real * b.real + copies * a.imag * b.imag
            sums[1, sector, step] += copies * a.real * a.real + copies * a.imag * a.imag
            sums[2, sector, step] += copies * b.real * b.real + copies * b.imag * b.imag
    return sums
