"""One way to use several cores: map a function that releases the GIL over pieces of work."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from cryorient.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

_requested: ContextVar[int | None] = ContextVar("threads", default=None)
_blas = cache(ThreadpoolController)


def thread_count() -> int:
    """The threads asked for with `use_threads`, or else the cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _requested.get() or cores or 1


@contextmanager
def use_threads(threads: int | None) -> Iterator[None]:
    """Run the block on this many threads. None changes nothing."""
    if threads is not None and threads < 1:
        raise InputError(f"--threads must be at least 1, not {threads}")
    token = _requested.set(threads or _requested.get())
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        _requested.reset(token)


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`[function(item) for item in items]` on a pool of threads, each with one BLAS thread.

    A map inside another stays on its own thread.
    """
    items = list(items)
    with _blas().limit(limits=1):
        if thread_count() == 1 or len(items) < 2:
            return list(map(function, items))
        with ThreadPoolExecutor(thread_count(), initializer=_requested.set, initargs=(1,)) as pool:
            return list(pool.map(function, items))


def pieces(length: int, size: int) -> list[slice]:
    """Slices of at most `size` that cover `range(length)`."""
    size = max(size, 1)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]
