"""`classify3d`."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

import cryorient
from cryorient.cli import options, printing
from cryorient.cli.options import Json, Overwrite, Seed, Threads, opens_particles
from cryorient.cli.printing import Lines, Result

app = Typer()

_RESEMBLANCE = {
    "one-state": "one state: nothing varies beyond the noise",
    "states": "separate states",
    "continuous": "a continuous motion, of which any classes are stages",
    "undecided": "states or a continuous motion: the images cannot tell",
}


@app.command()
@opens_particles
def classify3d(
    particles: options.ParticlesPath,
    output: options.OutputFolder,
    classes: Annotated[
        int | None, Option(metavar="K", help="By default as many as the images support.")
    ] = None,
    mask: Annotated[
        Path | None, Option(help="Look for differences only inside this soft mask.")
    ] = None,
    symmetry: options.Symmetry = None,
    force_symmetry: options.ForceSymmetry = False,
    seed: Seed = 0,
    threads: Threads = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Sort particles by the state of the molecule, and reconstruct each state."""
    result = cryorient.classify3d(
        particles,
        output,
        classes=classes,
        mask=mask,
        symmetry=symmetry,
        force_symmetry=force_symmetry,
        seed=seed,
        threads=threads,
        device=device,
        scheduler=scheduler,
        overwrite=overwrite,
    )
    printing.show(result.to_dict(), _class_lines, json, output / "report.html")


def _class_lines(result: Result) -> Lines:
    yield "Particles", f"{result['particles']:,}, of which {result['junk']:,} are junk"
    yield "Resembles", _RESEMBLANCE[result["resembles"]]
    if (supported := result["supported_classes"]) != len(result["classes"]):
        yield "Supported", f"{supported}, by the images that were left out"
    for own in result["classes"]:
        resolution = own["resolution_angstrom"]
        text = f"{resolution:.1f} Å" if resolution else "no gold-standard resolution"
        text += ", limited by Nyquist" * own["limited_by_nyquist"]
        yield f"Class {own['number']}", f"{own['share']:.1%}, {own['symmetry']}, {text}"
