"""The CTFs and optics groups of a table, checked and in physical units."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cryorient.arrays import Array
from cryorient.errors import InputError
from cryorient.imaging import Aberrations, Ctf, Grid
from cryorient.imaging.ctf import wavelength_angstrom
from cryorient.io.star import read_star, with_columns
from cryorient.limits import MAX_MAGNITUDE
from cryorient.particles.metadata import (
    MICROSCOPE,
    PIXEL_SIZE,
    TYPICAL_MICROSCOPE,
    Metadata,
    as_numbers,
    distinct_rows,
)

MAX_ZERNIKE_TERMS = 100

Curve = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class OpticsGroup:
    """How a group's images were formed and treated, apart from each particle's own CTF.

    `mtf_gain` is (frequencies in 1/Å, factors) that bring its detector to the mean of all groups.
    """

    aberrations: Aberrations
    phase_flipped: bool
    premultiplied: bool
    mtf_gain: Curve


def read_ctf(metadata: Metadata) -> Ctf | None:
    """Every particle's CTF, or None if the table has no defocus. A NaN defocus is let through."""
    if "rlnDefocusU" not in metadata:
        if "rlnDefocusV" in metadata:
            raise InputError(f"{metadata.path}: has rlnDefocusV but no rlnDefocusU")
        return None
    if missing := [label for label in MICROSCOPE if label not in metadata]:
        raise InputError(
            f"{metadata.path}: has a defocus but no {', '.join(missing)}; "
            f"supply {', '.join(MICROSCOPE[label] for label in missing)}"
        )
    voltage, cs, amplitude = map(metadata.finite_numbers, MICROSCOPE)
    metadata.require("rlnVoltage", voltage, (voltage >= 10) & (voltage <= 5000), "10 to 5000 kV")
    metadata.require("rlnSphericalAberration", cs, np.abs(cs) <= 100, "in mm, at most 100")
    metadata.require(
        "rlnAmplitudeContrast", amplitude, (amplitude >= 0) & (amplitude <= 1), "0 to 1"
    )
    u = metadata.numbers("rlnDefocusU")
    v = metadata.numbers("rlnDefocusV") if "rlnDefocusV" in metadata else u
    angle = metadata.numbers("rlnDefocusAngle", 0 if np.array_equal(u, v, equal_nan=True) else None)
    return Ctf(
        u,
        v,
        angle,
        voltage,
        cs,
        amplitude,
        phase_shift_degrees=metadata.numbers("rlnPhaseShift", 0),
        b_factor_angstrom2=metadata.numbers("rlnCtfBfactor", 0),
        scale=metadata.numbers("rlnCtfScalefactor", 1),
    )


def read_optics_groups(metadata: Metadata, root: Path) -> tuple[list[OpticsGroup], Array]:
    """The distinct groups, and each particle's index among them. MTF paths start at `root`."""
    defaults = {
        "rlnMagMat00": 1,
        "rlnMagMat01": 0,
        "rlnMagMat10": 0,
        "rlnMagMat11": 1,
        "rlnBeamTiltX": 0,
        "rlnBeamTiltY": 0,
        "rlnVoltage": 300,
        "rlnSphericalAberration": 0,
        "rlnCtfDataArePhaseFlipped": 0,
        "rlnCtfDataAreCtfPremultiplied": 0,
    }
    columns = {label: metadata.finite_numbers(label, value) for label, value in defaults.items()}
    for label in list(defaults)[:4]:
        near = np.abs(columns[label] - defaults[label]) <= 0.1
        metadata.require(label, columns[label], near, f"within 0.1 of {defaults[label]}")
    first, index = distinct_rows([metadata.group_index, *columns.values()], len(metadata))
    gains = _mtf_gains(metadata, root)
    groups = []
    for row in first:
        *matrix, tilt_x, tilt_y, voltage, cs, flipped, premultiplied = (
            float(column[row]) for column in columns.values()
        )
        group = metadata.group_index[row]
        coma_per_mrad = float(1e4 * cs * wavelength_angstrom(max(voltage, 1)) ** 2)
        aberrations = Aberrations(
            tuple(matrix),
            _vector(metadata, "rlnEvenZernike", group),
            _vector(metadata, "rlnOddZernike", group),
            (coma_per_mrad * tilt_x, coma_per_mrad * tilt_y),
        )
        groups.append(OpticsGroup(aberrations, bool(flipped), bool(premultiplied), gains[group]))
    distinct = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    return list(distinct), np.array([distinct[group] for group in groups])[index]


