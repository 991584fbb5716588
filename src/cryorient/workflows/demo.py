"""`demo`."""

from pathlib import Path

from cryorient.arrays import PathArg
from cryorient.cesped.evaluation import Evaluation
from cryorient.compute.outputs import check_targets, files_in
from cryorient.workflows.classes import CLASS_FILES, classify
from cryorient.workflows.evaluation import BENCHMARK_FILES, benchmark
from cryorient.workflows.simulation import simulate

CLASSES_FOLDER = "classes"


def demo(
    output: PathArg, *, seed: int = 0, threads: int | None = None, overwrite: bool = False
) -> Evaluation:
    """Simulate a made-up C3 molecule in `output/entry`, benchmark it, and classify a half."""
    classes = Path(output) / CLASSES_FOLDER
    check_targets(files_in(output, BENCHMARK_FILES) + files_in(classes, CLASS_FILES), overwrite)
    entry = simulate(
        None,
        Path(output) / "entry",
        symmetry="C3",
        box=80,
        snr=0.03,
        seed=seed,
        threads=threads,
        overwrite=overwrite,
    )
    classify(entry.halves[0], classes, seed=seed, threads=threads, overwrite=overwrite)
    return benchmark(
        entry,
        output,
        links={"Class averages of these particles": f"{CLASSES_FOLDER}/report.html"},
        seed=seed,
        threads=threads,
        overwrite=overwrite,
    )
