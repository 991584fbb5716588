"""Jobs on a real Dask scheduler and worker processes, on loopback, against this process alone."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from distributed import Client, LocalCluster

import cryorient
from cryorient.compute.cluster import map_shares
from cryorient.errors import naming_flags
from cryorient.particles.fourier import FourierReader


@pytest.fixture(scope="module")
def cluster():
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, **local) as started:
        yield started


@pytest.fixture
def address(cluster):
    cluster.wait_for_workers(2)
    return cluster.scheduler_address


def assert_same_map(found, expected):
    np.testing.assert_allclose(found.density, expected.density, atol=1e-4 * expected.density.max())


def assert_same_poses(found, expected):
    np.testing.assert_allclose(found.rotations, expected.rotations, atol=2e-3)
    np.testing.assert_allclose(found.origins_angstrom, expected.origins_angstrom, atol=0.05)
    np.testing.assert_allclose(found.confidence, expected.confidence, atol=0.01)


def test_shares_run_on_both_workers_and_come_back_in_order(address):
    with cryorient.running_on(scheduler=address):
        parts = list(map_shares("", lambda share, _: (os.getpid(), share), np.arange(101)))
    processes = {process for process, _ in parts}
    assert len(processes) == 2
    assert os.getpid() not in processes
    assert np.concatenate([share for _, share in parts]).tolist() == list(range(101))


def test_predict(cli, address, model, entry, tmp_path):
    half = entry.halves[1]
    cli("predict", model, half.path, "-o", tmp_path / "poses.star", "--scheduler", address)
    found = cryorient.read_particles(tmp_path / "poses.star").poses
    assert_same_poses(found, cryorient.predict(model, half).poses)


def test_a_function_predicts_on_the_workers(address, entry):
    here = os.getpid()

    def predictor(images):
        turned = np.where(images[:, :, 20, 20, None] > 0, np.eye(3), np.eye(3)[[1, 2, 0]])
        return cryorient.Poses(turned, np.full((len(images), 2), os.getpid() != here))

    alone, spread = (
        cryorient.predict(predictor, entry.halves[0], scheduler=own).poses
        for own in (None, address)
    )
    np.testing.assert_allclose(spread.rotations, alone.rotations, atol=1e-6)
    assert spread.origins_angstrom.all()


def test_reconstruct_takes_a_client_and_reads_one_image_here(address, entry, monkeypatch):
    expected = cryorient.reconstruct(entry.halves[0], halves=True)
    with Client(address, set_as_default=False) as client:
        found = cryorient.reconstruct(entry.halves[0], halves=True, scheduler=client)
        assert_same_map(found.half_maps[1], expected.half_maps[1])
        monkeypatch.delattr(FourierReader, "read")
        assert_same_map(cryorient.reconstruct(entry.halves[0], scheduler=client).map, expected.map)


def test_evaluate(address, entry, estimator):
    predictions = [cryorient.predict(estimator, half) for half in entry.halves]
    alone, spread = (
        cryorient.evaluate(entry, *predictions, scheduler=own).to_dict() for own in (None, address)
    )
    figures = [name for name, value in alone.items() if isinstance(value, float)]
    assert len(figures) >= 15
    for name in figures:
        assert spread[name] == pytest.approx(alone[name], abs=2e-3)


def test_screen(address, entry, model, tmp_path):
    alone, spread = (
        cryorient.screen(model, entry.halves[1].path, tmp_path / name, scheduler=own)[0]
        for name, own in (("alone", None), ("spread", address))
    )
    assert spread["status"] == alone["status"]
    assert spread["peak_sigma"] == pytest.approx(alone["peak_sigma"], rel=0.01)


def test_classify(address, entry):
    alone, spread = (cryorient.classify(entry.halves[0], scheduler=own) for own in (None, address))
    np.testing.assert_allclose(spread.origins, alone.origins, atol=1e-4)
    assert (spread.assignment.label == alone.assignment.label).all()
    np.testing.assert_allclose(spread.averages, alone.averages, atol=0.01 * alone.averages.max())


def test_a_killed_worker_changes_nothing(address, entry, tmp_path):
    particles, mark, here = entry.halves[0], tmp_path / "killed", os.getpid()

    class Doomed(cryorient.Particles):
        """Ends the first worker that reads its images."""

        def read(self, rows, *arguments):
            if os.getpid() != here and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().read(rows, *arguments)

    doomed = object.__new__(Doomed)
    vars(doomed).update(vars(particles[:]))
    expected = cryorient.reconstruct(particles).map
    assert_same_map(cryorient.reconstruct(doomed, scheduler=address).map, expected)
    assert mark.exists()


def test_a_stack_that_workers_cannot_see_is_named(address, project):
    particles = cryorient.read_particles(project.write())
    reader = FourierReader(particles)
    for path in particles.files[1:]:
        path.unlink()
    with cryorient.running_on(scheduler=address), pytest.raises(cryorient.InputError, match="mrcs"):
        list(map_shares("", lambda rows, _: reader.read(rows), np.arange(10)))


@pytest.mark.parametrize("large_results", [False, True])
def test_a_worker_that_comes_late_gets_work(large_results, cluster, address, tmp_path):
    """The first share lasts until another has begun, and the second worker starts during it."""

    def work(share, _):
        (tmp_path / str(os.getpid())).touch()
        for _ in range(600):
            if len(list(tmp_path.iterdir())) > 1:
                break
            time.sleep(0.05)
        return os.getpid(), share

    def add_a_worker():
        while not list(tmp_path.iterdir()):
            time.sleep(0.05)
        cluster.scale(2)

    cluster.scale(1)
    with Client(address, set_as_default=False) as client, cryorient.running_on(scheduler=client):
        while len(client.nthreads()) > 1:
            time.sleep(0.05)
        threading.Thread(target=add_a_worker, daemon=True).start()
        parts = list(map_shares("", work, np.arange(80), large_results=large_results))
    assert len({process for process, _ in parts}) == 2
    assert len(parts[0][1]) == 10  # which leaves as much for each of seven more
    assert np.concatenate([share for _, share in parts]).tolist() == list(range(80))


def test_a_workers_error_names_an_argument_or_a_flag_as_its_receiver_needs(address):
    def work(share, _):
        error = cryorient.InputError("pass a smaller --box")
        raise cryorient.InputError(f"a.star: {error}")

    with cryorient.running_on(scheduler=address), pytest.raises(cryorient.InputError) as caught:
        list(map_shares("", work, np.arange(1)))
    assert str(caught.value) == "a.star: pass a smaller box="
    with naming_flags():
        assert str(caught.value) == "a.star: pass a smaller --box"


def test_a_killed_scheduler_gets_a_line_that_says_what_to_do():
    code = """import asyncio, distributed
async def main():
    local = {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"}
    async with distributed.Scheduler(**local) as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as run:
        try:
            client = Client(run.stdout.readline().strip(), set_as_default=False, timeout=3)
            threading.Timer(0.5, run.kill).start()
            with client, cryorient.running_on(scheduler=client):
                for _ in ("during a job", "before one"):
                    with pytest.raises(cryorient.InputError, match="stopped answering; restart it"):
                        list(map_shares("", lambda share, _: share, np.arange(10)))
        finally:
            run.kill()


def test_a_bad_address_is_refused(cli, entry, tmp_path):
    command = ("reconstruct", entry.halves[0].path, "-o", tmp_path / "map.mrc")
    assert "no Dask scheduler" in cli.refuses(*command, "--scheduler", "nonsense://127.0.0.1:1")
    assert not list(tmp_path.iterdir())


def test_solve(address, entry):
    alone, spread = (
        cryorient.solve(entry.halves[0], reference=entry.folder / "truth.mrc", scheduler=own)
        for own in (None, address)
    )
    assert cryorient.fsc(alone.map, spread.map).correlation > 0.98
