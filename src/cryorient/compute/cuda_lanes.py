"""What each primitive of `lanes` means on a GPU, where 16 threads share a task: one for each lane.

`Lanes` is then a plain float32, and all 16 threads repeat what a kernel does with plain numbers.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from cryorient.arrays import Array
from cryorient.compute.lanes import WIDTH

thread = cuda


def _task() -> int:
    return cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y


def _from_partner(value: Any, distance: int) -> Any:
    """A warp of 32 threads holds two tasks, which need not keep step."""
    return cuda.shfl_xor_sync(0xFFFF << WIDTH * (cuda.threadIdx.y % 2), value, distance)


def tasks(count: int) -> range:
    return range(_task(), min(_task() + 1, count))


def scalar_tasks(count: int) -> range:
    return tasks(0 if cuda.threadIdx.x else count)


def spread(number: float) -> Any:
    return np.float32(number)


def floor(a: Any) -> Any:
    return np.float32(math.floor(a))


def if_greater(a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return np.float32(then) if np.float32(a) > np.float32(b) else np.float32(otherwise)


def total(a: Any) -> Any:
    value = np.float32(a)
    for distance in (8, 4, 2, 1):
        value += _from_partner(value, distance)
    return value


def largest(a: Any) -> Any:
    value = np.float32(a)
    for distance in (8, 4, 2, 1):
        value = max(value, _from_partner(value, distance))
    return value


def low_half(a: Any) -> Any:
    return np.uint32(np.float32(a).view(np.uint32) << 16).view(np.float32)


def load(array: Array, index: tuple[int, ...]) -> Any:
    return array[index][np.uint32(cuda.threadIdx.x)]


def store(array: Array, index: tuple[int, ...], lanes: Any) -> None:
    array[index][np.uint32(cuda.threadIdx.x)] = lanes


def keep_best(best: Array, labels: Array, index: tuple[int, ...], score: Any, label: Any) -> None:
    if score > load(best, index):
        store(best, index, score)
        store(labels, index, label)


def gather(grid: Array, cell: tuple[Any, Any, Any], offset: int) -> tuple[Any, Any, Any, Any]:
    row = int(cell[0]) * grid.shape[1] + int(cell[1])
    first, flat = (row * grid.shape[2] + int(cell[2])) * grid.shape[3] + offset, grid.flat
    return flat[first], flat[first + 1], flat[first + 2], flat[first + 3]


def scatter_add(grid: Array, cell: tuple[Any, ...], run: tuple[Any, ...], weights: Any) -> None:
    z, y, x, channels = int(cell[0]), int(cell[1]), int(cell[2]), len(run) // 2
    for row in range(4):
        for i in range(len(run)):
            if run[i] != 0:
                voxel = (z + row // 2, y + row % 2, x + i // channels, i % channels)
                cuda.atomic.add(grid, voxel, weights[row] * run[i])


def cos_sin(turns: Any) -> tuple[Any, Any]:
    radians = np.float32(2 * math.pi) * np.float32(turns - floor(turns + np.float32(0.5)))
    return math.cos(radians), math.sin(radians)


def exp_of_negative(x: Any) -> Any:
    return if_greater(x, -16, math.exp(np.float32(x)), 0)
