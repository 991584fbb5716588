"""The subcommands. `cryorient.name` imports a job's code only when that job runs."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

import cryorient
from cryorient.cli import options, printing
from cryorient.cli.options import Json, Overwrite, Seed, Threads, opens_particles

app = Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cryorient {cryorient.__version__}")
        raise Exit


@app.callback()
def _program(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Pose prediction, scoring and class averaging for single-particle cryo-EM."""


@app.command()
def demo(
    output: options.OutputFolder = Path("cryorient-demo"),
    seed: Seed = 0,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Simulate a molecule, then classify, train, predict and evaluate it, with reports."""
    result = cryorient.demo(output, seed=seed, threads=threads, overwrite=overwrite)
    printing.show(result.to_dict(), printing.evaluation, json, output / "report.html")


@app.command()
@opens_particles
def inspect(particles: options.ParticlesPath, threads: Threads = None, json: Json = False) -> None:
    """Show counts, optics, the contrast sign, and what is missing or damaged."""
    printing.show(
        cryorient.inspect(particles, threads=threads).to_dict(), printing.inspection, json
    )


@app.command()
def simulate(
    output: options.OutputFolder,
    source: Annotated[
        Path | None,
        Argument(
            metavar="[MAP_OR_MODEL]",
            help="An MRC map, or a PDB or mmCIF model. By default a molecule is made up.",
        ),
    ] = None,
    symmetry: Annotated[
        str, Option(metavar="G", help="The point group to generate, or that the source has.")
    ] = "C1",
    particles: Annotated[int, Option(help="In each half.")] = 2000,
    box: Annotated[int | None, Option(help="Of the images, in pixels.")] = None,
    pixel_size: Annotated[
        float | None, Option(help="Of the images, and of a map that has none, in Å.")
    ] = None,
    snr: Annotated[float, Option(help="The signal's variance over the noise's.")] = 0.05,
    shift: Annotated[float, Option(help="The standard deviation of the origins, in Å.")] = 3.0,
    ctf: Annotated[bool, Option(help="Apply a CTF.")] = True,
    seed: Seed = 0,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write a CESPED entry with known poses."""
    entry = cryorient.simulate(
        source,
        output,
        symmetry=symmetry,
        particles_per_half=particles,
        box=box,
        pixel_size_angstrom=pixel_size,
        snr=snr,
        shift_sd_angstrom=shift,
        ctf=ctf,
        seed=seed,
        threads=threads,
        overwrite=overwrite,
    )
    printing.show(entry.to_dict(), printing.entry, json, output)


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
    printing.show(estimator.to_dict(), printing.model, json, output)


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
    printing.show(predicted.poses.to_dict(), printing.prediction, json, output)


@app.command()
@opens_particles
def reconstruct(
    particles: options.ParticlesPath,
    output: Annotated[Path, Option("--output", "-o", metavar="MAP.mrc", help="The map to write.")],
    symmetry: options.Symmetry = None,
    halves: Annotated[
        bool, Option("--halves", help="Also write both half maps and their FSC.")
    ] = False,
    confidence_weights: options.ConfidenceWeights = False,
    box: options.Box = None,
    seed: Seed = 0,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Make the map of particles with poses, by RELION 4's method."""
    result = cryorient.reconstruct(
        particles,
        output,
        symmetry=symmetry,
        halves=halves,
        confidence_weights=confidence_weights,
        box=box,
        seed=seed,
        threads=threads,
        overwrite=overwrite,
    )
    printing.show(result.to_dict(), printing.reconstruction, json, output)


@app.command()
@opens_particles
def classify(
    particles: options.ParticlesPath,
    output: options.OutputFolder,
    method: Annotated[
        Literal["vdm", "kmeans"], Option(help="Vector diffusion maps, or K-means alone.")
    ] = "vdm",
    neighbours: Annotated[
        int | None, Option(metavar="K", help="For each image. By default up to 40.")
    ] = None,
    classes: Annotated[int | None, Option(metavar="N", help="By default up to 36.")] = None,
    all_averages: Annotated[
        bool, Option("--all-averages", help="Also write a denoised average for every image.")
    ] = False,
    symmetry: Annotated[
        str | None,
        Option(metavar="G", help="Only for the report's comparison with the input's poses."),
    ] = None,
    seed: Seed = 0,
    threads: Threads = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Centre particles and average those of one view, with no reference."""
    result = cryorient.classify(
        particles,
        output,
        method=method,
        neighbours=neighbours,
        classes=classes,
        all_averages=all_averages,
        symmetry=symmetry,
        seed=seed,
        threads=threads,
        overwrite=overwrite,
    )
    printing.show(result.to_dict(), printing.classification, json, output / "report.html")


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


@app.command()
def fsc(
    first: Annotated[Path, Argument(metavar="A.mrc")],
    second: Annotated[Path, Argument(metavar="B.mrc")],
    mask: options.Mask = None,
    pixel_size: Annotated[
        float | None, Option(help="Supply or replace the maps' pixel size, in Å.")
    ] = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Compare two maps: correlation, FSC curve and resolutions."""
    comparison = cryorient.fsc(
        first, second, mask=mask, pixel_size_angstrom=pixel_size, threads=threads
    )
    printing.show(comparison.to_dict(), printing.map_comparison, json)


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
