"""What a screen keeps on disk, so that a rerun redoes only what is unfinished."""

import csv
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cryorient.errors import InputError

FORMAT_VERSION = 1
SETTINGS_FILE, RESULT_FILE = "screen.json", "result.json"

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
    "view_coverage": None,
    "peak_sigma": None,
    "peak_position_angstrom": None,
    "peak_voxel": None,
    "folder": None,
    "format_version": FORMAT_VERSION,
}


def folder_name(path: Path) -> str:
    """Readable, and different for every path, whatever other data sets there are."""
    path = path.absolute()
    words = re.sub(r"[^A-Za-z0-9_.-]+", "_", f"{path.parent.name[-40:]}-{path.stem[:60]}")
    return f"{words.lstrip('.-')}-{digest(str(path.resolve()))[:8]}"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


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
    # A spreadsheet would run text that starts like a formula.
    return {
        name: "'" + value if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value
        for name, value in cells.items()
    }
