"""One map-reduce over particles: in this process, or on the workers of a Dask scheduler."""

import logging
import pickle
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

import cryorient
from cryorient.arrays import Array
from cryorient.compute.devices import requested_device, use_device
from cryorient.compute.extras import require_extra
from cryorient.compute.progress import Advance, progress
from cryorient.compute.threads import use_threads
from cryorient.errors import InputError, naming_flags

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# An address, or a `distributed.Client`.
Scheduler: TypeAlias = Any

# Workers may still be queueing when a job starts, so the first ones never take it all.
FEWEST_SHARES = 8
# The shares for each worker, and the most items in one.
USUAL_SHARES, SHARES_WITH_LARGE_RESULTS = (4, 20_000), (1, 100_000)
POLL_SECONDS = 0.05

_client: ContextVar[Any] = ContextVar("client", default=None)
_one_share_at_a_time = threading.Lock()


class _Share(NamedTuple):
    worker: str
    future: Any
    length: int


@contextmanager
def use_cluster(scheduler: Scheduler | None) -> Iterator[None]:
    """Send the block's `map_shares` to a scheduler's workers. None changes nothing."""
    with ExitStack() as stack:
        if isinstance(scheduler, str):
            scheduler = stack.enter_context(_connect(scheduler))
        stack.callback(_client.reset, _client.set(scheduler or _client.get()))
        yield


def has_cluster() -> bool:
    return _client.get() is not None


def map_shares(
    title: str | None,
    work: Callable[[Array, Advance], Result],
    items: Array,
    *,
    large_results: bool = False,
) -> Iterator[Result]:
    """`work(share, advance)` for consecutive shares of the items, in order.

    Without a cluster there is one share. With one, `work` is pickled once for all workers, and what
    it changes there stays there.

    Args:
        title: None for a small job, which stays in this process and shows no progress.
        large_results: make fewer shares, and leave at most one result on each worker.
    """
    if title is None:
        yield work(items, lambda _: None)
        return
    client = _client.get()
    with progress(title, len(items)) as advance:
        if client is None:
            yield work(items, advance)
            return
        with _failures_explained(client):
            for result, count in _dispatch(client, work, items, large_results):
                yield result
                advance(count)


def _connect(address: str) -> Any:
    require_extra("cluster", "distributed")
    from distributed import Client

    try:
        return Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{address}: no Dask scheduler answers; start one, or correct --scheduler"
        ) from error


def _wait_for_workers(client: Any) -> list[str]:
    if not client.nthreads():
        log.warning("%s has no workers; waiting for one", client.scheduler.address)
    while not (workers := client.nthreads()):
        time.sleep(POLL_SECONDS)
    return list(workers)


def _dispatch(
    client: Any, work: object, items: Array, large_results: bool
) -> Iterator[tuple[Any, int]]:
    """Each share's result and length, in order.

    A share is cut when a worker is idle, to suit the workers that there are by then. Left to
    itself, Dask would give a worker as many shares at once as it has threads. It still moves the
    share of a worker that dies.
    """
    import cloudpickle

    def submit(*call: Any, **options: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return client.submit(*call, pure=False, **options)

    # As a task's result, unlike scattered data, it can be made again if its worker dies.
    pickled = submit(bytes, cloudpickle.dumps(work))
    settings = (cryorient.__version__, requested_device())
    per_worker, largest = SHARES_WITH_LARGE_RESULTS if large_results else USUAL_SHARES
    waiting, given = items, deque[_Share]()
    while len(waiting) or given:
        workers = _wait_for_workers(client)
        size = min(-(-len(items) // max(per_worker * len(workers), FEWEST_SHARES)), largest)
        busy = {share.worker for share in given if large_results or not share.future.done()}
        for worker in workers:
            if len(waiting) and worker not in busy:
                share, waiting = waiting[:size], waiting[size:]
                call = (_work_on_share, *settings, pickled, share)
                future = submit(*call, workers=worker, allow_other_workers=True)
                given.append(_Share(worker, future, len(share)))
        if given[0].future.done():
            yield given[0].future.result(), given.popleft().length
        else:
            time.sleep(POLL_SECONDS)


@contextmanager
def _failures_explained(client: Any) -> Iterator[None]:
    from distributed import KilledWorker

    address = getattr(client.scheduler, "address", "the cluster")
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(
            f"{error.filename}: a worker cannot find it; all must see the stacks at the same paths"
        ) from error
    except KilledWorker as error:
        raise InputError(f"{address}: workers keep dying; give them more memory") from error
    except Exception as error:  # a client that has lost its scheduler raises many kinds
        if not _answers(client):
            raise InputError(
                f"{address}: the Dask scheduler has stopped answering; restart it and its "
                "workers and run this again, or leave out --scheduler"
            ) from error
        if isinstance(error, CancelledError | ImportError):
            raise InputError(f"{address}: the work was lost: {error!r}") from error
        raise


def _answers(client: Any) -> bool:
    with suppress(Exception):
        return client.status == "running" and client.nthreads() is not None
    return False


def _work_on_share(version: str, device: str, pickled: bytes, share: Array) -> Any:
    from distributed import get_worker

    if version != cryorient.__version__:
        raise InputError(f"a worker has cryorient {cryorient.__version__}, but this is {version}")
    threads = get_worker().state.nthreads
    # An error's flags are kept, so that whoever receives it can choose how to name them.
    with _one_share_at_a_time, use_threads(threads), use_device(device), naming_flags():
        return pickle.loads(pickled)(share, lambda _: None)
