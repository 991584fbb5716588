"""`screen`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import cryorient
from cryorient.cli import options, printing
from cryorient.cli.options import Json, Overwrite, Seed, Threads
from cryorient.cli.printing import Lines, Result

app = Typer()

COLUMNS = {
    "Data set": ("input", "{}"),
    "Status": ("status", "{}"),
    "Verdict": ("verdict", "{}"),
    "First hit": ("first_hit", "{0[sigma]:.1f} σ, {0[occupancy]:.0%} bound"),
    "Kept": ("particles_kept", "{:,}"),
    "Resolution": ("resolution_angstrom", "{:.2f} Å"),
    "Pixel": ("pixel_size_angstrom", "{:.3f} Å"),
}


@app.command()
@options.reads_particles
def screen(
    model: Annotated[Path, Argument(metavar="MODEL", help="A likelihood model from `train`.")],
    output: options.OutputFolder,
    data_sets: Annotated[
        list[Path] | None, Argument(metavar="[PARTICLES]...", help="One file for each data set.")
    ] = None,
    site: Annotated[
        str | None,
        Option(
            metavar="X,Y,Z|FILE",
            help="The only pocket to search: a point, in Å from the middle, a mask or a model.",
        ),
    ] = None,
    mask: options.Mask = None,
    watch: Annotated[
        Path | None, Option(metavar="FOLDER", help="Take its data sets as they arrive.")
    ] = None,
    settle: Annotated[
        float, Option(metavar="SECONDS", help="How long watched files must stay unchanged.")
    ] = 10.0,
    idle: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop watching after so long with no change.")
    ] = None,
    seed: Seed = 0,
    threads: Threads = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    overwrite: Overwrite = False,
    json: Json = False,
    **reading: Any,
) -> None:
    """Map many data sets of one molecule, and call each one's ligands and changes of shape."""
    rows = cryorient.screen(
        model,
        data_sets or [],
        output,
        site=site,
        mask=mask,
        watch=watch,
        settle_seconds=settle,
        idle_seconds=idle,
        seed=seed,
        threads=threads,
        device=device,
        scheduler=scheduler,
        overwrite=overwrite,
        **reading,
    )
    printing.show(rows, _summary_lines, json, output / "report.html")
    if any(row["status"] == "failed" for row in rows):
        raise Exit(1)


def _summary_lines(rows: Sequence[Result]) -> Lines:
    return printing.table(
        [{**row, "first_hit": next(iter(row["hits"]), None)} for row in rows], COLUMNS
    )
