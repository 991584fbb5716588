"""`preprocess`, `ParticleImages`, and the data set that stands in for cesped's."""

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
from projects import ABERRATIONS, ANGLES, DEFOCUS, ORIGINS, assert_same_map, correlation, map_of
from scipy.spatial.transform import Rotation
from torch.utils.data import DataLoader

import cryorient
from cryorient import InputError, ParticleImages, Preprocessing
from cryorient.cesped import ParticlesDataset
from cryorient.imaging import distance_from_centre


def images_of(source, **steps):
    return next(ParticleImages(source, Preprocessing(**steps)).batches(1000)).images[:, 0]


def dataset_of(entry, half=0, **options):
    return ParticlesDataset(entry.folder.name, half, entry.folder.parent, **options)


# Our own preprocessing


def test_the_default_is_one_and_a_half_angstrom_with_a_unit_background(project, cli):
    project.store_images(images=7 * project.images + 100)
    cli("preprocess", project.write(), "-o", project.folder / "out")
    made = cryorient.read_particles(project.folder / "out" / "particles.star")
    assert (made.grid.box, made.grid.pixel_size_angstrom) == (132, 1.5)
    images = mrcfile.read(project.folder / "out" / "particles.mrcs")
    background = images[:, distance_from_centre(132, 2) * 1.5 > 100]
    np.testing.assert_allclose(background.mean(axis=1), 0, atol=0.06)
    np.testing.assert_allclose(background.std(axis=1), 1, atol=0.1)
    assert "is an input" in cli.refuses(
        "preprocess", project.write(), "-o", project.folder.resolve(), "--overwrite"
    )


def test_the_background_is_normalised_after_binning(project):
    background = images_of(project.write(), box=20)[:, distance_from_centre(20, 2) > 10]
    np.testing.assert_allclose(background.mean(axis=1), 0, atol=1e-5)
    np.testing.assert_allclose(background.std(axis=1, ddof=1), 1, atol=1e-5)


@settings(max_examples=25)
@given(st.integers(16, 90), st.floats(0, 0.4))
def test_resampling_and_cropping_keep_a_blob_in_its_place(project, box, crop):
    def blob(grid_box, pixel):
        axis = (np.arange(grid_box) - grid_box // 2) * pixel
        return np.exp(-((axis - 12) ** 2 + (axis[:, None] + 7) ** 2) / (2 * 16.0**2))

    project.store_images(images=np.tile(blob(40, 5.0), (120, 1, 1)).astype(np.float32))
    steps = Preprocessing(box=box, crop=crop, phase_flip=False, normalise=False)
    images = ParticleImages(project.write(), steps)
    assert images.grid.side_angstrom == pytest.approx(200 * (1 - crop))
    expected = blob(box, images.grid.pixel_size_angstrom)
    np.testing.assert_allclose(images[3].images[0], expected, atol=0.005)


def test_flipping_follows_relions_astigmatism(project, entry, relion):
    """RELION projects with and without the CTF. Flipped, no frequency may oppose the plain one."""
    project.rows = project.rows[:20].assign(rlnDefocusU=60000, rlnDefocusV=25000)
    project.rows["rlnDefocusAngle"] = np.linspace(-80, 80, 20)
    project.rows["rlnPhaseShift"] = 30.0
    common = ["--i", entry.folder / "truth.mrc", "--ang", project.write(), "--angpix", 5]
    relion(project.folder, "project", *common, "--o", "plain")
    relion(project.folder, "project", *common, "--o", "blurred", "--ctf")
    plain, blurred = (mrcfile.read(project.folder / f"{n}.mrcs") for n in ("plain", "blurred"))
    project.store_images(images=blurred)

    def opposed(images):
        products = (np.fft.fft2(images) * np.fft.fft2(plain).conj()).real
        return np.abs(products[products < 0]).sum() / np.abs(products).sum()

    def flipped():
        return images_of(project.write(), pixel_size_angstrom=5, normalise=False)

    assert opposed(flipped()) < 1e-4
    project.rows["rlnDefocusAngle"] = 90 - project.rows.rlnDefocusAngle  # as cesped has it
    assert opposed(flipped()) > 1e-2


@pytest.mark.parametrize("optics", [{}, ABERRATIONS["even Zernike"], ABERRATIONS["magnification"]])
def test_a_flipped_stack_is_marked_and_never_flipped_twice(optics, project):
    project.optics = project.optics.assign(rlnCtfDataAreCtfPremultiplied=0, **optics)
    project.add_group(slice(80, None), rlnCtfDataAreCtfPremultiplied=1)
    star, steps = project.write(), {"pixel_size_angstrom": 5, "normalise": False}
    once = cryorient.preprocess(star, project.folder / "once", **steps)
    twice = cryorient.preprocess(once, project.folder / "twice", **steps)
    assert starfile.read(once.path)["optics"].rlnCtfDataArePhaseFlipped.tolist() == [1, 0]
    first, second = (next(made.batches()).images for made in (once, twice))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first[80:], project.images[80:], atol=1e-4)
    assert correlation(first[:80], project.images[:80]) < 0.9
    assert_same_map(map_of(once), map_of(star))


def test_relion_reads_the_new_stack_from_a_table_of_version_3_0(project, entry, relion_map):
    star = project.write(project.text_of_relion_3_0())
    made = cryorient.preprocess(star, project.folder / "out", box=24, crop=0.1)
    np.testing.assert_allclose(made.poses.origins_angstrom, project.rows[ORIGINS], atol=1e-4)
    theirs = relion_map(made.path, "--ctf", "--ctf_phase_flipped", "--sym", "C2")
    truth = cryorient.read_map(entry.folder / "truth.mrc").resampled(made.grid).density
    assert correlation(theirs, truth) > 0.8


def test_unusable_and_masked_images_stay_finite(project):
    project.images[2, 3, 4] = np.nan
    project.images[5] *= distance_from_centre(40, 2) < 15
    project.store_images()
    project.rows.loc[7, "rlnDefocusU"] = np.nan
    steps = Preprocessing(pixel_size_angstrom=5, phase_flip=False)
    for each in (steps, Preprocessing(box=24)):
        batch = next(ParticleImages(project.write(), each).batches())
        assert np.isfinite(batch.images).all()
        assert np.flatnonzero(batch.weights == 0).tolist() == [2, 7]
        assert not batch.images[[2, 7]].any()
        assert 0.5 < batch.images[5].std() < 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--crop 0.9", "--crop must be"),
        ("--new-pixel-size 0", "pixel size must be"),
        ("--new-pixel-size 0.02", "from 8 to 2048"),
        ("--box 0", "from 8 to 2048"),
        ("--box 32 --new-pixel-size 3 --crop 0.1", "leave out --crop"),
    ],
)
def test_preprocess_refuses(options, message, project, cli):
    output = project.folder / "out"
    assert message in cli.refuses("preprocess", project.write(), "-o", output, *options.split())
    assert not output.exists()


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
