"""`train`, `predict`, `refine`, `distribution` and `score`."""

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
@options.trains_networks
def train(
    particles: options.ParticlesPath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")
    ],
    symmetry: options.Symmetry = None,
    force_symmetry: options.ForceSymmetry = False,
    classes: Annotated[
        bool, Option("--classes", help="Also learn the states that rlnClassNumber names.")
    ] = False,
    method: options.Method = "likelihood",
    reference: Annotated[
        Path | None,
        Option(metavar="MAP", help="A rough map to find poses by, for particles that have none."),
    ] = None,
    box: options.Box = None,
    seed: Seed = 0,
    threads: Threads = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    overwrite: Overwrite = False,
    json: Json = False,
    devices: Annotated[int | None, options.for_networks(help="GPUs to use on each node.")] = None,
    nodes: Annotated[int | None, options.for_networks(help="Machines to train on.")] = None,
    **network_options: Any,
) -> None:
    """Learn a model from particles with poses."""
    estimator = cryorient.train(
        particles,
        output,
        symmetry=symmetry,
        force_symmetry=force_symmetry,
        classes=classes,
        method=method,
        reference=reference,
        box=box,
        seed=seed,
        threads=threads,
        device=device,
        scheduler=scheduler,
        overwrite=overwrite,
        devices=devices,
        nodes=nodes,
        **network_options,
    )
    if getattr(estimator, "is_first_process_", True):
        printing.show(estimator.to_dict(), _model_lines, json, output)


@app.command()
@opens_particles
def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="From `train`.")],
    particles: options.ParticlesPath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="POSES", help="A .star, or for .cs input a .cs.")
    ],
    precision: options.Precision = None,
    threads: Threads = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Give each particle angles, an origin and a confidence."""
    predicted = cryorient.predict(
        model,
        particles,
        output,
        precision=precision,
        threads=threads,
        device=device,
        scheduler=scheduler,
        overwrite=overwrite,
    )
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
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Polish poses locally, and find their origins."""
    refined = cryorient.refine(
        model,
        particles,
        output,
        range_degrees=range_degrees,
        threads=threads,
        device=device,
        scheduler=scheduler,
        overwrite=overwrite,
    )
    printing.show(refined.poses.to_dict(), _prediction_lines, json, output)


@app.command()
@opens_particles
def distribution(
    model: Annotated[Path, Argument(metavar="MODEL", help="From `train`.")],
    particles: options.ParticlesPath,
    output: options.OutputFolder,
    first: Annotated[int, Option(help="How many particles, from the top of the table.")] = 6,
    top: Annotated[int, Option(help="How many rotations to keep for each.")] = 5,
    order: Annotated[int, Option(help="Of the grid: 3 has steps of 7.5°, and 4 of 3.75°.")] = 3,
    threads: Threads = None,
    device: options.Device = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Plot some particles' probabilities over all rotations, and list the likeliest."""
    found = cryorient.distribution(
        model,
        particles,
        output,
        first=first,
        top=top,
        order=order,
        threads=threads,
        device=device,
        overwrite=overwrite,
    )
    printing.show(found.to_dict(), _distribution_lines, json, output)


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
    if "parameters" in result:
        epochs = len(result["validation_wmane_by_epoch"])
        yield "Parameters", f"{result['parameters']:,}"
        yield (
            "Validation",
            f"wMAnE {result['validation_wmane_degrees']:.2f}°, best of {epochs} epochs",
        )
        return
    yield "Reference", f"{result['reference_resolution_angstrom']:.1f} Å at masked FSC 0.143"
    yield from printing.sampling(result)
    yield "Origins", f"searched within {result['origin_range_angstrom']:.1f} Å"
    if classes := result.get("classes"):
        yield "Classes", ", ".join(f"{own['number']} ({own['share']:.0%})" for own in classes)


def _prediction_lines(result: Result) -> Lines:
    yield "Particles", f"{result['particles']:,}"
    if result["status"] == "no-match":
        yield "No match", "these images do not show the model's molecule"
    if result["status"] == "undecided":
        yield "Undecided", "these images are too few or too faint to tell"
    yield "Mean confidence", f"{result['mean_confidence']:.3f}"
    if (aligned := result["aligned_resolution_angstrom"]) is None:
        yield "Origins", "zero: a network finds none, and `refine` does"
    else:
        yield "Aligned to", f"{aligned:.1f} Å"


def _distribution_lines(result: Result) -> Lines:
    yield "Particles", f"{result['particles']:,}"
    yield "Rotations", f"{result['rotations']:,}"
