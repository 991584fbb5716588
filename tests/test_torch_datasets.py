"""The data sets that PyTorch takes: `ParticleImages`, and the stand-in for cesped's."""

from conftest import needs_pytorch

needs_pytorch()

import json
import pickle
import shutil

import mrcfile
import numpy as np
import pytest
import starfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import ANGLES, DEFOCUS, ORIGINS, correlation
from scipy.spatial.transform import Rotation
from torch.utils.data import DataLoader

from cryorient import InputError, ParticleImages, Preprocessing
from cryorient.cesped import ParticlesDataset


def dataset_of(entry, half=0, **options):
    return ParticlesDataset(entry.folder.name, half, entry.folder.parent, **options)


def test_a_data_loader_takes_particle_images(entry):
    images = ParticleImages(entry.halves[0], Preprocessing(box=24))
    batch = next(iter(DataLoader(images, 16, shuffle=True, num_workers=1)))
    direct = images.read(batch.rows.numpy())
    assert batch.images.shape == (16, 1, 24, 24)
    np.testing.assert_allclose(batch.images, direct.images, atol=1e-5)
    np.testing.assert_allclose(
        batch.rotations, entry.halves[0].poses.rotations[direct.rows], atol=1e-6
    )


# cesped's interface


def plainly_prepared(image, ctf, box, crop):
    """One image, step by step, with PyTorch's own resizing."""
    stored = len(image)
    axis = np.linspace(-(stored // 2), stored // 2, stored)
    background = image[np.hypot(axis, axis[:, None]) > stored // 2]
    image = (image - background.mean()) / background.std(ddof=1)
    flipped = np.fft.ifft2(np.fft.fft2(image) * np.sign(ctf)).real.clip(image.min(), image.max())
    factor = 5.0 / (5.0 * int(stored * (1 - crop)) / box)
    resized = torch.nn.functional.interpolate(
        torch.tensor(flipped, dtype=torch.float32)[None, None], scale_factor=factor, mode="bilinear"
    )[0, 0]
    start = (len(resized) - box) // 2
    return resized[start : start + box, start : start + box].numpy()


@settings(max_examples=40)
@given(st.integers(12, 100), st.sampled_from([0.03, 0.1, 0.15, 0.25, 0.5]))
def test_items_match_a_plain_reference(entry, box, crop):
    dataset = dataset_of(entry, image_size=box, image_size_factor_for_crop=crop)
    batch = entry.halves[0].read([9])
    k = np.reshape(np.meshgrid(*[np.fft.fftfreq(40, 5.0)] * 2), (2, -1))
    expected = plainly_prepared(batch.images[0], batch.ctf.evaluate(k).reshape(40, 40), box, crop)
    # Only the Nyquist row, whose sign is ambiguous under astigmatism, may differ.
    assert correlation(dataset[9][1].numpy(), expected) > 0.995
    assert dataset[9][1].std().item() == pytest.approx(expected.std(), rel=0.01)


def test_the_item_tuple(entry):
    dataset, rows = dataset_of(entry), starfile.read(entry.halves[0].path)["particles"]
    assert (dataset.symmetry, dataset.image_size, dataset.sampling_rate) == ("C2", 40, 5.0)
    name, image, (rotation, origin, confidence), row = pickle.loads(pickle.dumps(dataset))[-1]
    assert row == rows.iloc[-1].to_dict()
    assert (name, type(row["rlnOpticsGroup"])) == (row["rlnImageName"], int)
    assert (image.shape, image.dtype, confidence.shape) == ((1, 40, 40), torch.float32, (1,))
    np.testing.assert_allclose(origin, rows[ORIGINS].iloc[-1], atol=1e-5)
    rotations = np.array([item[2][0] for item in dataset])
    true = Rotation.from_euler("ZYZ", rows[ANGLES].to_numpy(copy=True), degrees=True)
    np.testing.assert_allclose(
        rotations, true.reduce(Rotation.create_group("C2")).as_matrix(), atol=1e-6
    )
    np.testing.assert_array_equal(rotation, rotations[-1])


def test_batches_are_the_same_from_a_worker(entry):
    here, there = (next(iter(DataLoader(dataset_of(entry), 9, num_workers=n))) for n in (0, 1))
    assert here[3].pop("rlnImageName") == there[3].pop("rlnImageName") == list(there[0])
    tensors = [
        [batch[1], *batch[2], *filter(torch.is_tensor, batch[3].values())]
        for batch in (here, there)
    ]
    torch.testing.assert_close(*tensors)
    assert there[3]["rlnDefocusU"].shape == (9,)


def test_untouched_images_are_the_stored_ones(entry):
    dataset = dataset_of(
        entry, apply_perImg_normalization=False, ctf_correction="none", image_size_factor_for_crop=0
    )
    np.testing.assert_allclose(dataset[4][1][0], mrcfile.read(dataset.stackFname)[4], atol=1e-6)


def test_updates_are_saved_and_the_entry_is_not_touched(entry, tmp_path, caplog):
    dataset, before = dataset_of(entry), entry.halves[0].path.read_bytes()
    names, turns = [dataset[row][0] for row in (7, 2)], Rotation.random(2, rng=0)
    matrices = torch.tensor(turns.as_matrix(), requires_grad=True)
    dataset.updateMd(names, matrices, np.array([[1, 2], [3, 4]]), torch.tensor([[0.5], [0.25]]))
    dataset.updateMd(names[1:], np.array([[10, 20, 30]]), angles_format="zyzEulerDegs")
    assert dataset[2][2][1].tolist() == [3, 4]
    dataset.saveMd(str(tmp_path / "out.star"))
    assert "398 particles were never updated" in caplog.text
    saved, old = (starfile.read(p)["particles"] for p in (tmp_path / "out.star", dataset.starFname))
    expected = [turns[0].as_euler("ZYZ", degrees=True), [10, 20, 30]]
    np.testing.assert_allclose(saved[ANGLES].loc[[7, 2]], expected, atol=1e-5)
    assert saved.rlnParticleFigureOfMerit[[7, 2]].tolist() == [0.5, 0.25]
    assert saved[ANGLES + DEFOCUS][8:].equals(old[ANGLES + DEFOCUS][8:])
    for call, message in [
        (lambda: dataset.saveMd(dataset.starFname), "is an input"),
        (lambda: dataset.saveMd(tmp_path / "out.star", overwrite=False), "already exists"),
        (lambda: dataset.updateMd(["1@nowhere"], confidence=np.ones(1)), "no particle named"),
        (lambda: dataset.updateMd(names, np.zeros((2, 3, 3))), "not a rotation"),
        (lambda: dataset.updateMd(names, shifts=np.zeros((3, 2))), "must have shape"),
        (lambda: dataset_of(entry, 2), "must be 0 or 1"),
        (lambda: ParticlesDataset("nowhere", 0, tmp_path), "no such file"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert entry.halves[0].path.read_bytes() == before


def test_a_local_entry_with_two_optics_groups(project, tmp_path):
    project.add_group(slice(60, None), rlnVoltage=200)
    root = tmp_path / "benchmark"
    ParticlesDataset.addNewEntryLocally(project.write(), project.folder, "mine", 1, "c2", root)
    assert ParticlesDataset.getLocallyAvailableEntries(root) == [("mine", 1)]
    dataset = ParticlesDataset("mine", 1, root, None, False, image_size_factor_for_crop=0)
    images = next(iter(DataLoader(dataset, 120)))[1][:, 0].numpy()
    assert correlation(images[60:], project.filtered_by_ctf(np.sign)[60:]) > 0.99


def test_a_published_name_opens_offline_with_no_marker(server, entry, tmp_path):
    shutil.copytree(entry.folder, tmp_path / "10166")
    assert len(ParticlesDataset("10166", 1, tmp_path)) == 400
    assert server.requests == []


def test_a_script_in_the_style_of_cespeds_readme(server, manual, cli, tmp_path, monkeypatch):
    """It downloads the first entry, trains, and saves predictions that cesped's flags evaluate."""
    monkeypatch.setenv("HOME", str(tmp_path))
    manual("cesped.md", "Moving from cesped")
    halves = ["--half0PredsFname", "predictions_0.star", "--half1PredsFname", "predictions_1.star"]
    flags = ["--predictionType", "SO3", "--targetName", "TEST", *halves, "--n_cpus", 2]
    root = tmp_path / "tmp" / "cryoSupervisedDataset"
    cli("evaluate", *flags, "--outdir", "evaluation/", "--benchmarkDir", root)
    metrics = json.loads((tmp_path / "evaluation" / "metrics.json").read_text())
    assert metrics["cryorient"]["borrowed_from_truth"] == ["origins"]
    assert 20 < metrics["meanAngularError"] < 130  # its own poses, and not the true ones
    assert "give either ENTRY or --targetName" in cli.refuses("evaluate", "TEST", *flags)


def test_the_manuals_own_data_set(manual, entry, tmp_path):
    (tmp_path / "entry").symlink_to(entry.folder)
    assert manual("cesped.md", "Preprocessing")["batch"].images.shape == (16, 1, 56, 56)
