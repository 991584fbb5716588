"""`abinitio` and `symmetry`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import cryorient
from cryorient.cli import options, printing
from cryorient.cli.options import Json, Overwrite, Seed, Threads, opens_particles
from cryorient.cli.printing import Lines, Result

app = Typer()


@app.command()
@opens_particles
def abinitio(
    particles: options.ParticlesPath,
    output: Annotated[Path, Option("--output", "-o", metavar="MAP.mrc", help="The map to write.")],
    symmetry: Annotated[str, Option(metavar="G", help="Cn, Dn, T, O, I or I1 to I4.")] = "C1",
    box: Annotated[int | None, Option(help="Of the map. By default that of the images.")] = None,
    seed: Seed = 0,
    threads: Threads = None,
    device: options.Device = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Make a low-resolution map from particles with no poses."""
    result = cryorient.abinitio(
        particles,
        output,
        symmetry=symmetry,
        box=box,
        seed=seed,
        threads=threads,
        device=device,
        overwrite=overwrite,
    )
    printing.show(result.to_dict(), _first_map_lines, json, output)


@app.command()
@options.reads_particles
def symmetry(
    source: Annotated[
        Path,
        Argument(metavar="PARTICLES_OR_MAP", help="Particles, or a map in any orientation."),
    ],
    output: options.OutputFolder,
    half_maps: Annotated[
        tuple[Path, Path] | None,
        Option(metavar="A.mrc B.mrc", help="Of a map, to tell its noise from asymmetry."),
    ] = None,
    seed: Seed = 0,
    threads: Threads = None,
    device: options.Device = None,
    overwrite: Overwrite = False,
    json: Json = False,
    **reading: Any,
) -> None:
    """Name the point group, or say that the data cannot tell."""
    from cryorient.maps.volume import holds_a_map  # `--help` must not wait for NumPy

    result = cryorient.find_symmetry(
        source if holds_a_map(source) else cryorient.read_particles(source, **reading),
        output,
        half_maps=half_maps,
        pixel_size_angstrom=reading["pixel_size_angstrom"],
        seed=seed,
        threads=threads,
        device=device,
        overwrite=overwrite,
    )
    printing.show(result.to_dict(), _symmetry_lines, json, output / "report.html")


def _first_map_lines(result: Result) -> Lines:
    yield "Particles used", f"{result['particles']:,}"
    yield from printing.grid(result)
    yield "Fitted to", f"{result['resolution_angstrom']:.1f} Å"
    yield "Reproduced", "by an independent run" if result["reproduced"] else "no: it may be wrong"


def _symmetry_lines(result: Result) -> Lines:
    yield "Group", result["group"] or "cannot tell"
    yield "Why", result["reason"]
    if resolution := result["resolution_angstrom"]:
        yield "Tested to", f"{resolution:.1f} Å"
    if pseudo := result["pseudo_symmetry"]:
        yield "Pseudo-symmetry", f"{pseudo}, at lower resolution only"
    if fraction := result["asymmetric_share"]:
        yield (
            "Asymmetric share",
            f"{fraction:.0%} of the particles, in a state that breaks the group",
        )
