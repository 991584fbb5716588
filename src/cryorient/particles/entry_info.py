"""The `info_h.json` that names the point group beside half of a CESPED entry."""

import json
from pathlib import Path

from cryorient.errors import InputError
from cryorient.geometry import PointGroup, point_group


def declared_symmetry(path: Path) -> PointGroup | None:
    """The group in an `info_h.json`, or None if there is no such file."""
    if not path.is_file():
        return None
    try:
        return point_group(json.loads(path.read_bytes())["symmetry"])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f'{path}: expected JSON like {{"symmetry": "C1"}}') from error
