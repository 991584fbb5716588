"""The folders where a table's stack paths may start.

Data sets reuse names such as `particles.mrcs`, so a stack that is merely missing must not be
replaced by another's of the same name.
"""

import os
import re
from pathlib import Path

from cryorient.errors import InputError
from cryorient.particles.metadata import Metadata

# What RELION or cryoSPARC keeps at the top of a project, and where it puts a job's files.
PROJECT_FILES = ("default_pipeline.star", ".gui_projectdir", "job_manifest.json", "cs.lock")
JOB_FOLDER = re.compile(r"([^/]+/job\d+|J\d+|exports/(groups|jobs))(/.*)?")
BYTES_COMPARED = 1 << 20

is_file = os.path.isfile  # unlike `Path.is_file`, it never raises


def likely_roots(metadata: Metadata, stacks: list[str]) -> tuple[list[Path], list[Path]]:
    """The folders to search, in order, and those that would only be a guess."""
    as_typed = Path(os.path.abspath(metadata.path)).parent  # noqa: PTH100 (keeps symbolic links)
    likely, around = recorded_roots(metadata, stacks), list[Path]()
    for folder in (as_typed, metadata.path.resolve().parent):
        likely += _folders_above(folder, stacks)
        around += folder.parents
    working = Path.cwd()
    if working not in around and (_is_project(working) or not _has_place_for(as_typed, stacks)):
        likely.append(working)
    doubtful = [folder for folder in (*around, working) if folder not in likely]
    return list(dict.fromkeys(likely)), doubtful


def recorded_roots(metadata: Metadata, stacks: list[str]) -> list[Path]:
    """The folders that the table records. They differ once the table or its project has moved."""
    relative, absolute = metadata.relative_root, metadata.recorded_root
    if relative and absolute and relative != absolute:
        pairs = ((relative / name, absolute / name) for name in stacks)
        pair = next((pair for pair in pairs if all(map(is_file, pair))), None)
        if pair and _start_of(pair[0]) != _start_of(pair[1]):
            raise InputError(
                f"{metadata.path}: has been moved, and {pair[0]} differs from {pair[1]}, which it "
                f"was written for; pass --root {absolute}, or --root {relative}"
            )
    return list(dict.fromkeys(filter(None, (relative, absolute))))


def _folders_above(folder: Path, stacks: list[str]) -> list[Path]:
    """The table's folder and those above it, up to its project.

    With no project, they end at the first with a place for the stacks. For a bare file name, that
    is the table's own folder.
    """
    near: list[Path] = []
    for above in (folder, *folder.parents):
        if not (near and _has_place_for(near[-1], stacks)):
            near.append(above)
        if _is_project(above) or JOB_FOLDER.fullmatch(folder.relative_to(above).as_posix()):
            return [*near, above]
    return near


def _has_place_for(folder: Path, stacks: list[str]) -> bool:
    """Whether it has the folder that some stack's path starts with. A bare name needs none."""
    starts = {name.split("/")[0] if "/" in name else "." for name in stacks} - {""}
    return any(os.path.isdir(folder / start) for start in starts)  # noqa: PTH112 (never raises)


def _is_project(folder: Path) -> bool:
    return any(is_file(folder / name) for name in PROJECT_FILES)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(BYTES_COMPARED)
