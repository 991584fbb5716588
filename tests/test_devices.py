"""Every job on a GPU against the CPU. `pytest -m cuda` takes a real one; the rest use a mock."""

from conftest import needs_cuda_compiler

needs_cuda_compiler()

import ast
import logging
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from mock_gpu import MockGpu, simulate
from numba import cuda

import cryorient
from cryorient.alignment.sampled import SampledSearch
from cryorient.classes.centring import centre
from cryorient.classes.neighbours import invariant_neighbours
from cryorient.classes.steerable_pca import steerable_pca
from cryorient.classes.whitening import whiten
from cryorient.compute import devices
from cryorient.compute.cuda import built
from cryorient.compute.device import CPU, for_each_array
from cryorient.compute.devices import choose_device
from cryorient.geometry import healpix_views, point_group
from cryorient.initial_model.abinitio import frequency_marching, maximise
from cryorient.initial_model.sample import draw_sample

KERNELS = (
    "_fill_planes",
    *("shift_spectra", "score_cells", "best_over_angles", "_row_maxima", "_pick_peaks"),
    *(
        "_climb",
        "_prune",
        "_insert_unsorted",
        "_weigh",
        "_draw",
        "_weigh_images",
        "_multiply_slices",
    ),
)


def install(gpu, monkeypatch):
    monkeypatch.setattr(devices, "open_gpu", lambda: gpu)
    monkeypatch.setattr(devices, "CUDA_MODULES", ())
    return gpu


@pytest.fixture
def mock(monkeypatch):
    return install(MockGpu(), monkeypatch)


@pytest.fixture(params=["mock", pytest.param("real", marks=pytest.mark.cuda)])
def both(request, caplog):
    """Run a job on the CPU and then on the GPU."""
    if request.param == "mock":
        request.getfixturevalue("mock")

    def run(job):
        results = []
        devices._has_agreed.clear()
        for device in ("cpu", "cuda"):
            with cryorient.running_on(device=device), caplog.at_level(logging.INFO, "cryorient"):
                results.append(job())
        assert f"{devices.open_gpu().name} runs" in caplog.text
        return results

    return run


def neighbours(particles):
    whitened = whiten(particles)
    origins = centre(whitened, most_rounds=1)
    components = steerable_pca(whitened, origins)
    return origins, invariant_neighbours(components, components.expand_all(whitened, origins), 10)


def posterior(particles, views):
    sample = draw_sample(particles, 0)
    with cryorient.running_on(device="cpu"):
        rounds, rng = frequency_marching(0.5, 4, 200), np.random.default_rng(0)
        model = maximise(sample, sample.training, point_group("C2"), rounds, rng)
    grid = (sample.band(1.0), healpix_views(4)[:views], 2, sample.band(1.0).nearby_shifts(1))
    return lambda: model.align(
        sample, np.arange(40), SampledSearch(*grid, np.random.default_rng(0))
    )


@pytest.mark.parametrize("job", ["predict", "refine"])
def test_poses_agree(both, estimator, entry, job):
    cpu, gpu = both(lambda: getattr(estimator, job)(entry.halves[1][:150]))
    assert np.quantile(np.abs(cpu.rotations - gpu.rotations).max(axis=(1, 2)), 0.95) < 0.01
    assert np.quantile(np.abs(cpu.origins_angstrom - gpu.origins_angstrom), 0.95) < 0.1
    assert np.quantile(np.abs(cpu.confidence - gpu.confidence), 0.95) < 0.02


def test_maps_agree(both, entry):
    cpu, gpu = both(lambda: cryorient.reconstruct(entry.halves[0], halves=True).map.density)
    np.testing.assert_allclose(gpu, cpu, atol=1e-3 * cpu.max())


def test_centres_and_neighbours_agree(both, entry):
    (cpu_origins, cpu), (gpu_origins, gpu) = both(lambda: neighbours(entry.halves[0]))
    assert cpu_origins.any()
    assert np.median(np.abs(cpu_origins - gpu_origins)) < 1e-4
    assert (cpu.index[:, :, None] == gpu.index[:, None]).any(axis=2).mean() > 0.95


def test_ab_initio_posteriors_agree(both, entry):
    cpu, gpu = both(posterior(entry.halves[0], 190))
    np.testing.assert_allclose(gpu.evidence, cpu.evidence, rtol=1e-3, atol=0.02)
    assert np.isclose(gpu.rotations, cpu.rotations).all(axis=(2, 3)).mean() > 0.9


