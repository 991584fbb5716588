"""A CUDA GPU: CuPy holds its arrays, and Numba builds the CPU's kernels for it."""

import dis
import threading
import weakref
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from numba import cuda
from numba.cuda import config

from cryorient.arrays import Array
from cryorient.compute import cuda_lanes, lanes
from cryorient.compute.device import Device, for_each_array
from cryorient.compute.kernel_cache import cached
from cryorient.compute.threads import thread_count

TASKS_PER_BLOCK = 2
LARGEST_PIECE_BYTES = 1 << 29


class Gpu(Device):
    """All threads queue work on one stream, so one reads images while another's are scored."""

    batch_factor = 16

    def __init__(self, xp: Any, fft: Any, name: str, free_bytes: int) -> None:
        self.xp, self.fft, self.name, self.free_bytes = xp, fft, name, free_bytes
        self.piece_bytes = min(LARGEST_PIECE_BYTES, free_bytes // (8 * thread_count()))
        self._kept: dict[int, Array] = {}
        self._lock = threading.RLock()

    @classmethod
    def open(cls) -> "Gpu":
        import cupy
        from cupyx.scipy import fft  # type: ignore[import-not-found, unused-ignore]

        config.CUDA_LOW_OCCUPANCY_WARNINGS = False
        name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
        return cls(cupy, fft, name, cupy.cuda.Device().mem_info[0])

    def put(self, arrays: Any) -> Any:
        return for_each_array(self.xp.asarray, arrays)

    def get(self, arrays: Any) -> Any:
        return for_each_array(self.xp.asnumpy, arrays)

    def keep(self, array: Array) -> Array:
        with self._lock:
            if id(array) not in self._kept:
                self._kept[id(array)] = self.put(array)
                weakref.finalize(array, self._kept.pop, id(array))
            return self._kept[id(array)]

    def workspace(self, count: int, shape: tuple[int, ...], dtype: Any = "f4") -> Array:
        return self.xp.empty((count, *shape), dtype)

    def run(self, kernel: Any, count: int, *arguments: Any) -> None:
        if count:
            with self._lock:
                self._launch(kernel, count, self.put(arguments))

    def _launch(self, kernel: Any, count: int, arguments: tuple[Any, ...]) -> None:
        views = for_each_array(lambda array: cuda.as_cuda_array(array, sync=False), arguments)
        built(kernel)[launch_shape(count)](count, *views)


def launch_shape(count: int) -> tuple[int, tuple[int, int]]:
    """Blocks, and the threads in each, for so many tasks."""
    return -(-count // TASKS_PER_BLOCK), (lanes.WIDTH, TASKS_PER_BLOCK)


@cache
def built(kernel: Any) -> Any:
    rebuilt = for_cuda(kernel.py_func, cuda.jit(device=True, forceinline=True, fastmath=True))
    return cached(cuda.jit, rebuilt, fastmath=True)


def for_cuda(function: Any, jit: Callable[[Any], Any]) -> Any:
    """The same code, with CUDA's lane primitives and CUDA builds of the functions it calls."""
    names = dict(function.__globals__)
    used = {step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL"}
    for name in names.keys() & used:
        callee = names[name]
        if hasattr(cuda_lanes, name) and callee is getattr(lanes, name, None):
            callee = names[name] = getattr(cuda_lanes, name)
        source = getattr(callee, "py_func", callee)
        if isinstance(source, FunctionType) and source.__module__.startswith("cryorient"):
            names[name] = jit(for_cuda(source, jit))
    rebuilt = FunctionType(function.__code__, names, function.__name__)
    rebuilt.__qualname__ = f"{function.__qualname__}_cuda"  # which names its cache file
    return rebuilt
