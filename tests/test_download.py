"""`download`, `entries` and `add-entry`. The only server is the one that these tests start."""

import json
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import assert_same_map, map_of
from zenodo import CHUNKS

import cryorient
from cryorient.cesped import downloads, zenodo
from cryorient.cesped.catalogue import PUBLISHED

FIRST, SECOND = PUBLISHED["TEST"].records
CHUNK = "particles_0.mrcs.chunk_{}".format
NOON, NOON_SECONDS = "Mon, 01 Jan 2024 12:00:00 GMT", 1704110400


@pytest.fixture
def root(tmp_path):
    return tmp_path / "benchmark"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses that a download asks for. It does not sit them out."""
    asked = []
    monkeypatch.setattr(zenodo, "time", SimpleNamespace(sleep=asked.append, time=lambda: 0))
    return asked


def assert_arrived(folder, entry):
    names = [f"particles_{h}.{end}" for h in (0, 1) for end in ("star", "mrcs")]
    for name in (*names, "info_0.json", "info_1.json", "mask.mrc"):
        assert (folder / name).read_bytes() == (entry.folder / name).read_bytes(), name
    assert not list(folder.glob(".*"))


def requests_for(server, name):
    return [wanted for asked, wanted in server.requests if asked == name]


@pytest.mark.parametrize("deposit_form", [False, True])
def test_an_entry_arrives_whole_and_only_once(deposit_form, server, entry, root, cli):
    server.deposit_form = deposit_form
    assert "download TEST" in cli.refuses("benchmark", "TEST", "--benchmark-dir", root, "-o", root)
    cli("download", "TEST", "--benchmark-dir", root)
    assert_arrived(root / "TEST", entry)
    assert (root / "TEST" / f"SUCCESSFUL_DOWNLOAD_{SECOND}.txt").exists()
    server.requests.clear()
    cli("download", "TEST", "--benchmark-dir", root)
    assert server.requests == []
    assert cryorient.read_entry("TEST", benchmark_dir=root).mask_path == root / "TEST" / "mask.mrc"


def test_an_unsliced_stack(server, entry, root):
    files = server.records[FIRST]
    files["particles_0.mrcs"] = b"".join(files.pop(CHUNK(i)) for i in range(CHUNKS))
    assert_arrived(cryorient.download("TEST", root), entry)


def test_a_dropped_connection_goes_on_from_the_last_byte(server, entry, root):
    server.faults[CHUNK(3)] = ["drop"] * 12  # more than the attempts, but each gains something
    server.faults[FIRST] = ["drop"]
    assert_arrived(cryorient.download("TEST", root), entry)
    size = len(server.records[FIRST][CHUNK(3)])
    assert requests_for(server, CHUNK(3))[:2] == [None, f"bytes={size // 3}-"]


faults = st.sampled_from(["drop", "ignore range", "endless", (429, {}), (503, {})])


@settings(max_examples=10)
@given(st.dictionaries(st.integers(0, CHUNKS - 1), st.lists(faults, max_size=5)), st.integers(0, 2))
def test_any_passing_faults_leave_the_right_files(server, entry, root, plan, corrupt):
    shutil.rmtree(root, ignore_errors=True)
    server.faults.clear()
    for number, own in plan.items():
        server.faults[CHUNK(number)] = own + ["corrupt"] * corrupt
    assert_arrived(cryorient.download("TEST", root), entry)


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": 37}, 37),
        (429, {"Retry-After": "Mon, 01 Jan 2024 12:00:41 GMT", "Date": NOON}, 41),
        (429, {"X-RateLimit-Reset": NOON_SECONDS + 55, "Date": NOON}, 55),
        (429, {"Retry-After": "soon"}, 1),
        (200, {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": NOON_SECONDS + 9, "Date": NOON}, 9),
        (200, {"X-RateLimit-Remaining": 5, "Retry-After": 60}, None),
    ],
)
def test_rate_limits_are_honoured(status, headers, seconds, server, entry, root, pauses):
    server.faults[CHUNK(1)] = [(status, headers)]
    assert_arrived(cryorient.download("TEST", root), entry)
    assert pauses == ([seconds] if seconds else [])


@pytest.mark.parametrize(
    ("lasting", "message"),
    [
        (["corrupt"] * 3, "chunk_5 arrived damaged 3 times"),
        ([(503, {})] * 8, "HTTP 503"),
        ([(403, {})], "HTTP 403"),
        ([(429, {"Retry-After": 36000})], "a pause of 10.0 hours"),
    ],
)
def test_a_lasting_fault_is_named_and_loses_nothing(lasting, message, server, entry, root, cli):
    server.faults[CHUNK(5)] = list(lasting)
    assert message in cli.refuses("download", "TEST", "--benchmark-dir", root)
    assert [path.name for path in (root / "TEST").iterdir()] == [".particles_0.mrcs.download"]
    cli("download", "TEST", "--benchmark-dir", root)
    assert_arrived(root / "TEST", entry)
    assert len(requests_for(server, CHUNK(4))) == 1


def test_damage_to_a_kept_part_is_found(server, entry, root):
    (root / "TEST").mkdir(parents=True)
    (root / "TEST" / ".particles_0.mrcs.download").write_bytes(b"\0" * 300_000)
    assert_arrived(cryorient.download("TEST", root), entry)


def test_faulty_records_and_names_are_refused(server, root, cli):
    command = ["--benchmark-dir", root]
    assert "is not a CESPED entry" in cli.refuses("download", "../TEST", *command)
    assert "HTTP 404" in cli.refuses("download", "10166", *command)
    del server.records[FIRST][CHUNK(7)]
    assert "chunks of its stack" in cli.refuses("download", "TEST", *command)
    server.listing = lambda record: b"<html>"
    assert "does not list files" in cli.refuses("download", "TEST", *command)
    assert not (root / "TEST").exists()


def test_names_from_the_server_stay_in_the_folder(server, entry, root, tmp_path):
    for record, prefix in ((FIRST, "../../"), (SECOND, f"{tmp_path}/")):
        server.records[record] = {prefix + k: v for k, v in server.records[record].items()}
    assert_arrived(cryorient.download("TEST", root), entry)
    outside = {path.name for path in [*tmp_path.iterdir(), *root.iterdir()]}
    assert outside <= {"benchmark", "TEST", ".TEST.lock"}


def test_disk_space_is_checked_before_any_file(server, root, cli, monkeypatch):
    monkeypatch.setattr(downloads.shutil, "disk_usage", lambda _: SimpleNamespace(free=4_000_000))
    assert "GB is free" in cli.refuses("download", "TEST", "--benchmark-dir", root)
    assert all(isinstance(name, int) for name, _ in server.requests)
    cli("download", "TEST", "--benchmark-dir", root, "--half", 1)  # 2.9 MB


def test_memory_does_not_grow_with_a_chunk(server, root):
    server.records[FIRST][CHUNK(0)] = os.urandom(48 << 20)
    tracemalloc.start()
    try:
        cryorient.download("TEST", root, half=0)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


def test_a_dependent_entry_links_to_the_images_of_the_other(server, entry, root):
    for name in ("10648", "consensus_10648"):
        server.publish(name, entry.folder)
    folder = cryorient.download("consensus_10648", root)
    assert_arrived(folder, entry)
    assert (folder / "particles_1.mrcs").resolve() == root / "10648" / "particles_1.mrcs"
    server.requests.clear()
    assert_arrived(cryorient.download("10648", root), entry)
    assert server.requests[-1:] == server.requests[1:] == [("10648_mask.mrc", None)]


def test_what_cesped_left_is_used(server, entry, root):
    """It finished half 1, stopped after five chunks of half 0, and keeps no mask there."""
    folder = shutil.copytree(entry.folder, root / "TEST")
    (folder / f"SUCCESSFUL_DOWNLOAD_{SECOND}.txt").touch()
    (folder / "mask.mrc").unlink()
    chunks = [server.records[FIRST][CHUNK(i)] for i in range(5)]
    (folder / "particles_0.mrcs").write_bytes(b"".join(chunks))
    assert_arrived(cryorient.download("TEST", root), entry)
    fetched = [name for name, _ in server.requests if isinstance(name, str)]
    assert fetched == [*map(CHUNK, range(5, CHUNKS)), "11120_mask.mrc"]


def test_other_files_are_replaced_only_when_asked(server, entry, root, cli):
    (root / "TEST").mkdir(parents=True)
    (root / "TEST" / "particles_1.star").write_text("precious")
    assert "--overwrite" in cli.refuses("download", "TEST", "--benchmark-dir", root)
    assert (root / "TEST" / "particles_1.star").read_text() == "precious"
    cli("download", "TEST", "--benchmark-dir", root, "--overwrite")
    assert_arrived(root / "TEST", entry)


def test_two_jobs_at_once_share_one_download(server, entry, root):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(cryorient.download, ["TEST"] * 2, [root] * 2))
    assert_arrived(root / "TEST", entry)
    assert len(requests_for(server, CHUNK(0))) == 1


def test_an_entry_of_ones_own(project, entry, clean_map, root, cli):
    project.store_images("a/first.mrcs", slice(0, 50))
    project.rows = project.rows.drop(columns=["rlnRandomSubset"], errors="ignore")
    command = [project.write(), "--symmetry", "c2", "--benchmark-dir", root]
    cli("add-entry", *command, "mine", "--mask", entry.mask_path)
    cli("add-entry", *command, "whole", "--half", 1)
    assert "already exists" in cli.refuses("add-entry", *command, "mine")
    assert "no slash" in cli.refuses("add-entry", *command, "../mine")
    assert "published entry" in cli.refuses("add-entry", *command, "10166")
    shutil.rmtree(project.folder / "a")

    mine = cryorient.read_entry("mine", benchmark_dir=root)
    assert (mine.symmetry.name, sum(map(len, mine.halves))) == ("C2", 120)
    names = np.concatenate([half.table["rlnImageOriginalName"] for half in mine.halves])
    assert sorted(names) == sorted(project.rows.rlnImageName)
    assert_same_map(map_of(root / "whole" / "particles_1.star"), clean_map)

    listed = json.loads(cli("entries", "--benchmark-dir", root, "--json"))["entries"]
    halves = {row["name"]: row["local_halves"] for row in listed}
    assert halves == {name: [] for name in PUBLISHED} | {"mine": [0, 1], "whole": [1]}
    assert "10648 D2 222 13.3° –" in " ".join(cli("entries", "--benchmark-dir", root).split())
