"""`screen`."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

from cryorient.arrays import PathArg
from cryorient.compute.cluster import Scheduler
from cryorient.compute.resources import running_on
from cryorient.errors import InputError
from cryorient.io.outputs import check_targets, files_in, remove_drafts, staged, write_json
from cryorient.particles import Particles, read_particles
from cryorient.poses.likelihood import LikelihoodEstimator
from cryorient.report.screening import draw_overview, screening_report
from cryorient.screening import records
from cryorient.screening.arrivals import arrivals, stamp_of
from cryorient.screening.data_set import NoMatchError, screen_particles
from cryorient.screening.records import RESULT_FILE, SETTINGS_FILE, Row
from cryorient.screening.reference import Reference

log = logging.getLogger(__name__)

REFERENCE_FILES = ("reference.mrc", "mask.mrc", SETTINGS_FILE)
SUMMARY_FILES = ("summary.csv", "report.html", "summary.json")
OVERVIEW_FILE, JUNK_FILE = "overview.png", "junk.star"
DATA_SET_FILES = (
    *("map.mrc", "difference.mrc", "half1.mrc", "half2.mrc"),
    *("particles.star", OVERVIEW_FILE, RESULT_FILE),
)


def screen(
    model: LikelihoodEstimator | PathArg,
    data_sets: Sequence[PathArg] | PathArg,
    output: PathArg,
    *,
    watch: PathArg | None = None,
    settle_seconds: float = 10.0,
    idle_seconds: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | None = None,
    scheduler: Scheduler | None = None,
    overwrite: bool = False,
    **reading: Any,
) -> list[Row]:
    """Map each data set of the model's molecule, and compare it with the model's.

    Returns the rows of `summary.json`. A data set that fails has its cause there, and does not stop
    the rest. A rerun keeps what is finished.

    Args:
        watch: a folder whose data sets are taken as they arrive, until Ctrl-C.
        settle_seconds: for how long a watched data set's files must not have changed.
        idle_seconds: stop watching after so long with no change.
        overwrite: redo every data set, even if it was screened with another model.
        reading: the keywords of `read_particles`, for every data set.
    """
    paths = list(map(Path, [data_sets] if isinstance(data_sets, str | PathLike) else data_sets))
    if not paths and watch is None:
        raise InputError("name the data sets to screen, or a folder to --watch")
    if watch is not None and not Path(watch).is_dir():
        raise InputError(f"{watch}: --watch must be a folder")
    if watch is not None and Path(watch).resolve().is_relative_to(Path(output).resolve()):
        raise InputError(f"{watch}: the watched folder must not be, or lie in, the output folder")
    if not settle_seconds > 0 or not (idle_seconds is None or idle_seconds >= 0):
        raise InputError("--settle must be positive, and --idle zero or more")
    with running_on(threads, device, scheduler):
        job = _Screen(model, Path(output), seed, overwrite, reading)
        job.start(paths)
        job.run(paths)
        if watch is not None:
            log.info("Watching %s; Ctrl-C ends the screen", watch)
            with suppress(KeyboardInterrupt):
                arriving = arrivals(Path(watch), job.output, job.read, settle_seconds, idle_seconds)
                job.run(arriving, replacing=True)
    return job.rows


class _Screen:
    """One run over an output folder."""

    def __init__(
        self,
        model: LikelihoodEstimator | PathArg,
        output: Path,
        seed: int,
        overwrite: bool,
        reading: dict[str, Any],
    ) -> None:
        if isinstance(model, LikelihoodEstimator):
            self.estimator, self.model_files = model, []
        else:
            self.estimator, self.model_files = LikelihoodEstimator.load(model), [Path(model)]
        self.output, self.seed, self.overwrite = output, seed, overwrite
        self.read: Callable[[Path], Particles] = partial(read_particles, **reading)
        self.stated = {
            name: value for name, value in reading.items() if value not in (None, "auto")
        }
        self.rows: list[Row] = []

    @cached_property
    def reference(self) -> Reference:
        return Reference.of(self.estimator.model_)

    @cached_property
    def fingerprint(self) -> str:
        settings, arrays = self.estimator.to_stored()
        hashes = {
            name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in arrays.items()
        }
        return records.digest([settings, hashes])

    def start(self, paths: list[Path]) -> None:
        """Write the reference, unless this folder holds a screen with the same model."""
        targets, inputs = files_in(self.output, REFERENCE_FILES), [*self.model_files, *paths]
        earlier = None if self.overwrite else records.read_record(targets[-1])
        if earlier and earlier["fingerprint"] != self.fingerprint:
            raise InputError(
                f"{self.output}: holds a screen with another model; pass --overwrite to replace it"
            )
        may_replace = self.overwrite or earlier is not None
        check_targets(files_in(self.output, SUMMARY_FILES), may_replace, inputs)
        remove_drafts(files_in(self.output, REFERENCE_FILES + SUMMARY_FILES))
        if not earlier:
            with staged(targets, overwrite=self.overwrite, inputs=inputs) as drafts:
                halves = self.reference.halves
                halves.sharpened(halves.b_factor_angstrom2).write(drafts[0])
                halves.mask.write(drafts[1])
                settings = {
                    "format_version": records.FORMAT_VERSION,
                    "fingerprint": self.fingerprint,
                }
                write_json(drafts[2], settings | {"b_factor_angstrom2": halves.b_factor_angstrom2})

    def run(self, paths: Iterable[Path], replacing: bool = False) -> None:
        """With `replacing`, a data set that comes again has grown, and is screened afresh."""
        for path in paths:
            folder = records.folder_name(path)
            again = [n for n, row in enumerate(self.rows) if replacing and row["folder"] == folder]
            row = records.BLANK_ROW | self._attempt(path, self.output / folder, bool(again))
            row |= {"input": str(path), "folder": folder}
            log.info("%s: %s", path, ": ".join(filter(None, [row["status"], row["cause"]])))
            for number in again:
                self.rows[number] = row
            self.rows += [] if again else [row]
            self._write_summary()
        if not self.rows:
            self._write_summary()

    def _attempt(self, path: Path, folder: Path, has_grown: bool) -> Row:
        try:
            return self._screen(self.read(path), folder, self.overwrite or has_grown)
        except Exception as error:  # whatever it is, the other data sets must go on
            cause = str(error) if isinstance(error, InputError | OSError) else repr(error)
            return {"cause": cause.removeprefix(f"{path}: ")}

    def _screen(self, particles: Particles, folder: Path, overwrite: bool) -> Row:
        sources = [self.fingerprint, self.seed, self.stated, stamp_of(particles.files)]
        fingerprint, targets = records.digest(sources), files_in(folder, DATA_SET_FILES)
        if earlier := None if overwrite else records.read_record(targets[-1]):
            if earlier["fingerprint"] != fingerprint:
                raise InputError(
                    f"{folder}: holds the result of other files or options; "
                    "delete it, or pass --overwrite"
                )
            return {name: earlier[name] for name in records.BLANK_ROW if name in earlier}
        junk = folder / JUNK_FILE
        check_targets([junk, *targets], True, particles.files)
        remove_drafts([junk, *targets])
        row: Row = {"format_version": records.FORMAT_VERSION, "particles": len(particles)}
        try:
            result = screen_particles(self.reference, particles, self.seed)
        except NoMatchError as cause:
            row |= {"status": "no-match", "cause": str(cause)}
            for stale in (*targets[::-1], junk):
                stale.unlink(missing_ok=True)
            with staged(targets[-1:], overwrite=True) as (draft,):
                write_json(draft, row | {"fingerprint": fingerprint})
            return row
        row |= {"status": "ok"} | result.to_dict()
        with staged(targets, overwrite=True) as drafts:
            maps = (result.sharpened, result.difference, result.halves.first, result.halves.second)
            for density, draft in zip(maps, drafts, strict=False):
                density.write(draft)
            result.kept.write(drafts[-3])
            if result.junk:
                result.junk.save(junk, overwrite=True)
            else:
                junk.unlink(missing_ok=True)
            draw_overview(result, drafts[-2])
            fsc = result.halves.fsc
            curve = {"frequency_per_angstrom": fsc.frequencies.tolist(), "fsc": fsc.values.tolist()}
            write_json(drafts[-1], row | curve | {"fingerprint": fingerprint})
        return row

    def _write_summary(self) -> None:
        with staged(files_in(self.output, SUMMARY_FILES), overwrite=True) as (table, page, summary):
            records.write_csv(table, self.rows)
            report = screening_report(self.rows, self.estimator.to_dict(), OVERVIEW_FILE)
            page.write_text(report, encoding="utf-8", errors="replace")
            write_json(summary, self.rows)
