"""From Fourier sums to a map, by the steps of `relion_reconstruct --pad 2` in RELION 4.

Symmetrise the grids, divide the data by the weights, transform, mask with a soft sphere, and undo
the blur of trilinear interpolation. It runs plane by plane, so no second padded grid is held.
"""

import math
from functools import partial

import numpy as np
from scipy import fft

from cryorient.arrays import Array
from cryorient.compute.lanes import (
    WIDTH,
    Lanes,
    floor,
    gather,
    if_greater,
    inline,
    kernel,
    load,
    spread,
    store,
)
from cryorient.compute.threads import parallel_map, pieces
from cryorient.geometry import PointGroup
from cryorient.imaging import soft_edge
from cryorient.maps.projection import PADDING, interpolation_falloff

CHANNELS = 4  # real, imaginary, weight and power, so that a pair of voxels is one vector
MARGIN = 7  # voxels that a tile reaches from its centre, with magnification and interpolation
RELION_WEIGHT_FLOOR = 1e-3
PLANES_PER_TASK = 4


def inversion_bytes(box: int) -> int:
    """The memory that `invert` takes beside the sums."""
    return 32 * box**3


def invert(sums: Array, box: int, group: PointGroup, prior: Array, floors: Array) -> Array:
    """The density of an accumulator's voxels: data / max(weight + prior, floor), both by shell."""
    size = PADDING * box
    kept = (np.arange(box) - box // 2) % size
    by_shell = np.array([prior, np.maximum(floors, np.finfo(np.float32).tiny)], np.float32)
    divide = partial(_divide_plane, sums, group.operators.astype(np.float32), *by_shell)
    columns = np.empty((box, size, box + 1), np.complex64)  # [y, kz, kx]

    def transform_planes(piece: slice) -> None:
        for z in range(piece.start, piece.stop):
            plane = np.zeros((size, box + 1), np.complex64)
            divide(z if z <= box else z - size, plane)
            columns[:, z] = fft.ifft(plane, axis=0, overwrite_x=True)[kept]

    density = np.empty((box,) * 3, np.float32)

    def transform_columns(piece: slice) -> None:
        for y in range(piece.start, piece.stop):
            rows = fft.ifft(columns[y], axis=0, overwrite_x=True)[kept]
            density[:, y] = fft.irfft(rows, size)[:, kept]

    parallel_map(transform_planes, pieces(size, PLANES_PER_TASK))
    parallel_map(transform_columns, pieces(box, PLANES_PER_TASK))
    return _mask_and_sharpen(density)


def _mask_and_sharpen(density: Array) -> Array:
    box = len(density)
    squares = (np.arange(box, dtype=np.int32) - box // 2) ** 2
    distance = np.sqrt(np.arange(3 * squares.max() + 1))  # tables by squared distance
    outside = (1 - soft_edge(distance, box / 2, 3)).astype(np.float32)
    falloff = interpolation_falloff(distance, box).astype(np.float32)
    _blend_radially(density, squares, outside, falloff)
    return density


@kernel
def _blend_radially(density: Array, squares: Array, outside: Array, falloff: Array) -> None:
    weighted, weight = 0.0, 0.0
    for z, y, x in np.ndindex(density.shape):
        share = outside[squares[z] + squares[y] + squares[x]]
        weighted += share * density[z, y, x]
        weight += share
    for z, y, x in np.ndindex(density.shape):
        square = squares[z] + squares[y] + squares[x]
        value = density[z, y, x] + outside[square] * (weighted / weight - density[z, y, x])
        density[z, y, x] = value / falloff[square]


@kernel
def mean_shell_weights(grid: Array, box: int) -> Array:
    """The mean weight at each whole radius of the unpadded transform, from a third of the rows."""
    centre = len(grid) // 2
    sums, counts = np.zeros((box + 1) // 2), np.zeros((box + 1) // 2)
    for z in range(-box, box + 1):
        for y in range(-box, box + 1):
            if (y + z) % 3 == 0:
                for x in range(math.ceil(math.sqrt(max(box * box - y * y - z * z, 0)))):
                    shell = int(math.sqrt(x * x + y * y + z * z) / PADDING)
                    sums[shell] += grid[centre + z, centre + y, MARGIN + x, 2]
                    counts[shell] += 1
    return sums / counts


@inline
def _interpolate(grid: Array, x: Lanes, y: Lanes, z: Lanes) -> tuple[Lanes, ...]:
    centre = len(grid) // 2
    sign = if_greater(0, x, -1, 1)
    x, y, z = x * sign, y * sign, z * sign
    cell = (floor(z) + centre, floor(y) + centre, floor(x) + MARGIN)
    fx, fy, fz = x - floor(x), y - floor(y), z - floor(z)
    real = imaginary = weight = power = spread(0)
    for dz in range(2):
        for dy in range(2):
            across = (fz if dz else 1 - fz) * (fy if dy else 1 - fy)
            for dx in range(2):
                share = across * (fx if dx else 1 - fx)
                voxel = gather(
                    grid, cell, ((dz * grid.shape[1] + dy) * grid.shape[2] + dx) * CHANNELS
                )
                real += share * voxel[0]
                imaginary += share * voxel[1]
                weight += share * voxel[2]
                power += share * voxel[3]
    return real, imaginary * sign, weight, power


@kernel
def sample_sums(grid: Array, points: Array) -> Array:
    """Interpolate each channel of folded sums at padded frequencies (3, 16·n)."""
    out = np.empty((CHANNELS, points.shape[1]), np.float32)
    for first in range(0, points.shape[1], WIDTH):
        x, y, z = load(points, (0, first)), load(points, (1, first)), load(points, (2, first))
        for channel, values in enumerate(_interpolate(grid, x, y, z)):
            store(out, (channel, first), values)
    return out


@kernel
def _divide_plane(
    grid: Array, operators: Array, prior: Array, floors: Array, z: int, out: Array
) -> None:
    """Fill `out[y, x]` with plane z of the symmetrised data over the symmetrised weights."""
    box, centre = out.shape[1] - 1, len(grid) // 2
    steps = np.arange(WIDTH).astype(np.float32)
    mates = np.empty((3, box + 1 + WIDTH), np.float32)
    for y in range(1 - box, box + 1):
        if y * y + z * z > box * box:
            continue
        last = int(math.sqrt(box * box - y * y - z * z))
        for first in range(0, last + 1, WIDTH):
            x = load(steps, (0,)) + first
            x = if_greater(x, last, last, x)
            real, imaginary, weight = spread(0), spread(0), spread(0)
            for i in range(1, len(operators)):
                mate = _interpolate(
                    grid,
                    x * operators[i, 0, 0] + (y * operators[i, 0, 1] + z * operators[i, 0, 2]),
                    x * operators[i, 1, 0] + (y * operators[i, 1, 1] + z * operators[i, 1, 2]),
                    x * operators[i, 2, 0] + (y * operators[i, 2, 1] + z * operators[i, 2, 2]),
                )
                real, imaginary, weight = real + mate[0], imaginary + mate[1], weight + mate[2]
            store(mates, (0, first), real)
            store(mates, (1, first), imaginary)
            store(mates, (2, first), weight)
        row = grid[centre + z, centre + y, MARGIN:]
        for i in range(last + 1):
            shell = min(int(math.sqrt(i * i + y * y + z * z) / PADDING), len(floors) - 1)
            scale = 1 / max(row[i, 2] + mates[2, i] + prior[shell], floors[shell])
            out[y, i] = complex(
                (row[i, 0] + mates[0, i]) * scale, (row[i, 1] + mates[1, i]) * scale
            )
