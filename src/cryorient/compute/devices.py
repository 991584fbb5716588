"""Choose the device for a job."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec

import numpy as np

from cryorient.arrays import Array
from cryorient.compute.device import CPU, Device
from cryorient.compute.extras import require_extra
from cryorient.compute.threads import thread_count
from cryorient.errors import InputError

log = logging.getLogger(__name__)

REQUESTS = ("auto", "cpu", "cuda")
CUDA_MODULES = ("cupy", "numba_cuda")
# A job that the CPU finishes sooner than this would lose more by starting a GPU than it gains.
WORTH_A_GPU_SECONDS = 4.0
AGREEMENT = 0.02

_request: ContextVar[str] = ContextVar("device", default="auto")
_has_agreed: dict[tuple[Device, str], bool] = {}


def device_of(array: Array) -> Device:
    return open_gpu() if hasattr(array, "__cuda_array_interface__") else CPU


@cache
def open_gpu() -> Device:
    from cryorient.compute.cuda import Gpu  # slow to import

    return Gpu.open()


def requested_device() -> str:
    return _request.get()


@contextmanager
def use_device(request: str | None) -> Iterator[None]:
    """Run the block on "cpu", "cuda" or "auto". None changes nothing."""
    if request not in (None, *REQUESTS):
        raise InputError(f"--device must be one of {', '.join(REQUESTS)}, not {request!r}")
    token = _request.set(request or _request.get())
    try:
        yield
    finally:
        _request.reset(token)


def choose_device(
    job: str, core_seconds: float, trial: Callable[[Device], Array], needed_bytes: float = 0
) -> Device:
    """The device that was asked for; for "auto", a GPU if that would be faster and can be trusted.

    Args:
        core_seconds: roughly what one core would spend on the work that a GPU can take over.
        trial: runs one small batch. A GPU gets no job until it has matched the CPU on that,
            which a result of zeros cannot show.
        needed_bytes: of the GPU's memory.
    """
    request = _request.get()
    is_long = core_seconds / thread_count() > WORTH_A_GPU_SECONDS
    if request == "cuda":
        require_extra("cuda13", *CUDA_MODULES)
    elif request == "cpu" or not is_long or not all(map(find_spec, CUDA_MODULES)):
        return CPU
    try:
        return _trusted_gpu(job, trial, needed_bytes)
    except Exception as error:  # drivers and compilers raise many kinds
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if request == "cuda":
            raise InputError(f"no GPU can run {job}: {cause}; pass --device cpu") from error
        log.warning("The CPU runs %s, since no GPU can: %s", job, cause)
        return CPU


def _trusted_gpu(job: str, trial: Callable[[Device], Array], needed_bytes: float) -> Device:
    gpu = open_gpu()
    if needed_bytes > 0.7 * gpu.free_bytes:
        raise MemoryError(f"{gpu.name} has too little memory for {needed_bytes / 1e9:.1f} GB")
    if (gpu, job) not in _has_agreed:
        found, expected = trial(gpu), trial(CPU)
        difference, size = (np.linalg.norm(own.ravel()) for own in (found - expected, expected))
        if size == 0:  # no verdict is kept, so the next job has a trial of its own
            raise ArithmeticError(f"the first images are blank, so {gpu.name} cannot be checked")
        _has_agreed[gpu, job] = bool(difference <= AGREEMENT * size)
        if _has_agreed[gpu, job]:
            log.info("%s runs %s", gpu.name, job)
    if not _has_agreed[gpu, job]:
        raise ArithmeticError(f"{gpu.name} and the CPU disagree on a small batch")
    return gpu
