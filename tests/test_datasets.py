"""`preprocess` and `ParticleImages`."""

import mrcfile
import numpy as np
import pytest
import starfile
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import ABERRATIONS, ORIGINS, assert_same_map, correlation, map_of

import cryorient
from cryorient import ParticleImages, Preprocessing
from cryorient.imaging import distance_from_centre


def images_of(source, **steps):
    return next(ParticleImages(source, Preprocessing(**steps)).batches(1000)).images[:, 0]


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
