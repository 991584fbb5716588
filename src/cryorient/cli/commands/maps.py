"""`reconstruct`, `postprocess`, `align` and `fsc`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import cryorient
from cryorient.cli import options, printing
from cryorient.cli.options import Json, Overwrite, Seed, Threads, opens_particles
from cryorient.cli.printing import Lines, Result

app = Typer()

PixelSize = Annotated[float | None, Option(help="Supply or replace the maps' pixel size, in Å.")]


@app.command()
@opens_particles
def reconstruct(
    particles: options.ParticlesPath,
    output: Annotated[Path, Option("--output", "-o", metavar="MAP.mrc", help="The map to write.")],
    symmetry: options.Symmetry = None,
    force_symmetry: options.ForceSymmetry = False,
    halves: Annotated[
        bool, Option("--halves", help="Also write both half maps and their FSC.")
    ] = False,
    confidence_weights: options.ConfidenceWeights = False,
    box: options.Box = None,
    seed: Seed = 0,
    threads: Threads = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Make the map of particles with poses, by RELION 4's method."""
    result = cryorient.reconstruct(
        particles,
        output,
        symmetry=symmetry,
        force_symmetry=force_symmetry,
        halves=halves,
        confidence_weights=confidence_weights,
        box=box,
        seed=seed,
        threads=threads,
        device=device,
        scheduler=scheduler,
        overwrite=overwrite,
    )
    printing.show(result.to_dict(), _reconstruction_lines, json, output)


@app.command()
def postprocess(
    first: Annotated[Path, Argument(metavar="HALF1.mrc")],
    second: Annotated[Path, Argument(metavar="HALF2.mrc")],
    output: options.OutputFolder,
    mask: options.Mask = None,
    symmetry: Annotated[
        str | None,
        Option(
            metavar="G", help="The group that was imposed. By default that which the maps have."
        ),
    ] = None,
    pixel_size: PixelSize = None,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """From half maps to a resolution, a sharpened map, its local resolution and its hand."""
    result = cryorient.postprocess(
        first,
        second,
        output,
        mask=mask,
        symmetry=symmetry,
        pixel_size_angstrom=pixel_size,
        threads=threads,
        overwrite=overwrite,
    )
    printing.show(result.to_dict(), postprocessing_lines, json, output)


@app.command()
def align(
    density: Annotated[Path, Argument(metavar="MAP")],
    output: Annotated[Path, Option("--output", "-o", metavar="MAP.mrc", help="The map to write.")],
    reference: Annotated[
        Path | None, Argument(metavar="[REFERENCE]", help="A map, or a PDB or mmCIF model.")
    ] = None,
    particles: Annotated[
        Path | None,
        Option(help="Move these particles' poses too, into a .star named as the output is."),
    ] = None,
    flip: Annotated[bool, Option("--flip", help="Only mirror the map, with no reference.")] = False,
    pixel_size: Annotated[
        float | None, Option(help="Supply or replace MAP's pixel size, in Å.")
    ] = None,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Put a map in the frame and hand of another map or of an atomic model."""
    result = cryorient.align(
        density,
        reference,
        output,
        particles=particles,
        flip=flip,
        pixel_size_angstrom=pixel_size,
        threads=threads,
        overwrite=overwrite,
    )
    printing.show(result.to_dict(), _alignment_lines, json, output)


@app.command()
def fsc(
    first: Annotated[Path, Argument(metavar="A.mrc")],
    second: Annotated[Path, Argument(metavar="B.mrc")],
    plot: Annotated[
        Path | None, Option("--plot", "--output", "-o", metavar="FSC.png", help="Draw the curve.")
    ] = None,
    mask: options.Mask = None,
    pixel_size: PixelSize = None,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Compare two maps: correlation, FSC curve and resolutions."""
    comparison = cryorient.fsc(
        first,
        second,
        plot=plot,
        mask=mask,
        pixel_size_angstrom=pixel_size,
        threads=threads,
        overwrite=overwrite,
    )
    printing.show(comparison.to_dict(), _map_comparison_lines, json, plot)


def postprocessing_lines(result: Result) -> Lines:
    yield "Grid", f"{result['box']} px of {result['pixel_size_angstrom']:.4g} Å"
    yield "Symmetry", result["group"]
    if (resolution := result["resolution_angstrom"]) is None:
        yield "Resolution", f"none: {result['why_no_resolution']}"
    else:
        limit = ", limited by Nyquist" * result["limited_by_nyquist"]
        yield "Resolution", f"{resolution:.2f} Å at FSC 0.143, corrected for the mask{limit}"
        yield from printing.sampling(result)
        yield "Local", "{:.1f} to {:.1f} Å".format(*result["local_range_angstrom"])
        yield "B-factor", f"{result['b_factor_angstrom2']:.0f} Å²"
    yield "Hand", f"{result['hand']}: {result['hand_evidence']['reason']}"
    if result["hand"] == "left":
        yield "Note", "The map is mirrored. `cryorient align MAP --flip` gives the right hand."
    for note in result["notes"]:
        yield "Note", note


def _alignment_lines(result: Result) -> Lines:
    yield "Grid", f"{result['box']} px of {result['pixel_size_angstrom']:.4g} Å"
    yield "Hand", "flipped" if result["mirrored"] else "kept"
    if fit := result["fit"]:
        yield "Rotation", f"{fit['angle_degrees']:.1f}°"
        yield "Shift", "{:.1f}, {:.1f}, {:.1f} Å".format(*fit["shift_angstrom"])
        yield (
            "Correlation",
            f"{fit['correlation']:.2f} out to {fit['resolution_angstrom']:.1f} Å; "
            f"{fit['other_hand_correlation']:.2f} in the other hand",
        )
    if result["particles"]:
        yield "Poses moved", f"{result['particles']:,}"
    for note in result["notes"]:
        yield "Note", note


def _reconstruction_lines(result: Result) -> Lines:
    yield "Particles", f"{result['particles']:,}"
    yield from printing.grid(result)
    if halves := result.get("halves"):
        yield from printing.resolutions(halves, "Unmasked half-map FSC")
    yield from printing.sampling(result.get("halves", {}) | dict(result))


def _map_comparison_lines(result: Result) -> Lines:
    for frequency, value in list(zip(result["frequency_per_angstrom"], result["fsc"], strict=True))[
        1:
    ]:
        yield f"{1 / frequency:7.2f} Å", f"{value:6.3f}"
    yield "PCC", f"{result['correlation']:.4f}"
    yield from printing.resolutions(result, "FSC")
    yield from printing.sampling(result)
    if result["misalignment"]:
        yield "Note", f"{result['misalignment']}; run `cryorient align A.mrc B.mrc` first"
