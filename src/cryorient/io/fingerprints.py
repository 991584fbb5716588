"""Tell whether a job's files and settings are those of an earlier run."""

import hashlib
import json
from pathlib import Path

from cryorient.arrays import Array

Stamp = list[tuple[str, int, int]]


def stamp_of(files: list[Path]) -> Stamp:
    """The path, size and time of each file that exists: it changes when one is written."""
    found = []
    for path in files:
        try:
            status = path.stat()
        except OSError:
            continue
        found.append((str(path.resolve()), status.st_size, status.st_mtime_ns))
    return found


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def array_digest(array: Array) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()
