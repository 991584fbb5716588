"""Whether a table's angles are 3D poses, and what else in it describes them."""

import numpy as np

from cryorient.arrays import Array
from cryorient.errors import InputError
from cryorient.geometry import PointGroup, point_group
from cryorient.particles import metadata as labels
from cryorient.particles.metadata import Metadata

PLACEHOLDER_DEGREES = 999  # RELION writes ±999 for an angle that it does not know
POLE_DEGREES = 0.01
COORDINATE = "cryorientCoordinate"  # and a number from 1: the amplitude of a principal map
# What is wrong for any other poses. RELION would centre its local search on the priors.
DESCRIBING_POSES = (
    *(labels.CONFIDENCE, labels.PARTICLE_SCORE, labels.ALIGNED_RESOLUTION),
    *(labels.SYMMETRY, labels.CLASS_FRAME, labels.CLASS_PROBABILITY),
    *(f"{label}Prior" for label in (*labels.ANGLES, *labels.ORIGINS_IN_PIXELS)),
    *("rlnOriginXPriorAngst", "rlnOriginYPriorAngst"),
)


def why_no_angles(metadata: Metadata, count: int = 3) -> str | None:
    """Why the table lacks the first of rot, tilt and psi, if it does."""
    if missing := [label for label in labels.ANGLES[:count] if label not in metadata]:
        return f"poses are missing: it has no {', '.join(missing)}"
    for label in labels.ANGLES[:count]:
        values = _degrees(metadata, label)
        if (unset := np.isfinite(values) & (np.abs(values) >= PLACEHOLDER_DEGREES)).any():
            return (
                f"poses are missing: {label} is the placeholder {values[unset][0]:g} "
                f"for {np.count_nonzero(unset):,} of {len(values):,} particles"
            )
    return None


def why_no_poses(metadata: Metadata) -> str | None:
    """Why the table's angles cannot make one map, if they cannot."""
    if cause := why_no_angles(metadata):
        return cause
    rot, tilt, psi = (np.abs(_degrees(metadata, label)) for label in labels.ANGLES)
    if not (rot.any() or tilt.any() or psi.any()):
        # An estimator, which gives a confidence too, does this for unusable images.
        return None if labels.CONFIDENCE in metadata else "poses are missing: every angle is 0"
    if (np.minimum(tilt, np.abs(tilt - 180)) < POLE_DEGREES).all():
        return "poses are missing: it has only the angles of a 2D classification"
    if len(classes := _classes_in_own_frames(metadata)) > 1:
        return (
            f"its poses are in a different frame for each of the classes {', '.join(classes)}; "
            "choose one with `cryorient select --classes`"
        )
    return None


def _degrees(metadata: Metadata, label: str) -> Array:
    """(n,) NaN if the column is damaged, which is reported as such when the poses are read."""
    try:
        return metadata.numbers(label)
    except InputError:
        return np.full(len(metadata), np.nan)


def _classes_in_own_frames(metadata: Metadata) -> list[str]:
    if labels.CLASS_FRAME not in metadata:
        return []
    frames = metadata.numbers(labels.CLASS_FRAME)
    # A later RELION job gives new classes with its poses, and passes this column on unchanged.
    if labels.CLASS in metadata and not np.array_equal(frames, metadata.numbers(labels.CLASS)):
        return []
    return [f"{number:g}" for number in np.unique(frames)]


def recorded_groups(metadata: Metadata) -> list[PointGroup]:
    """The distinct point groups that rows record. A merged table may have several."""
    if labels.SYMMETRY not in metadata.rows.column_names:
        return []
    groups: list[PointGroup] = []
    for name in metadata.rows[labels.SYMMETRY].unique().to_pylist():
        if name.lower() in ("", "nan", "<na>"):  # a merge fills in these for another program's rows
            continue
        try:
            group = point_group(name)
        except InputError as error:
            raise InputError(f"{metadata.path}: {labels.SYMMETRY}: {error}") from error
        if not any(map(group.has_operators_of, groups)):
            groups.append(group)
    return groups
