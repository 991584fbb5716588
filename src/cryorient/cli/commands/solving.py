"""`solve`."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

import cryorient
from cryorient.cli import options, printing
from cryorient.cli.commands.maps import postprocessing_lines
from cryorient.cli.options import Json, Overwrite, Seed, Threads, opens_particles
from cryorient.cli.printing import Lines, Result

app = Typer()


@app.command()
@opens_particles
def solve(
    particles: options.ParticlesPath,
    output: options.OutputFolder,
    symmetry: Annotated[
        str | None, Option(metavar="G", help="Cn, Dn, T, O, I or I1 to I4. By default it is found.")
    ] = None,
    reference: Annotated[
        Path | None,
        Option(metavar="MAP_OR_MODEL", help="To start from. By default a first map is made."),
    ] = None,
    mask: Annotated[
        Path | None, Option(help="Around a part to refine, in the reference's frame.")
    ] = None,
    box: options.Box = None,
    seed: Seed = 0,
    threads: Threads = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Go from raw picks to a sharpened map with a gold-standard resolution."""
    solution = cryorient.solve(
        particles,
        output,
        symmetry=symmetry,
        reference=reference,
        mask=mask,
        box=box,
        seed=seed,
        threads=threads,
        device=device,
        scheduler=scheduler,
        overwrite=overwrite,
    )
    printing.show(solution.to_dict(), _solution_lines, json, output / "report.html")


def _solution_lines(result: Result) -> Lines:
    yield "Particles kept", f"{result['particles_kept']:,} of {result['particles']:,}"
    yield from postprocessing_lines(result)
