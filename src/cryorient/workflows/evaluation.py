"""`evaluate` and `benchmark`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from cryorient.arrays import PathArg
from cryorient.cesped.entry import Entry, as_entry
from cryorient.cesped.evaluation import Evaluation, evaluate_predictions
from cryorient.compute.outputs import files_in, staged, write_json
from cryorient.compute.threads import use_threads
from cryorient.particles import Particles
from cryorient.particles.reading import as_particles
from cryorient.poses.methods import estimator_class
from cryorient.poses.scoring import PredictionType, check_prediction_type

log = logging.getLogger(__name__)

EVALUATION_FILES = (
    *(f"map_{kind}{half}.mrc" for kind in ("true", "predicted") for half in ("_0", "_1", "")),
    "report.html",
    "metrics.json",
)
BENCHMARK_FILES = (
    *("model_0.safetensors", "model_1.safetensors", "predictions_0.star", "predictions_1.star"),
    *EVALUATION_FILES,
)


def evaluate(
    entry: Entry | PathArg,
    half0: Particles | PathArg,
    half1: Particles | PathArg,
    output: PathArg | None = None,
    *,
    prediction_type: PredictionType = "SO3xR2",
    confidence_weights: bool = True,
    box: int | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Score predictions for both halves of an entry, and write the metrics, maps and report.

    Args:
        prediction_type: SO3 borrows the true origins for the predicted maps, and S2 also psi.
        confidence_weights: weight particles by `rlnParticleFigureOfMerit`, where a table has it.
        box: resample the images to this many pixels.
    """
    with use_threads(threads):
        entry, predictions = as_entry(entry), [as_particles(half0), as_particles(half1)]
        inputs = [*entry.files, *(prediction.path for prediction in predictions)]
        with staged(
            files_in(output, EVALUATION_FILES), overwrite=overwrite, inputs=inputs
        ) as drafts:
            evaluation = evaluate_predictions(
                entry, predictions, prediction_type, confidence_weights=confidence_weights, box=box
            )
            if drafts:
                _write_evaluation(evaluation, drafts)
    return evaluation


def benchmark(
    entry: Entry | PathArg,
    output: PathArg | None = None,
    *,
    method: str = "likelihood",
    prediction_type: PredictionType = "SO3xR2",
    confidence_weights: bool = True,
    box: int | None = None,
    links: Mapping[str, str] | None = None,
    seed: int = 0,
    threads: int | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Train on each half, predict the other, and evaluate. The options are those of each step.

    `model_h.safetensors` is trained on half h, and `predictions_h.star` holds half h's particles.
    `links` are titles and addresses of other pages for the report to point to.
    """
    check_prediction_type(prediction_type)
    with use_threads(threads):
        entry = as_entry(entry)
        with staged(
            files_in(output, BENCHMARK_FILES), overwrite=overwrite, inputs=entry.files
        ) as drafts:
            predictions = {}
            for trained, other in ((0, 1), (1, 0)):
                log.info("Training on half %d to predict half %d", trained, other)
                estimator = estimator_class(method)(entry.symmetry, box=box, seed=seed)
                poses = estimator.fit(entry.halves[trained]).predict(entry.halves[other])
                predictions[other] = entry.halves[other].with_poses(poses)
                if drafts:
                    estimator.write(drafts[trained])
                    predictions[other].write(drafts[2 + other])
            evaluation = evaluate_predictions(
                entry,
                [predictions[0], predictions[1]],
                prediction_type,
                confidence_weights=confidence_weights,
                box=box,
            )
            if drafts:
                _write_evaluation(evaluation, drafts[-len(EVALUATION_FILES) :], links)
    return evaluation


def _write_evaluation(
    evaluation: Evaluation, paths: Sequence[Path], links: Mapping[str, str] | None = None
) -> None:
    from cryorient.report.evaluation import evaluation_report  # Matplotlib is slow to import

    *map_paths, report, metrics = paths
    pairs = (evaluation.true_maps, evaluation.predicted_maps)
    maps = (one for pair in pairs for one in (pair.first, pair.second, pair.mean))
    for path, one in zip(map_paths, maps, strict=True):
        one.write(path)
    report.write_text(
        evaluation_report(evaluation, links or {}), encoding="utf-8", errors="replace"
    )
    write_json(metrics, evaluation.to_dict())
