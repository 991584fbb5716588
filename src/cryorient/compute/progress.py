"""Progress on standard error: a bar in a terminal, an occasional log line elsewhere."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SECONDS_BETWEEN_LINES = 5.0

Advance = Callable[[int], None]

log = logging.getLogger(__name__)


@contextmanager
def progress(description: str, total: int) -> Iterator[Advance]:
    """Yield a thread-safe function that takes the number of particles just finished."""
    if not sys.stderr.isatty():
        yield _log_lines(description, total)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda count: bar.advance(task, count)


def _log_lines(description: str, total: int) -> Advance:
    lock, done, last_line = threading.Lock(), 0, time.monotonic()
    log.info("%s: %d particles", description, total)

    def advance(count: int) -> None:
        nonlocal done, last_line
        with lock:
            done += count
            if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                log.info("%s: %d of %d done", description, done, total)

    return advance
