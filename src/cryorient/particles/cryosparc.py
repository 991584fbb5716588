"""cryoSPARC `.cs` files, in and out. They are NumPy structured arrays."""

import logging
import tokenize
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cryorient.arrays import Array
from cryorient.errors import InputError
from cryorient.geometry import euler_from_rotations, rotations_from_euler
from cryorient.limits import MAX_PARTICLES
from cryorient.particles import metadata as labels
from cryorient.particles.metadata import Metadata
from cryorient.particles.relion import form_optics_groups

log = logging.getLogger(__name__)

_COPIED = {
    "blob/psize_A": labels.PIXEL_SIZE,
    "ctf/df1_A": "rlnDefocusU",
    "ctf/df2_A": "rlnDefocusV",
    "ctf/accel_kv": "rlnVoltage",
    "ctf/cs_mm": "rlnSphericalAberration",
    "ctf/amp_contrast": "rlnAmplitudeContrast",
    "ctf/bfactor": "rlnCtfBfactor",
    "ctf/scale": "rlnCtfScalefactor",
    "cryorient/confidence": labels.CONFIDENCE,
    "cryorient/aligned_resolution_A": labels.ALIGNED_RESOLUTION,
    "cryorient/particle_score": labels.PARTICLE_SCORE,
}
_IN_RADIANS = {"ctf/df_angle_rad": "rlnDefocusAngle", "ctf/phase_shift_rad": "rlnPhaseShift"}
_COUNTED_FROM_ZERO = {"ctf/exp_group_id": "rlnOpticsGroup", "alignments3D/split": "rlnRandomSubset"}
_WITHOUT_KNOWN_CONVERSION = ("ctf/shift_A", "ctf/trefoil_A", "ctf/tetra_A", "ctf/anisomag")


def read_cryosparc(path: Path, passthrough: Path | None) -> Metadata:
    """Read a `.cs` file and its passthrough file, which is looked for beside it if not named."""
    fields = _load(path)
    companion, passed = _passthrough_fields(path, fields, passthrough)
    if any(name.startswith(("alignments3D", "alignments_class_")) for name in fields):
        passed = {k: v for k, v in passed.items() if not k.startswith("alignments")}
    fields = {**fields, **{name: passed[name] for name in passed if name not in fields}}
    if not {"blob/path", "blob/idx"} <= fields.keys():
        raise InputError(
            f"{path}: names no images (blob/path and blob/idx); "
            "give the job's passthrough file with --passthrough"
        )
    if any(name.startswith("filament/") for name in fields):
        raise InputError(f"{path}: is a helical file; only single-particle data can be used")
    try:
        with np.errstate(all="ignore"):  # NaN values are reported where they are needed
            table = pa.table(_relion_columns(path, fields | _best_class(fields)))
    except KeyError as error:
        raise InputError(f"{path}: lacks the field {error}") from error
    except (TypeError, ValueError, IndexError, pa.ArrowException) as error:
        raise InputError(f"{path}: has a field of an unexpected type or shape: {error}") from error
    rows, optics = form_optics_groups(path, table)
    rows = rows.drop_columns([n for n in optics.column_names[1:] if n != "rlnOpticsGroup"])
    return Metadata(path, rows, optics, cryosparc=_records(fields), companions=companion)


def write_cryosparc(path: Path, metadata: Metadata) -> None:
    """Write the records that were read, with the table's poses in `alignments3D`."""
    from scipy.spatial.transform import Rotation

    records = metadata.cryosparc
    if records is None:
        raise InputError(f"{metadata.path}: has no uid, so its poses cannot be written as .cs")
    fields = {name: records[name] for name in records.dtype.names or ()}
    new = {name: metadata.numbers(label) for name, label in _COPIED.items() if label in metadata}
    new = {
        name: values for name, values in new.items() if name not in fields or "cryorient" in name
    }
    if labels.ANGLES[0] in metadata:
        angles, origins = (
            np.stack([metadata.finite_numbers(label, 0) for label in group], axis=1)
            for group in (labels.ANGLES, labels.ORIGINS)
        )
        pixel_size = metadata.finite_numbers(labels.PIXEL_SIZE)
        metadata.require("blob/psize_A", pixel_size, pixel_size >= 0.01, "at least 0.01")
        new["alignments3D/pose"] = Rotation.from_matrix(rotations_from_euler(angles)).as_rotvec()
        new["alignments3D/shift"] = origins / pixel_size[:, None]
        new["alignments3D/psize_A"] = pixel_size
    with path.open("wb") as file:
        np.save(file, _records(fields | {k: v.astype(np.float32) for k, v in new.items()}))