@pytest.fixture(scope="module")
def launches(estimator, entry):
    """By name: each kernel, with the count and arguments of its first launch in a real job."""
    with pytest.MonkeyPatch.context() as monkeypatch, cryorient.running_on(device="cuda"):
        gpu = install(MockGpu(), monkeypatch)
        estimator.predict(entry.halves[1][:20])
        estimator.refine(entry.halves[1][:20])
        cryorient.reconstruct(entry.halves[1][:20])
        neighbours(entry.halves[0])
        posterior(entry.halves[0], 20)()
    return {kernel.__name__: (kernel, *call) for kernel, call in gpu.calls.items()}


def test_every_kernel_with_tasks_is_listed():
    sources = [path.read_text() for path in Path(cryorient.__file__).parent.rglob("*.py")]
    found = {
        node.name
        for source in sources
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef) and "tasks(count):" in ast.unparse(node)
    }
    assert found == set(KERNELS)


@pytest.mark.parametrize("name", KERNELS)
def test_the_simulator_agrees_with_the_cpu(launches, name, monkeypatch):
    kernel, count, arguments = launches[name]
    count = min(count, 1 if name == "score_cells" else 3)
    before, expected, found = [], [], []
    for arrays in (before, expected, found):
        own = for_each_array(np.copy, arguments)
        if arrays is expected:
            kernel(count, *own)
        elif arrays is found:
            simulate(kernel, count, own, monkeypatch)
        for_each_array(arrays.append, own)
    changes = 0
    for old, cpu, gpu in zip(before, expected, found, strict=True):
        changed = ~(np.isclose(cpu, old, 0, 0, True) & np.isclose(gpu, old, 0, 0, True))
        size = np.abs(cpu[changed & (cpu > -1e20)]).max(initial=0)
        np.testing.assert_allclose(gpu[changed], cpu[changed], rtol=2e-3, atol=2e-3 * size)
        changes += changed.sum()
    assert changes or name == "_prune"


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_compile_for_cuda(launches, name, monkeypatch):
    hopper = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: hopper)
    kernel, count, arguments = launches[name]
    signature = tuple(map(numba.typeof, (count, *arguments)))
    ptx, _ = cuda.compile_ptx(built(kernel).py_func, signature, fastmath=True, cc=(9, 0))
    assert ".entry" in ptx


def trial_with_error(error):
    return lambda device: np.ones(3) + error * (device is not CPU)


def test_auto_takes_a_gpu_only_for_long_jobs_that_fit(mock):
    assert choose_device("a", 1e6, trial_with_error(0)) is mock
    assert choose_device("a", 0.1, trial_with_error(0)) is CPU
    assert choose_device("a", 1e6, trial_with_error(0), needed_bytes=1e12) is CPU
    with cryorient.running_on(device="cpu"):
        assert choose_device("a", 1e6, trial_with_error(0)) is CPU


@pytest.mark.parametrize("error", [0.1, np.nan])
def test_a_gpu_that_fails_its_trial_gets_no_job(mock, error, caplog):
    assert choose_device("a job", 1e6, trial_with_error(error)) is CPU
    assert "disagree" in caplog.text
    with cryorient.running_on(device="cuda"), pytest.raises(cryorient.InputError, match="disagree"):
        choose_device("a job", 1e6, trial_with_error(error))


def test_asking_for_a_missing_gpu_is_refused(cli, entry, tmp_path, monkeypatch):
    def no_driver():
        raise RuntimeError("the driver is too old\nand much more")

    command = ("reconstruct", entry.halves[0].path, "-o", tmp_path / "map.mrc", "--device", "cuda")
    monkeypatch.setattr(devices, "CUDA_MODULES", ("no_such_module",))
    assert "[cuda13]" in cli.refuses(*command)
    monkeypatch.setattr(devices, "CUDA_MODULES", ())
    monkeypatch.setattr(devices, "open_gpu", no_driver)
    assert "the driver is too old; pass --device cpu" in cli.refuses(*command)
    assert not list(tmp_path.iterdir())


def test_solve_agrees(both, entry):
    reference = entry.folder / "truth.mrc"
    cpu, gpu = both(lambda: cryorient.solve(entry.halves[0], reference=reference))
    assert cryorient.fsc(cpu.map, gpu.map).correlation > 0.98
