"""What a screen keeps on disk, so that a rerun redoes only what is unfinished."""

import csv
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from cryorient.arrays import Array
from cryorient.errors import InputError
from cryorient.particles import Particles

FORMAT_VERSION = 1
SETTINGS_FILE, RESULT_FILE = "screen.json", "result.json"
LOCKS_FOLDER = ".locks"
# What a likelihood model of format version 1 holds. A fingerprint must outlast later additions.
_MODEL_SETTINGS = ("symmetry", "pixel_size_angstrom", "contrast_mean", "contrast_sd", "origins")
_MODEL_ARRAYS = (
    *("reference", "half_map_1", "half_map_2", "mask"),
    *("power", "noise", "ctf_power", "fsc", "view_density"),
)

Row = dict[str, Any]
BLANK_ROW: Row = {
    "input": None,
    "status": "failed",
    "cause": None,
    "particles": None,
    "particles_kept": 0,
    "resolution_angstrom": None,
    "limited_by_nyquist": None,
    "aligned_resolution_angstrom": None,
    "directional_range_angstrom": None,
    "view_coverage": None,
    "missing_views": None,
    "peak_sigma": None,
    "peak_position_angstrom": None,
    "peak_voxel": None,
    "folder": None,
    "format_version": FORMAT_VERSION,
    "stack_folder": None,
}


def folder_name(path: Path) -> str:
    """Readable, and different for every path, whatever other data sets there are."""
    path = path.absolute()
    words = re.sub(r"[^A-Za-z0-9_.-]+", "_", f"{path.parent.name[-40:]}-{path.stem[:60]}")
    return f"{words.lstrip('.-')}-{digest(str(path.resolve()))[:8]}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def model_fingerprint(settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> str:
    hashes = {name: hashlib.sha256(arrays[name].tobytes()).hexdigest() for name in _MODEL_ARRAYS}
    return digest([{name: settings[name] for name in _MODEL_SETTINGS}, hashes])


def stack_folder(particles: Particles) -> str | None:
    """The deepest folder that holds all the stacks, or None if some cannot be read."""
    if particles.stacks.faults:
        return None
    return os.path.commonpath([path.parent.resolve() for path in particles.stacks.paths])


def lock(output: Path, name: str) -> FileLock:
    """Held while a run changes a part of the output folder that other runs may share."""
    (output / LOCKS_FOLDER).mkdir(parents=True, exist_ok=True)
    return FileLock(output / LOCKS_FOLDER / name)


def read_summary(path: Path) -> dict[str, Row]:
    """Rows by folder, less those whose results were deleted. A damaged summary gives none."""
    try:
        return {
            row["folder"]: BLANK_ROW | row
            for row in json.loads(path.read_bytes())
            if row["status"] == "failed" or (path.parent / row["folder"] / RESULT_FILE).exists()
        }
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return {}


def read_record(path: Path) -> dict[str, Any] | None:
    """`screen.json` or a `result.json`, or None if there is none."""
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        version, record["fingerprint"] = int(record["format_version"]), str(record["fingerprint"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is damaged; pass --overwrite to start again") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: has format version {version}, which needs a newer cryorient")
    return record


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        flat = [_flattened(row) for row in rows]
        writer = csv.DictWriter(file, list(_flattened(BLANK_ROW)))
        writer.writeheader()
        writer.writerows(flat)


def _flattened(row: Row) -> Row:
    cells = {name: row[name] for name in BLANK_ROW if name != "peak_voxel"}
    position = cells.pop("peak_position_angstrom") or [None] * 3
    cells |= {f"peak_{axis}_angstrom": value for axis, value in zip("xyz", position, strict=True)}
    cells["stack_folder"] = cells.pop("stack_folder")  # last, for programs that count columns
    best, worst = cells.pop("directional_range_angstrom") or (None, None)
    cells |= {"best_direction_angstrom": best, "worst_direction_angstrom": worst}
    # A spreadsheet would run text that starts like a formula.
    return {
        name: "'" + value if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value
        for name, value in cells.items()
    }
