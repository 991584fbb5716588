"""Whether a table's angles are 3D poses, and what else in it describes them."""

import numpy as np

from cryorient.errors import InputError
from cryorient.geometry import PointGroup, point_group
from cryorient.particles import metadata as labels
from cryorient.particles.metadata import Metadata

PLACEHOLDER_DEGREES = 999  # RELION writes ±999 for an angle that it does not know
POLE_DEGREES = 0.01
# What is wrong for any other poses. RELION would centre its local search on the priors.
DESCRIBING_POSES = (
    *(labels.CONFIDENCE, labels.PARTICLE_SCORE, labels.ALIGNED_RESOLUTION),
    *(labels.SYMMETRY, labels.CLASS_FRAME, labels.CLASS_PROBABILITY),
    *(f"{label}Prior" for label in (*labels.ANGLES, *labels.ORIGINS_IN_PIXELS)),
    *("rlnOriginXPriorAngst", "rlnOriginYPriorAngst"),
)


def why_no_angles(metadata: Metadata, count: int = 3) -> str | None:
    """Why the first of rot, tilt and psi are no result of a 3D alignment, if they are none."""
    if missing := [label for label in labels.ANGLES[:count] if label not in metadata]:
        return f"it has no {', '.join(missing)}"
    try:
        angles = {label: metadata.numbers(label) for label in labels.ANGLES[:count]}
    except InputError:
        return None  # a damaged value is reported as such when it is read
    for label, values in angles.items():
        if (unset := np.isfinite(values) & (np.abs(values) >= PLACEHOLDER_DEGREES)).any():
            return (
                f"{label} is the placeholder {values[unset][0]:g} "
                f"for {np.count_nonzero(unset):,} of {len(values):,} particles"
            )
    tilt = np.abs(angles["rlnAngleTilt"])
    along_z = (np.minimum(tilt, np.abs(tilt - 180)) < POLE_DEGREES).all()
    if along_z and any(values.any() for values in angles.values()):
        return "it has only the angles of a 2D classification"
    return None


def why_no_poses(metadata: Metadata) -> str | None:
    """Why the table's angles cannot make one map, if they cannot."""
    if cause := why_no_angles(metadata):
        return f"poses are missing: {cause}"
    try:
        all_zero = not any(metadata.numbers(label).any() for label in labels.ANGLES)
    except InputError:
        return None
    if all_zero and labels.CONFIDENCE not in metadata:  # with one, an estimator chose them
        return "poses are missing: every angle is 0"
    if len(classes := _classes_in_own_frames(metadata)) > 1:
        return (
            f"its poses are in a different frame for each of the classes {', '.join(classes)}; "
            "choose one with `cryorient select --classes`"
        )
    return None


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
