"""Where kernels run. Code that is written against `Device` serves the CPU and a GPU alike."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.fft

from cryorient.arrays import Array


class Device:
    """The CPU, and what a GPU must offer.

    Attributes:
        xp: NumPy, or its like.
        fft: `scipy.fft`, or its like.
        batch_factor: how many times the CPU's share of images a task should take.
        piece_bytes: of intermediate results that are made at a time.
    """

    xp: Any = np
    fft: Any = scipy.fft
    name = "the CPU"
    batch_factor = 1
    piece_bytes = 1 << 20
    free_bytes = 0

    def put(self, arrays: Any) -> Any:
        """An array, or those in a tuple, on this device."""
        return arrays

    def get(self, arrays: Any) -> Any:
        """The reverse of `put`."""
        return arrays

    def keep(self, array: Array) -> Array:
        """`put` for an array that never changes, which is copied only once."""
        return array

    def workspace(self, count: int, shape: tuple[int, ...], dtype: Any = "f4") -> Array:
        """Scratch for a kernel's tasks. Each has `workspace[task % len(workspace)]`."""
        return np.empty((1, *shape), dtype)

    def run(self, kernel: Any, count: int, *arguments: Any) -> None:
        """Run a kernel's tasks. Arrays that it changes must be on this device already."""
        kernel(count, *arguments)


CPU = Device()


def for_each_array(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to an array, or to those in a plain or named tuple."""
    if isinstance(value, tuple):
        parts = [for_each_array(function, part) for part in value]
        return getattr(value, "_make", tuple)(parts)
    return function(value) if getattr(value, "ndim", 0) else value
