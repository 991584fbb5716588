"""A stand-in for a GPU, and Numba's CUDA simulator for the kernels that it is handed."""

import sys
import threading

import numpy as np
import scipy.fft
from numba.cuda.simulator import kernel as simulator

from cryorient.compute import cuda_lanes
from cryorient.compute.cuda import Gpu, for_cuda, launch_shape
from cryorient.compute.device import for_each_array
from cryorient.compute.lanes import WIDTH


class OnGpu(np.ndarray):
    """Like a CuPy array, it refuses to be mixed with the host's."""

    __cuda_array_interface__ = None

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        options |= {"out": to_host(out)} if out else {}
        result = getattr(ufunc, method)(*to_host(inputs), **options)
        return out[0] if out else np.asarray(result).view(OnGpu)

    def __setitem__(self, index, value):
        super().__setitem__(index, to_host(value))


def to_host(arrays):
    def view(array):
        assert isinstance(array, OnGpu), "an array on the host met one on the GPU"
        return array.view(np.ndarray)

    return for_each_array(view, arrays)


class MockCupy:
    def __getattr__(self, name):
        def call(*arguments, **options):
            return np.asarray(getattr(np, name)(*arguments, **options)).view(OnGpu)

        return call

    def asarray(self, array):
        return array if isinstance(array, OnGpu) else np.array(array).view(OnGpu)

    def asnumpy(self, array):
        return np.array(array)


class MockFft:
    def __getattr__(self, name):
        def call(array, *arguments, **options):
            return getattr(scipy.fft, name)(to_host(array), *arguments, **options).view(OnGpu)

        return call


class MockGpu(Gpu):
    """Has memory of its own, and runs the CPU's builds. `calls` has each kernel's first launch."""

    def __init__(self):
        super().__init__(MockCupy(), MockFft(), "a mock GPU", 1 << 30)
        self.calls = {}

    def _launch(self, kernel, count, arguments):
        arguments = to_host(arguments)
        if kernel not in self.calls:
            self.calls[kernel] = (count, for_each_array(np.copy, arguments))
        kernel(count, *arguments)


class _Simulated:
    """The simulator's `cuda` module, with the warp shuffle that it lacks."""

    def __init__(self):
        self._values, self._barriers = {}, [threading.Barrier(WIDTH, timeout=20) for _ in range(2)]

    def __getattr__(self, name):
        return getattr(simulator._get_kernel_context(), name)

    def shfl_xor_sync(self, mask, value, distance):
        lane, half = self.threadIdx.x, self.threadIdx.y
        assert mask == (0x0000FFFF, 0xFFFF0000)[half]
        self._values[half, lane] = value
        self._barriers[half].wait()
        value = self._values[half, lane ^ distance]
        self._barriers[half].wait()
        return value


def simulate(kernel, count, arguments, monkeypatch):
    """Run a kernel's CUDA form, with a Python thread for each of the GPU's."""
    monkeypatch.setattr(cuda_lanes, "cuda", _Simulated())
    monkeypatch.setattr(cuda_lanes, "thread", cuda_lanes.cuda)
    rebuilt = for_cuda(kernel.py_func, lambda function: function)
    launch = simulator.FakeCUDAKernel(lambda: rebuilt(count, *arguments), False)
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # the simulator waits for its threads in a busy loop
    try:
        launch[launch_shape(count)]()
    finally:
        sys.setswitchinterval(usual)
