"""`screen`."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

from cryorient.arrays import PathArg
from cryorient.compute.cluster import Scheduler
from cryorient.compute.resources import running_on
from cryorient.errors import InputError
from cryorient.io.outputs import (
    check_targets,
    files_in,
    remove_drafts,
    staged_in,
    write_json,
    write_page,
)
from cryorient.particles import Particles, read_particles
from cryorient.poses.likelihood import LikelihoodEstimator
from cryorient.report.screening import draw_overview, screening_report
from cryorient.screening import records
from cryorient.screening.arrivals import arrivals, stamp_of
from cryorient.screening.data_set import NoMapError, screen_particles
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

    Returns these data sets' rows of `summary.json`, which keeps those of other runs too. A data
    set that fails has its cause there, and does not stop the rest. A rerun keeps what is finished.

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
                job.run(arriving, watched=True)
    return job.rows


class _Screen:
    """One run over an output folder, which other runs may be using."""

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
        return records.model_fingerprint(*self.estimator.to_stored())

    def start(self, paths: list[Path]) -> None:
        """Write the reference, unless this folder holds a screen with the same model."""
        inputs = [*self.model_files, *paths]
        self._check_output(inputs)  # before the lock leaves a file there
        with records.lock(self.output, SETTINGS_FILE):
            goes_on = self._check_output(inputs)
            remove_drafts(files_in(self.output, REFERENCE_FILES + SUMMARY_FILES))
            if not goes_on:
                for stale in files_in(self.output, SUMMARY_FILES):
                    stale.unlink(missing_ok=True)
            if self.overwrite or not goes_on:
                self._write_reference()

    def run(self, paths: Iterable[Path], watched: bool = False) -> None:
        """A `watched` data set is screened afresh if its files have changed, and keeps one row."""
        for path in paths:
            folder = records.folder_name(path)
            again = [n for n, row in enumerate(self.rows) if watched and row["folder"] == folder]
            row = records.BLANK_ROW | {"input": str(path), "folder": folder}
            try:
                particles = self.read(path)
                row["stack_folder"] = records.stack_folder(particles)
                with records.lock(self.output, folder):
                    row |= self._result(particles, folder, self.overwrite and not again, watched)
            except Exception as error:  # whatever it is, the other data sets must go on
                cause = str(error) if isinstance(error, InputError | OSError) else repr(error)
                row["cause"] = cause.removeprefix(f"{path}: ")
            log.info("%s: %s", path, ": ".join(filter(None, [row["status"], row["cause"]])))
            for number in again:
                self.rows[number] = row
            self.rows += [] if again else [row]
            self._add_to_summary([row])
        if not self.rows:
            self._add_to_summary([])

    def _check_output(self, inputs: list[Path]) -> bool:
        """Refuse a folder that must not be written. True if it holds a screen with this model."""
        earlier, files = None, files_in(self.output, SUMMARY_FILES + REFERENCE_FILES)
        with suppress(InputError) if self.overwrite else nullcontext():
            earlier = records.read_record(self.output / SETTINGS_FILE)
        goes_on = earlier is not None and earlier["fingerprint"] == self.fingerprint
        if earlier and not (goes_on or self.overwrite):
            raise InputError(
                f"{self.output}: holds a screen with another model; pass --overwrite to replace it"
            )
        check_targets(files, True, inputs)
        check_targets(files_in(self.output, SUMMARY_FILES), self.overwrite or goes_on)
        return goes_on

    def _write_reference(self) -> None:
        with staged_in(self.output, REFERENCE_FILES, overwrite=self.overwrite) as drafts:
            halves = self.reference.halves
            halves.sharpened(halves.b_factor_angstrom2).write(drafts["reference.mrc"])
            halves.mask.write(drafts["mask.mrc"])
            settings = {
                "format_version": records.FORMAT_VERSION,
                "fingerprint": self.fingerprint,
                "b_factor_angstrom2": halves.b_factor_angstrom2,
            }
            write_json(drafts[SETTINGS_FILE], settings)

    def _result(self, particles: Particles, name: str, overwrite: bool, watched: bool) -> Row:
        """The stored row if that still holds, or else a new one."""
        folder, options = self.output / name, [self.fingerprint, self.seed, self.stated]
        origin = {
            "fingerprint": records.digest([*options, stamp_of(particles.files)]),
            "options_fingerprint": records.digest(options),
        }
        if earlier := None if overwrite else records.read_record(folder / RESULT_FILE):
            if earlier["fingerprint"] == origin["fingerprint"]:
                return {field: earlier[field] for field in records.BLANK_ROW if field in earlier}
            earlier_options = earlier.get("options_fingerprint")  # which 0.2.0 did not record
            if not watched or earlier_options not in (None, origin["options_fingerprint"]):
                raise InputError(
                    f"{folder}: holds the result of other files or options; "
                    "delete it, or pass --overwrite"
                )
        return self._screen(particles, folder, origin)

    def _screen(self, particles: Particles, folder: Path, origin: dict[str, str]) -> Row:
        junk, targets = folder / JUNK_FILE, files_in(folder, DATA_SET_FILES)
        check_targets([junk, *targets], True, particles.files)
        remove_drafts([junk, *targets])
        row: Row = {"format_version": records.FORMAT_VERSION, "particles": len(particles)}
        row["stack_folder"] = records.stack_folder(particles)
        try:
            result = screen_particles(self.reference, particles, self.seed)
        except NoMapError as cause:
            row |= {"status": cause.status, "cause": str(cause)}
            for stale in (*targets[::-1], junk):
                stale.unlink(missing_ok=True)
            with staged_in(folder, [RESULT_FILE], overwrite=True) as drafts:
                write_json(drafts[RESULT_FILE], row | origin)
            return row
        row |= {"status": "ok"} | result.to_dict()
        with staged_in(folder, DATA_SET_FILES, overwrite=True) as drafts:
            result.sharpened.write(drafts["map.mrc"])
            result.difference.write(drafts["difference.mrc"])
            result.halves.first.write(drafts["half1.mrc"])
            result.halves.second.write(drafts["half2.mrc"])
            result.kept.write(drafts["particles.star"])
            if result.junk:
                result.junk.save(junk, overwrite=True)
            else:
                junk.unlink(missing_ok=True)
            draw_overview(result, drafts[OVERVIEW_FILE])
            fsc = result.halves.fsc
            curve = {"frequency_per_angstrom": fsc.frequencies.tolist(), "fsc": fsc.values.tolist()}
            write_json(drafts[RESULT_FILE], row | curve | origin)
        return row

    def _add_to_summary(self, new: list[Row]) -> None:
        with (
            records.lock(self.output, SETTINGS_FILE),
            staged_in(self.output, SUMMARY_FILES, overwrite=True) as drafts,
        ):
            settings = records.read_record(self.output / SETTINGS_FILE)
            if settings and settings["fingerprint"] != self.fingerprint:
                raise InputError(f"{self.output}: a screen with another model has taken it over")
            earlier = records.read_summary(self.output / "summary.json")
            rows = list((earlier | {row["folder"]: row for row in new}).values())
            records.write_csv(drafts["summary.csv"], rows)
            report = screening_report(rows, self.estimator.to_dict(), OVERVIEW_FILE)
            write_page(drafts["report.html"], report)
            write_json(drafts["summary.json"], rows)