def _load(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        if file.read(6) == b"\x95CSDAT":
            raise InputError(f"{path}: is in cryoSPARC's compressed format; export it uncompressed")
    try:  # mapping the file checks its length before any memory is taken
        records = np.lib.format.open_memmap(path, mode="r", max_header_size=1 << 20)
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise InputError(f"{path}: is not a cryoSPARC file, or is damaged: {error}") from error
    names = records.dtype.names or ()
    if records.ndim != 1 or "uid" not in names or records.dtype["uid"].kind not in "ui":
        raise InputError(f"{path}: is not a cryoSPARC table: it has no integer uid field")
    if not 0 < len(records) <= MAX_PARTICLES:
        raise InputError(f"{path}: has {len(records):,} particles; use 1 to {MAX_PARTICLES:,}")
    return {name: np.array(records[name]) for name in names}


def _passthrough_fields(
    path: Path, fields: Mapping[str, Array], named: Path | None
) -> tuple[tuple[Path, ...], dict[str, Array]]:
    if named is None and {"blob/path", "ctf/df1_A", "alignments3D/pose"} <= fields.keys():
        return (), {}
    uids = fields["uid"].astype(np.uint64)
    matches = {}
    for candidate in [named] if named else sorted(path.parent.glob("*passthrough*.cs")):
        if named or candidate != path:
            other = _load(candidate)
            rows = pc.index_in(uids, pa.array(other["uid"].astype(np.uint64)))
            if not rows.null_count:
                matches[candidate] = {name: other[name][np.asarray(rows)] for name in other}
            elif named:
                raise InputError(f"{named}: lacks {rows.null_count:,} of the uids in {path}")
    if len({_records(match).tobytes() for match in matches.values()}) > 1:
        choices = ", ".join(candidate.name for candidate in matches)
        raise InputError(f"{path}: several files fit it ({choices}); pick one with --passthrough")
    for candidate, match in matches.items():
        log.info("%s: joined with %s by uid", path, candidate.name)
        return (candidate,), match
    return (), {}


def _best_class(fields: Mapping[str, Array]) -> dict[str, Array]:
    """For a job with several classes, the `alignments3D` fields of each particle's likeliest."""
    if "alignments3D/pose" in fields:
        return {}
    classes = [n.removesuffix("/pose") for n in fields if n.startswith("alignments_class_")]
    classes = [name for name in classes if f"{name}/pose" in fields]
    by_class = {}
    for part in ("class_posterior", "pose", "shift", "psize_A", "split"):
        if f"alignments3D_multi/{part}" in fields:
            by_class[part] = fields[f"alignments3D_multi/{part}"]
        elif classes and f"{classes[0]}/{part}" in fields:
            by_class[part] = np.stack([fields[f"{name}/{part}"] for name in classes], axis=1)
    if "pose" not in by_class:
        return {}
    best = by_class["class_posterior"].argmax(axis=1)
    return {
        f"alignments3D/{part}": values[np.arange(len(best)), best] if values.ndim > 1 else values
        for part, values in by_class.items()
    }


def _relion_columns(path: Path, fields: Mapping[str, Array]) -> dict[str, object]:
    def text(name: str) -> pa.Array:
        return pc.utf8_ltrim(pa.array(fields[name]).cast(pa.string()), ">")

    def numbers(name: str, *shape: int) -> Array:
        return fields[name].astype(float).reshape(len(fields["uid"]), *shape)

    index = pa.array(numbers("blob/idx").astype(np.int64) + 1).cast(pa.string())
    columns = {"rlnImageName": pc.binary_join_element_wise(index, text("blob/path"), "@")}
    columns["cryosparcUid"] = fields["uid"].astype(np.uint64)
    if "location/micrograph_path" in fields:
        columns["rlnMicrographName"] = text("location/micrograph_path")
    columns |= {label: numbers(name) for name, label in _COPIED.items() if name in fields}
    columns |= {v: np.degrees(numbers(k)) for k, v in _IN_RADIANS.items() if k in fields}
    columns |= {v: numbers(k) + 1 for k, v in _COUNTED_FROM_ZERO.items() if k in fields}
    if "ctf/scale" in fields and not numbers("ctf/scale").any():
        del columns["rlnCtfScalefactor"]  # never filled in
    if "ctf/tilt_A" in fields and numbers("ctf/tilt_A", 2).any():
        tilt_mrad = 1000 * np.arcsin(numbers("ctf/tilt_A", 2).T / (1e7 * numbers("ctf/cs_mm")))
        columns["rlnBeamTiltX"], columns["rlnBeamTiltY"] = tilt_mrad
    if "alignments3D/pose" in fields:
        from scipy.spatial.transform import Rotation

        vectors = numbers("alignments3D/pose", 3)
        known = np.isfinite(vectors).all(axis=1, keepdims=True)
        angles = euler_from_rotations(Rotation.from_rotvec(np.where(known, vectors, 0)).as_matrix())
        columns |= zip(labels.ANGLES, np.where(known, angles, np.nan).T, strict=True)
    if "alignments3D/shift" in fields:
        unit = "alignments3D/psize_A" if "alignments3D/psize_A" in fields else "blob/psize_A"
        origins = numbers("alignments3D/shift", 2).T * numbers(unit)
        columns |= zip(labels.ORIGINS, origins, strict=True)
    if unused := [n for n in _WITHOUT_KNOWN_CONVERSION if n in fields and fields[n].any()]:
        log.warning("%s: not applied, having no documented meaning: %s", path, ", ".join(unused))
    return columns


def _records(fields: Mapping[str, Array]) -> Array:
    layout = [(name, values.dtype, values.shape[1:]) for name, values in fields.items()]
    records = np.empty(len(fields["uid"]), layout)
    for name, values in fields.items():
        records[name] = values
    return records
