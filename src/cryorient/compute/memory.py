"""Refuse a job that cannot fit in memory before it starts."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import pyarrow as pa

from cryorient.errors import InputError


def available_bytes() -> int:
    """Free memory, or the limit of a container or Slurm job where that is lower."""
    return min([psutil.virtual_memory().available, *_control_group_limits()])


def require_memory(needed_bytes: float, job: str, remedy: str) -> None:
    """Raise InputError, naming the remedy, unless `needed_bytes` are available."""
    for pool in (pa.default_memory_pool(), pa.system_memory_pool()):  # Arrow's heap and malloc's
        pool.release_unused()
    available = available_bytes()
    if needed_bytes > available:
        raise InputError(
            f"{job} needs {needed_bytes / 1e9:,.1f} GB of memory and "
            f"{available / 1e9:,.1f} GB is available; {remedy}"
        )


def _control_group_limits() -> Iterator[int]:
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        for folder in (Path(group), *Path(group).parents):
            limit = Path(f"/sys/fs/cgroup/{controllers}/{folder}/{name}")
            if limit.is_file() and (text := limit.read_text().strip()).isdigit():
                yield int(text)
