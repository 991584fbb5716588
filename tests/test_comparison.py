"""`benchmark_entries`: one table of methods by entries."""

import json

import numpy as np
import pytest

import cryorient
from cryorient import InputError


def guess(_):
    return lambda images: np.tile(np.eye(3), (len(images), 1, 1))


def test_each_method_runs_on_each_entry_and_is_named(entry, tmp_path):
    (other := tmp_path / "other").symlink_to(entry.folder)
    out, methods = tmp_path / "out", {"ours": "likelihood", "chance": guess}
    cryorient.benchmark_entries([entry, other], out, method=methods, box=32)
    summary = json.loads((out / "summary.json").read_text())
    assert summary["methods"] == ["ours", "chance"]
    pairs = [(row["entry"], row["method"]) for row in summary["entries"]]
    assert pairs == [(name, method) for name in (entry.name, "other") for method in methods]
    for row in summary["entries"]:
        assert (row["mean_error_degrees"] < 5) == (row["method"] == "ours")
        metrics = json.loads((out / row["folder"] / "metrics.json").read_text())
        assert metrics["cryorient"]["method"] == row["method"]
        assert row["method"] in (out / row["folder"] / "report.html").read_text()
        assert f'href="./{row["folder"]}/report.html"' in (out / "report.html").read_text()


def test_one_method_keeps_a_folder_for_each_entry(entry, tmp_path):
    summary = cryorient.benchmark_entries([entry], tmp_path, method=guess, box=16).to_dict()
    assert (summary["method"], summary["entries"][0]["entry"]) == ("guess", entry.name)
    assert (tmp_path / entry.name / "metrics.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": []}, "one method or more"),
        ({"method": [guess, guess]}, "names differ"),
        ({"method": {"../up": guess}}, "those of folders"),
        ({"method": ["likelihood", "telepathy"]}, "must be one of"),
        ({"method": ["likelihood", guess], "epochs": 3}, "only a network"),
    ],
)
def test_mistakes_are_refused_before_any_method_runs(options, message, entry, tmp_path):
    with pytest.raises(InputError, match=message):
        cryorient.benchmark_entries([entry], tmp_path, **options)
    assert not list(tmp_path.iterdir())
