"""`train`, `predict`, `refine` and `score`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import cryorient
from cryorient.cli import options, printing
from cryorient.cli.options import Json, Overwrite, Seed, Threads, opens_particles
from cryorient.cli.printing import Lines, Result

app = Typer()


@app.command()
@opens_particles
def train(
    particles: options.ParticlesPath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")
    ],
    symmetry: options.Symmetry = None,
    method: options.Method = "likelihood",
    box: options.Box = None,
    seed: Seed = 0,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Learn a model from particles with poses."""
    estimator = cryorient.train(
        particles,
        output,
        symmetry=symmetry,
        method=method,
        box=box,
        seed=seed,
        threads=threads,
        overwrite=overwrite,
    )
    printing.show(estimator.to_dict(), _model_lines, json, output)


@app.command()
@opens_particles
def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="From `train`.")],
    particles: options.ParticlesPath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="POSES", help="A .star, or for .cs input a .cs.")
    ],
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Give each particle angles, an origin and a confidence."""
    predicted = cryorient.predict(model, particles, output, threads=threads, overwrite=overwrite)
    printing.show(predicted.poses.to_dict(), _prediction_lines, json, output)


@app.command()
@opens_particles
def refine(
    model: Annotated[Path, Argument(metavar="MODEL", help="A likelihood model from `train`.")],
    particles: Annotated[
        Path, Argument(metavar="POSES", help="A .star or .cs with angles from any source.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="REFINED", help="A .star, or for .cs input a .cs.")
    ],
    range_degrees: Annotated[
        float, Option("--range", help="How far from each rotation to search, in degrees.")
    ] = 15.0,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Polish poses locally, and find their origins."""
    refined = cryorient.refine(
        model, particles, output, range_degrees=range_degrees, threads=threads, overwrite=overwrite
    )
    printing.show(refined.poses.to_dict(), _prediction_lines, json, output)


@app.command()
def score(
    predicted: Annotated[Path, Argument(metavar="PREDICTED", help="A .star or .cs with poses.")],
    truth: Annotated[
        Path, Argument(metavar="TRUTH", help="The same particles with their true poses.")
    ],
    symmetry: options.Symmetry = None,
    prediction_type: options.Type = "SO3xR2",
    pixel_size: Annotated[
        float | None, Option(help="In Å, for origins in pixels in a file that has none.")
    ] = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Measure angular and shift errors. It needs no images."""
    first, second = (
        cryorient.read_particles(path, pixel_size_angstrom=pixel_size)
        for path in (predicted, truth)
    )
    errors = cryorient.score(
        first, second, symmetry=symmetry, prediction_type=prediction_type, threads=threads
    )
    printing.show(errors.to_dict(), printing.pose_errors, json)


def _model_lines(result: Result) -> Lines:
    yield "Method", result["method"]
    yield from printing.grid(result)
    yield "Reference", f"{result['reference_resolution_angstrom']:.1f} Å at masked FSC 0.143"
    yield "Origins", f"searched within {result['origin_range_angstrom']:.1f} Å"


def _prediction_lines(result: Result) -> Lines:
    yield "Particles", f"{result['particles']:,}"
    yield "Mean confidence", f"{result['mean_confidence']:.3f}"
    yield "Aligned to", f"{result['aligned_resolution_angstrom']:.1f} Å"
