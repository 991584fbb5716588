"""`evaluate`, `benchmark` and `benchmark_entries`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cryorient.arrays import PathArg
from cryorient.cesped.comparison import Comparison, summary_row
from cryorient.cesped.entry import Entry, as_entry
from cryorient.cesped.evaluation import Evaluation, evaluate_predictions
from cryorient.compute.cluster import Scheduler
from cryorient.compute.resources import running_on
from cryorient.errors import InputError
from cryorient.io.outputs import check_targets, files_in, staged, write_json
from cryorient.particles import Particles
from cryorient.particles.reading import as_particles
from cryorient.poses.estimator import StoredEstimator
from cryorient.poses.methods import Method, is_network, new_estimator
from cryorient.poses.scoring import PredictionType, check_prediction_type
from cryorient.workflows.poses import add_checkpoint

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
COMPARISON_FILES = ("report.html", "summary.json")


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
    device: str | None = None,
    scheduler: Scheduler | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Score predictions for both halves of an entry, and write the metrics, maps and report.

    Args:
        prediction_type: SO3 borrows the true origins for the predicted maps, and S2 also psi.
        confidence_weights: weight particles by `rlnParticleFigureOfMerit`, where a table has it.
        box: resample the images to this many pixels.
    """
    with running_on(threads, device, scheduler):
        entry, given = as_entry(entry), (half0, half1)
        inputs = [*entry.files, *(p.path if isinstance(p, Particles) else Path(p) for p in given)]
        predictions = map(as_particles, given)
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
    method: Method = "likelihood",
    prediction_type: PredictionType | None = None,
    confidence_weights: bool = True,
    box: int | None = None,
    links: Mapping[str, str] | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | None = None,
    scheduler: Scheduler | None = None,
    overwrite: bool = False,
    **network_options: Any,
) -> Evaluation:
    """Train on each half, predict the other, and evaluate. The options are those of each step.

    `model_h.safetensors` is trained on half h, and `predictions_h.star` holds half h's particles.
    `links` are titles and addresses of other pages for the report to point to. The default
    `prediction_type` is SO3 for networks and functions, which find no origins, and else SO3xR2.
    """
    with running_on(threads, device, scheduler):
        entry = as_entry(entry)
        options = {**network_options, "device": device}
        pair = [new_estimator(method, entry.symmetry, box, seed, options) for _ in (0, 1)]
        kind = prediction_type or str(getattr(pair[0], "prediction_type", "SO3xR2"))
        check_prediction_type(kind)
        if is_network(pair[0]):
            _require_one_run(pair[0])
        stored = isinstance(pair[0], StoredEstimator)
        targets = files_in(output, BENCHMARK_FILES if stored else BENCHMARK_FILES[2:])
        checkpoints = list(map(add_checkpoint, pair, targets))
        with staged(targets, overwrite=overwrite, inputs=entry.files) as drafts:
            predictions = {}
            for trained, other in ((0, 1), (1, 0)):
                log.info("Training on half %d to predict half %d", trained, other)
                estimator = pair.pop(0)
                estimator.fit(entry.halves[trained])
                poses = estimator.predict(entry.halves[other])
                predictions[other] = entry.halves[other].with_poses(poses)
                if drafts and stored:
                    estimator.write(drafts[trained])
                if drafts:
                    predictions[other].write(drafts[2 * stored + other])
            # A network needs only PyTorch to use a GPU, which is not enough for back-projection.
            with running_on(device="auto" if is_network(estimator) and device == "cuda" else None):
                evaluation = evaluate_predictions(
                    entry,
                    [predictions[0], predictions[1]],
                    kind,
                    confidence_weights=confidence_weights,
                    box=None if is_network(estimator) else box,
                )
            if drafts:
                _write_evaluation(evaluation, drafts[-len(EVALUATION_FILES) :], links)
        for checkpoint in filter(None, checkpoints):
            checkpoint.unlink(missing_ok=True)
    return evaluation


def benchmark_entries(
    entries: Sequence[Entry | PathArg],
    output: PathArg | None = None,
    *,
    method: Method = "likelihood",
    overwrite: bool = False,
    **options: Any,
) -> Comparison:
    """Run `benchmark` on each entry, in a folder of its name, and set the results in one table."""
    opened = {entry.name: entry for entry in map(as_entry, entries)}
    if len(opened) < len(entries):
        raise InputError("two of the entries' folders have the same name; rename or link one")
    folders = {name: output and Path(output, name) for name in opened}
    for folder in folders.values():
        check_targets(files_in(folder, BENCHMARK_FILES), overwrite)
    with staged(files_in(output, COMPARISON_FILES), overwrite=overwrite) as drafts:
        rows = []
        for name, entry in opened.items():
            log.info("Entry %s", name)
            result = benchmark(entry, folders[name], method=method, overwrite=overwrite, **options)
            rows.append(summary_row(name, result))
        label = getattr(method, "__name__", type(method).__name__)
        comparison = Comparison(method if isinstance(method, str) else label, rows)
        if drafts:
            from cryorient.report.evaluation import comparison_report

            drafts[0].write_text(comparison_report(comparison), encoding="utf-8", errors="replace")
            write_json(drafts[1], comparison.to_dict())
    return comparison


def _require_one_run(network: Any) -> None:
    if network.hardware.devices * network.hardware.nodes > 1:
        raise InputError(
            "benchmark trains on one device; for several, run train and predict, then evaluate"
        )
    if network.checkpoint is not None:
        raise InputError("benchmark keeps a checkpoint for each half; give the estimator none")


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
