"""`inspect`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import numpy as np

from cryorient.arrays import PathArg
from cryorient.compute.threads import use_threads
from cryorient.errors import InputError
from cryorient.limits import MIN_IMAGES_TO_CLASSIFY
from cryorient.particles import Particles
from cryorient.particles.halves import has_half_sets
from cryorient.particles.metadata import MICROSCOPE
from cryorient.particles.reading import as_particles

Value = TypeVar("Value")

_CONTRASTS = {1: "bright", -1: "dark", None: "unclear"}


@dataclass(frozen=True)
class Inspection:
    """What a particle file holds. None stands for what could not be found out.

    Attributes:
        box, pixel_size_angstrom: of the grid that images are delivered on.
        contrast: "bright", "dark" or "unclear" (then bright is assumed), from a sample of images.
        bad_stacks: a line for each missing or damaged stack.
        problems: what else would stop a command.
        commands: for each, None if it can run, or else why not.
    """

    path: str
    particles: int
    box: int | None
    pixel_size_angstrom: float | None
    optics_groups: list[dict[str, Any]]
    defocus_range_angstrom: tuple[float, float] | None
    contrast: str | None
    has_poses: bool
    has_half_sets: bool
    has_ctf: bool
    stacks: int
    root: str
    bad_stacks: list[str]
    places_tried: list[str]
    problems: list[str]
    commands: dict[str, str | None]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def inspect(particles: Particles | PathArg, *, threads: int | None = None) -> Inspection:
    """Describe particles from their table, every stack's header, and a sample of the images."""
    problems: dict[str, str] = {}

    def attempt(what: str, find: Callable[[], Value]) -> Value | None:
        try:
            return find()
        except InputError as error:
            problems[what] = str(error).removeprefix(f"{opened.path}: ")
            return None

    with use_threads(threads):
        opened = as_particles(particles)
        metadata, stacks = opened.metadata, opened.stacks
        sizes = attempt("the pixel size", lambda: opened.pixel_sizes_angstrom)
        ctf = attempt("the CTF", lambda: opened.ctf)
        attempt("the optics", lambda: opened.optics_groups)
        grid = None if stacks.faults or sizes is None else attempt("the box", lambda: opened.grid)
        images_lack = "sound stacks" if stacks.faults else next(iter(problems), None)
        poses = attempt("the poses", lambda: opened.poses) if opened.has_poses else None
        poses_lack = "poses" if poses is None else None
        groups = attempt("the optics", lambda: _describe_groups(opened, sizes is not None)) or []
        contrast = _CONTRASTS[opened.stated_sign or opened.estimated_sign] if grid else None
        half_sets = attempt("the half sets", lambda: has_half_sets(metadata))

    defocus = (
        np.array([])
        if ctf is None
        else (ctf.defocus_u_angstrom + ctf.defocus_v_angstrom)[ctf.is_usable()] / 2
    )
    if ctf is not None and len(defocus) < len(opened):
        problems["NaN"] = (
            f"{len(opened) - len(defocus):,} particles with a NaN or absurd CTF are left out"
        )
    finest = min(groups, key=lambda group: group["pixel_size_angstrom"] or np.inf, default={})
    few = f"{MIN_IMAGES_TO_CLASSIFY} particles" if len(opened) < MIN_IMAGES_TO_CLASSIFY else None
    lacks = {"predict": images_lack, "classify": images_lack or few, "score": poses_lack}
    lacks |= {"abinitio": images_lack or few, "symmetry": images_lack}
    lacks |= dict.fromkeys(("train", "reconstruct"), poses_lack or images_lack)
    return Inspection(
        path=str(opened.path),
        particles=len(opened),
        box=grid.box if grid else finest.get("box"),
        pixel_size_angstrom=finest.get("pixel_size_angstrom"),
        optics_groups=groups,
        defocus_range_angstrom=(float(defocus.min()), float(defocus.max()))
        if len(defocus)
        else None,
        contrast=contrast,
        has_poses=opened.has_poses,
        has_half_sets=bool(half_sets),
        has_ctf="rlnDefocusU" in metadata,
        stacks=len(stacks.paths),
        root=str(stacks.root),
        bad_stacks=stacks.faults,
        places_tried=list(map(str, stacks.places_tried)),
        problems=list(dict.fromkeys(problems.values())),
        commands={name: lack and f"needs {lack}" for name, lack in lacks.items()},
    )


def _describe_groups(particles: Particles, has_pixel_size: bool) -> list[dict[str, Any]]:
    metadata = particles.metadata
    _, rows, counts = np.unique(metadata.group_index, return_index=True, return_counts=True)
    headers = [particles.stacks.headers.get(stack) for stack in particles.names.stack_index[rows]]
    stated = metadata.numbers("rlnImageSize", np.nan)[rows]
    columns = {
        "number": metadata.numbers("rlnOpticsGroup")[rows],
        "particles": counts,
        "box": [header.box if header else box for header, box in zip(headers, stated, strict=True)],
        "pixel_size_angstrom": particles.pixel_sizes_angstrom[rows]
        if has_pixel_size
        else rows * np.nan,
    }
    for name, label in zip(("voltage_kv", "cs_mm", "amplitude_contrast"), MICROSCOPE, strict=True):
        columns[name] = metadata.numbers(label, np.nan)[rows]
    whole = ("number", "particles", "box")
    return [
        {
            name: (int if name in whole else float)(value) if np.isfinite(value) else None
            for name, value in zip(columns, values, strict=True)
        }
        for values in zip(*columns.values(), strict=True)
    ]
