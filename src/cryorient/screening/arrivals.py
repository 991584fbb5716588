"""Watch a folder for data sets, and tell when each has been written whole."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from cryorient.errors import InputError
from cryorient.io.fingerprints import Stamp, stamp_of
from cryorient.particles import Particles

SUFFIXES = (".star", ".cs")
POLLS_PER_SETTLING = 4


def arrivals(
    folder: Path,
    ignored: Path,
    read: Callable[[Path], Particles],
    settle_seconds: float,
    idle_seconds: float | None,
) -> Iterator[Path]:
    """Yield each data set below a folder once it is whole, and again if it changes.

    It is whole when it can be read, its stacks are as long as they say, and none of its files has
    changed for `settle_seconds`. After `idle_seconds` with no change, those that never became
    whole are yielded too, so that their faults are reported, and the watch ends.

    A new file with the name of a data set's stack may be the right one, so that set is read again.
    """
    files: dict[Path, list[Path]] = {}
    seen: dict[Path, tuple[Stamp, float]] = {}
    yielded: dict[Path, Stamp] = {}
    listing: set[Path] = set()
    last_change = time.monotonic()
    while True:
        earlier, listing = listing, _files_below(folder)
        new_names, tables = {path.name for path in listing - earlier}, _tables(listing, ignored)
        for path in tables:
            if path in yielded and any(file.name in new_names for file in files[path][1:]):
                files[path], _ = _look_into(path, read)
            stamp = stamp_of(files.get(path, [path]))
            if path not in seen or seen[path][0] != stamp:
                seen[path] = stamp, (last_change := time.monotonic())
            if yielded.get(path) == stamp or time.monotonic() - seen[path][1] < settle_seconds:
                continue
            files[path], is_whole = _look_into(path, read)
            if is_whole and stamp_of(files[path]) == stamp:
                yielded[path] = stamp
                yield path
                last_change = time.monotonic()
        if (
            idle_seconds is not None
            and time.monotonic() - last_change > idle_seconds + settle_seconds
        ):
            yield from (path for path in tables if yielded.get(path) != seen[path][0])
            return
        time.sleep(settle_seconds / POLLS_PER_SETTLING)


def _files_below(folder: Path) -> set[Path]:
    """Without hidden ones, such as a copy in progress."""
    return {
        path
        for path in folder.rglob("*")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    }


def _tables(files: set[Path], ignored: Path) -> list[Path]:
    return sorted(
        path
        for path in files
        if path.suffix.lower() in SUFFIXES
        and "passthrough" not in path.name
        and not path.resolve().is_relative_to(ignored.resolve())
    )


def _look_into(path: Path, read: Callable[[Path], Particles]) -> tuple[list[Path], bool]:
    """The files of a data set, and whether it is whole."""
    files = [path]
    try:
        particles = read(path)
        files = particles.files
        # A stack may have its full length from the start, and be filled in image by image.
        return files, bool(particles.read(particles.storage_order[-1:]).images.any())
    except (InputError, OSError):
        return files, False
