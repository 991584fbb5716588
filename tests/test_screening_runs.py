"""`screen`'s output folder across runs, and files that arrive late or change."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from projects import Project

import cryorient
from cryorient.io.fingerprints import digest, stamp_of
from cryorient.screening import records
from cryorient.screening.arrivals import arrivals
from cryorient.workflows import screening

HERE = Path(__file__).parent
BRIEFLY = {"settle_seconds": 0.05, "idle_seconds": 0.1}


@pytest.fixture
def data_set(entry, tmp_path):
    def write(name, particles=200):
        (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
        return Project.from_entry(entry.folder, folder, particles).write()

    return write


def summary(out, *fields):
    rows = json.loads((out / "summary.json").read_text())
    assert len((out / "summary.csv").read_text().splitlines()) == len(rows) + 1
    return [tuple(row[field] for field in fields) for row in rows]


def test_a_later_run_keeps_the_rows_of_an_earlier_one(data_set, model, entry, tmp_path, cli):
    first, second, out = data_set("first"), data_set("second"), tmp_path / "out"
    earlier, _ = cryorient.screen(model, [first, tmp_path / "absent.star"], out)
    assert len(json.loads(cli("screen", model, second, "-o", out, "--json"))) == 1
    assert summary(out, "status", "stack_folder") == [
        ("ok", str(first.parent)),
        ("failed", None),
        ("ok", str(second.parent)),
    ]
    shutil.rmtree(out / earlier["folder"])
    cryorient.screen(model, second, out)
    assert summary(out, "status") == [("failed",), ("ok",)]
    cryorient.screen(cryorient.train(entry.halves[1]), tmp_path / "gone.star", out, overwrite=True)
    assert summary(out, "input") == [(str(tmp_path / "gone.star"),)]


def test_two_runs_at_once_keep_all_rows(data_set, model, tmp_path, monkeypatch):
    """Both are inside a data set of their own at once, and then both ask for a third."""
    *own, both = map(data_set, ("first", "second", "both"))
    out, meeting, screened = tmp_path / "out", threading.Barrier(2, timeout=60), []
    real = screening.screen_particles

    def screen_particles(reference, particles, seed):
        screened.append(particles.path)
        if particles.path in own:
            meeting.wait()
        return real(reference, particles, seed)

    monkeypatch.setattr(screening, "screen_particles", screen_particles)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda path: cryorient.screen(model, [path, both], out), own))
    assert sorted(summary(out, "input", "status")) == [(str(p), "ok") for p in (both, *own)]
    assert screened.count(both) == 1


def test_a_restarted_watch_screens_a_table_that_grew(data_set, model, tmp_path):
    inbox, out = data_set("inbox").parent, tmp_path / "out"
    cryorient.screen(model, [], out, watch=inbox, **BRIEFLY)
    data_set("inbox", 300)
    cryorient.screen(model, [], out, watch=inbox, **BRIEFLY)
    assert summary(out, "status", "particles") == [("ok", 300)]
    (row,) = cryorient.screen(model, [], out, watch=inbox, seed=1, **BRIEFLY)
    assert "other files or options" in row["cause"]


def test_a_missing_stack_is_screened_when_it_arrives(data_set, model, tmp_path, monkeypatch):
    """It arrives once the table has been read without it, below another data set's namesake."""
    table = data_set("inbox/late")
    stack, held = table.with_name("stack.mrcs"), tmp_path / "held"
    shutil.copy(stack, tmp_path / "inbox")
    stack.rename(held)

    def read_particles(path):
        particles = cryorient.read_particles(path)
        if particles.files and held.exists():
            held.rename(stack)
        return particles

    monkeypatch.setattr(screening, "read_particles", read_particles)
    cryorient.screen(model, [], tmp_path / "out", watch=tmp_path / "inbox", **BRIEFLY)
    assert summary(tmp_path / "out", "status", "stack_folder") == [("ok", str(table.parent))]


def test_a_stack_that_replaces_a_namesake_brings_its_table_again(data_set, tmp_path):
    table = data_set("inbox/late")
    stack = table.with_name("stack.mrcs")
    namesake = stack.rename(tmp_path / "inbox" / stack.name)

    def read(path):
        return cryorient.read_particles(path, root=(stack if stack.exists() else namesake).parent)

    arriving = arrivals(tmp_path / "inbox", tmp_path / "out", read, 0.05, 0.1)
    assert next(arriving) == table
    shutil.copy(namesake, stack)
    assert list(arriving) == [table]


def test_a_folder_from_0_2_0_resumes(tmp_path):
    """Its fingerprints hold paths and times, so the result's is made here as 0.2.0 made it."""
    model, table = HERE / "model_version_1.safetensors", HERE / "version_1" / "particles_0.star"
    settings = json.loads(Path(shutil.copy(table.with_name("screen.json"), tmp_path)).read_text())
    sources = [settings["fingerprint"], 0, {}, stamp_of([table, table.with_suffix(".mrcs")])]
    result = {"format_version": 1, "status": "no-match", "cause": "as stored", "particles": 60}
    (folder := tmp_path / records.folder_name(table)).mkdir()
    (folder / "result.json").write_text(json.dumps(result | {"fingerprint": digest(sources)}))
    failed = {"input": "old.star", "folder": "old", "status": "failed", "cause": "no such file"}
    (tmp_path / "summary.json").write_text(json.dumps([failed]))
    cryorient.screen(model, table, tmp_path)
    assert summary(tmp_path, "cause", "stack_folder") == [
        ("no such file", None),
        ("as stored", str(table.parent.resolve())),
    ]


def test_a_result_from_0_2_0_keeps_its_folder_beside_new_ones(data_set, model, tmp_path):
    old, new, out = data_set("old"), data_set("new"), tmp_path / "out"
    (row,) = cryorient.screen(model, old, out)
    folder = (out / row["folder"]).rename(out / records.folder_name(old))
    (out / "folders.json").unlink()
    (folder / "z_map.mrc").unlink()
    later = list(records.BLANK_ROW)[list(records.BLANK_ROW).index("verdict") :]
    stored = json.loads((folder / "result.json").read_text()) | {"folder": folder.name}
    stored = {field: value for field, value in stored.items() if field not in later}
    (folder / "result.json").write_text(json.dumps(stored))
    (out / "summary.json").write_text(json.dumps([stored]))
    cryorient.screen(model, [old, new], out)
    assert summary(out, "folder", "status", "verdict") == [
        (folder.name, "ok", None),
        ("new", "ok", "no-change"),
    ]
    assert "screened by an earlier version" in (out / "report.html").read_text()


def test_folders_are_named_by_as_much_of_the_path_as_tells_them_apart(tmp_path):
    paths = ["a/job7/particles.star", "b/job7/particles.star", "b/JOB7/particles.cs", "c/=x y.star"]
    (tmp_path / "out/c-x_y").mkdir(parents=True)  # the user's own
    for _ in range(2):
        names = [records.claim_folder(tmp_path / "p" / own, tmp_path / "out") for own in paths]
        assert names == ["job7", "b-job7", "p-b-JOB7", "p-c-x_y"]