def _vector(metadata: Metadata, label: str, group: int) -> tuple[float, ...]:
    if label not in metadata.optics.column_names:
        return ()
    text = metadata.optics[label][group].as_py()
    try:
        values = tuple(map(float, re.findall(r"[^][,\s]+", text)))
    except ValueError:
        values = (np.nan,)
    if len(values) > MAX_ZERNIKE_TERMS or not (np.abs(values) < MAX_MAGNITUDE).all():
        raise InputError(f"{metadata.path}: {label} holds {text!r}; expected a list like [0.1,2,0]")
    return values


def _mtf_gains(metadata: Metadata, root: Path) -> list[Curve]:
    optics = metadata.optics
    files = optics["rlnMtfFileName"].to_pylist() if "rlnMtfFileName" in optics.column_names else []
    if len(set(files)) < 2:
        return [((0.0,), (1.0,))] * len(optics)
    pixel_sizes = metadata.group_numbers("rlnMicrographOriginalPixelSize")
    if not (pixel_sizes > 0).all():
        raise InputError(f"{metadata.path}: rlnMicrographOriginalPixelSize must be positive")
    frequencies = np.linspace(0, 0.5 / pixel_sizes.min(), 1000)
    curves = np.array(
        [
            np.interp(frequencies * pixel_size, *_read_mtf(metadata.path, root / name))
            for name, pixel_size in zip(files, pixel_sizes, strict=True)
        ]
    )
    return [(tuple(frequencies), tuple(gain)) for gain in curves.mean(axis=0) / curves]


def _read_mtf(star: Path, path: Path) -> tuple[Array, Array]:
    """Frequencies in cycles a detector pixel, and the MTF there."""
    if not path.is_file():
        raise InputError(f"{star}: its optics groups differ in MTF, and {path} is missing")
    table = read_star(path)[0][0].table
    wanted = ("rlnResolutionInversePixel", "rlnMtfValue")
    if len(table) and set(wanted) <= set(table.column_names):
        frequencies, values = (as_numbers(path, table, label) for label in wanted)
        if (np.diff(frequencies) > 0).all() and (values > 0).all():
            return frequencies, values
    raise InputError(f"{path}: is not an MTF: it needs rising {wanted[0]} and positive {wanted[1]}")


def with_complete_optics(metadata: Metadata, grids: list[Grid], grid_index: Array) -> Metadata:
    """The table with the optics columns that RELION insists on."""
    of_group = np.zeros(len(metadata.optics), int)
    of_group[metadata.group_index] = grid_index
    numbers = metadata.group_numbers("rlnOpticsGroup")
    needed: dict[str, object] = {
        "rlnOpticsGroupName": [f"opticsGroup{number:g}" for number in numbers],
        PIXEL_SIZE: [grids[index].pixel_size_angstrom for index in of_group],
        "rlnImageSize": [grids[index].box for index in of_group],
        "rlnImageDimensionality": [2] * len(numbers),
    }
    if "rlnDefocusU" not in metadata:  # RELION wants these even where no CTF will use them
        needed |= {k: [value] * len(numbers) for k, value in TYPICAL_MICROSCOPE.items()}
    missing = {k: v for k, v in needed.items() if k not in metadata.optics.column_names}
    return replace(metadata, optics=with_columns(metadata.optics, missing))
