"""Refuse a job that cannot fit in memory before it starts."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa

from cryorient.errors import InputError

MEMBERSHIP, CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# A group's files of limit and usage, and the entries of its `memory.stat` that can be reclaimed.
_VERSION_1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_VERSION_2 = ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable"))


def available_bytes() -> int:
    """Free memory, or what is left of the limit of a container or Slurm job if that is less."""
    return min([psutil.virtual_memory().available, *_room_in_control_groups()])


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


def _room_in_control_groups() -> Iterator[int]:
    """Under the limit of this process's group, and of each group above it."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        for level in (Path(group), *Path(group).parents):
            folder = Path(f"{CONTROL_GROUPS}/{controllers}/{level}")
            with suppress(OSError, ValueError):  # no such controller, or a limit of "max"
                yield _room_in(folder, *(_VERSION_1 if controllers else _VERSION_2))


def _room_in(folder: Path, limit_file: str, usage_file: str, reclaimable: tuple[str, ...]) -> int:
    """Cached files count as used, but the kernel drops them before it kills. Not so tmpfs."""
    limit = int((folder / limit_file).read_text())
    try:
        used = int((folder / usage_file).read_text())
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:  # some sandboxes show only the limit
        return limit
    return max(limit - used + sum(int(counts.get(name, 0)) for name in reclaimable), 0)
