"""`evaluate` and `benchmark`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

import cryorient
from cryorient.cli import options, printing
from cryorient.cli.options import Json, Overwrite, Seed, Threads

app = Typer()


@app.command()
def evaluate(
    entry: options.EntryPath,
    half0: Annotated[Path, Argument(metavar="HALF0.star", help="Predictions for half 0.")],
    half1: Annotated[Path, Argument(metavar="HALF1.star", help="Predictions for half 1.")],
    output: options.OutputFolder,
    prediction_type: options.Type = "SO3xR2",
    confidence_weights: options.ConfidenceWeights = True,
    symmetry: options.Symmetry = None,
    mask: options.Mask = None,
    box: options.Box = None,
    root: options.Root = None,
    contrast: options.Contrast = "auto",
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Score predictions for both halves of an entry, as CESPED does."""
    opened = cryorient.read_entry(entry, symmetry=symmetry, mask=mask, root=root, contrast=contrast)
    result = cryorient.evaluate(
        opened,
        half0,
        half1,
        output,
        prediction_type=prediction_type,
        confidence_weights=confidence_weights,
        box=box,
        threads=threads,
        overwrite=overwrite,
    )
    printing.show(result.to_dict(), printing.evaluation, json, output / "report.html")


@app.command()
def benchmark(
    entry: options.EntryPath,
    output: options.OutputFolder,
    method: options.Method = "likelihood",
    prediction_type: options.Type = "SO3xR2",
    confidence_weights: options.ConfidenceWeights = True,
    symmetry: options.Symmetry = None,
    mask: options.Mask = None,
    box: options.Box = None,
    root: options.Root = None,
    contrast: options.Contrast = "auto",
    seed: Seed = 0,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Train on each half of an entry, predict the other, and evaluate."""
    opened = cryorient.read_entry(entry, symmetry=symmetry, mask=mask, root=root, contrast=contrast)
    result = cryorient.benchmark(
        opened,
        output,
        method=method,
        prediction_type=prediction_type,
        confidence_weights=confidence_weights,
        box=box,
        seed=seed,
        threads=threads,
        overwrite=overwrite,
    )
    printing.show(result.to_dict(), printing.evaluation, json, output / "report.html")
