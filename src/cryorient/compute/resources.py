"""The threads, device and cluster that a job may use."""

from collections.abc import Iterator
from contextlib import contextmanager

from cryorient.compute.cluster import Scheduler, use_cluster
from cryorient.compute.devices import use_device
from cryorient.compute.threads import use_threads


@contextmanager
def running_on(
    threads: int | None = None, device: str | None = None, scheduler: Scheduler | None = None
) -> Iterator[None]:
    """Run the block's jobs on these. None changes nothing.

    Args:
        threads: by default, every core that the process may use.
        device: "cpu", "cuda" or "auto", the default, which takes a GPU where that is faster.
        scheduler: the address of a Dask scheduler, or a `distributed.Client`.
    """
    with use_threads(threads), use_device(device), use_cluster(scheduler):
        yield
