"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import cryorient

_READING = "Reading particles"

ParticlesPath = Annotated[
    Path, Argument(metavar="PARTICLES", help="A RELION .star, a cryoSPARC .cs, or an MRC stack.")
]
EntryPath = Annotated[
    Path, Argument(metavar="ENTRY", help="A folder laid out like a CESPED entry.")
]
OutputFolder = Annotated[
    Path, Option("--output", "-o", metavar="DIR", help="The folder to write in.")
]
Symmetry = Annotated[
    str | None,
    Option(
        metavar="G", help="Cn, Dn, T, O, I or I1 to I4. By default that of the CESPED entry, or C1."
    ),
]
Method = Annotated[Literal["likelihood"], Option(help="The estimator.")]
Type = Annotated[
    Literal["S2", "SO3", "SO3xR2"],
    Option(
        "--type",
        case_sensitive=False,
        help="What was predicted: views, rotations, or rotations and shifts.",
    ),
]
Mask = Annotated[Path | None, Option(help="A soft mask, as an MRC map.")]
ConfidenceWeights = Annotated[bool, Option(help="Weight particles by rlnParticleFigureOfMerit.")]
Box = Annotated[int | None, Option(help="Resample the images to this many pixels.")]
Seed = Annotated[int, Option(min=0, help="For everything random.")]
Threads = Annotated[
    int | None, Option(min=1, max=1024, help="By default, every core that is available.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing outputs.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Root = Annotated[
    Path | None, Option(help="The folder where stack paths start.", rich_help_panel=_READING)
]
Contrast = Annotated[
    Literal["auto", "bright", "dark"],
    Option(help="How protein looks in the stacks.", rich_help_panel=_READING),
]


def _stated(flag: str, what: str) -> Any:
    return Option(flag, help=f"Supply or replace the {what}.", rich_help_panel=_READING)


def _reading_options(
    root: Root = None,
    pixel_size_angstrom: Annotated[
        float | None, _stated("--pixel-size", "pixel size, in Å")
    ] = None,
    voltage_kv: Annotated[float | None, _stated("--voltage", "voltage, in kV")] = None,
    cs_mm: Annotated[float | None, _stated("--cs", "spherical aberration, in mm")] = None,
    amplitude_contrast: Annotated[
        float | None, _stated("--amplitude-contrast", "amplitude contrast")
    ] = None,
    contrast: Contrast = "auto",
    passthrough: Annotated[
        Path | None, Option(help="The passthrough file of a .cs.", rich_help_panel=_READING)
    ] = None,
) -> None:
    """The keywords of `read_particles`, as options."""


def opens_particles(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the reading options, and hand it its `particles` opened with them."""
    reading = inspect.signature(_reading_options).parameters
    parameters = [*inspect.signature(command).parameters.values(), *reading.values()]

    @functools.wraps(command)
    def wrapper(particles: Path, **values: Any) -> None:
        keywords = {name: values.pop(name) for name in reading}
        command(particles=cryorient.read_particles(particles, **keywords), **values)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper
