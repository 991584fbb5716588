"""One map-reduce over particles: in this process, or on the workers of a Dask scheduler."""

import logging
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import cryorient
from cryorient.arrays import Array
from cryorient.compute.devices import requested_device, use_device
from cryorient.compute.extras import require_extra
from cryorient.compute.progress import Advance, progress
from cryorient.compute.threads import split, use_threads
from cryorient.errors import InputError

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# An address, or a `distributed.Client`.
Scheduler: TypeAlias = Any

SHARES_PER_WORKER, LARGEST_SHARE = 4, 20_000
POLL_SECONDS = 0.05

_client: ContextVar[Any] = ContextVar("client", default=None)
_one_share_at_a_time = threading.Lock()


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
    title: str,
    work: Callable[[Array, Advance], Result],
    items: Array,
    *,
    large_results: bool = False,
) -> Iterator[Result]:
    """`work(share, advance)` for consecutive shares of the items, in order.

    Without a cluster there is one share. With one, `work` is pickled once for all workers, and what
    it changes there stays there.

    Args:
        large_results: make only one share for each worker.
    """
    client = _client.get()
    with progress(title, len(items)) as advance:
        if client is None:
            yield work(items, advance)
            return
        count = len(_wait_for_workers(client)) * (1 if large_results else SHARES_PER_WORKER)
        size = min(-(-len(items) // count), len(items) if large_results else LARGEST_SHARE)
        shares = split(items, size)
        for share, future in zip(shares, _dispatch(client, work, shares), strict=True):
            yield _result(client, future)
            advance(len(share))


def _connect(address: str) -> Any:
    require_extra("cluster", "distributed")
    from distributed import Client

    try:
        return Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(f"--scheduler {address}: no Dask scheduler answers: {error}") from error


def _wait_for_workers(client: Any) -> list[str]:
    if not client.nthreads():
        log.warning("%s has no workers; waiting for one", client.scheduler.address)
        client.wait_for_workers(1)
    return list(client.nthreads())


def _dispatch(client: Any, work: object, shares: Sequence[Array]) -> Iterator[Any]:
    """Finished futures, in order. Each idle worker is handed the next share.

    Left to itself, Dask would give a worker as many shares at once as it has threads. It still
    moves the share of a worker that dies.
    """
    import cloudpickle

    def submit(*call: Any, **options: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return client.submit(*call, pure=False, **options)

    # As a task's result, unlike scattered data, it can be made again if its worker dies.
    pickled = submit(bytes, cloudpickle.dumps(work))
    settings = (cryorient.__version__, requested_device())
    futures: list[Any] = []
    busy: dict[str, Any] = {}
    for number in range(len(shares)):
        while True:
            for worker in _wait_for_workers(client):
                if len(futures) < len(shares) and (worker not in busy or busy[worker].done()):
                    call = (_work_on_share, *settings, pickled, shares[len(futures)])
                    busy[worker] = submit(*call, workers=worker, allow_other_workers=True)
                    futures.append(busy[worker])
            if number < len(futures) and futures[number].done():
                break
            time.sleep(POLL_SECONDS)
        yield futures[number]
        futures[number] = None


def _result(client: Any, future: Any) -> Any:
    from concurrent.futures import CancelledError

    from distributed import KilledWorker

    where = f"--scheduler {client.scheduler.address}"
    try:
        return future.result()
    except FileNotFoundError as error:
        raise InputError(
            f"{error.filename}: a worker cannot find it; all must see the stacks at the same paths"
        ) from error
    except KilledWorker as error:
        raise InputError(f"{where}: workers keep dying; they may have too little memory") from error
    except (CancelledError, ImportError) as error:
        raise InputError(f"{where}: the work was lost: {error!r}") from error


def _work_on_share(version: str, device: str, pickled: bytes, share: Array) -> Any:
    from distributed import get_worker

    if version != cryorient.__version__:
        raise InputError(f"a worker has cryorient {cryorient.__version__}, but this is {version}")
    with _one_share_at_a_time, use_threads(get_worker().state.nthreads), use_device(device):
        return pickle.loads(pickled)(share, lambda _: None)
