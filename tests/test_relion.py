"""Conventions, against RELION's own output."""

from dataclasses import replace

import mrcfile
import numpy as np
import pytest
import starfile
from projects import ABERRATIONS, Project, assert_same_map, correlation, map_of, write_cs

import cryorient
from cryorient.geometry import rotations_from_euler
from cryorient.imaging.disc import FourierDisc
from cryorient.maps.projection import padded_transform, slices

# Makes RELION drop the samples at exactly Nyquist, which it otherwise keeps or drops by rounding.
ALMOST_IDENTITY = {
    "rlnMagMat00": 1.000001,
    "rlnMagMat01": 0,
    "rlnMagMat10": 0,
    "rlnMagMat11": 1.000001,
}


@pytest.fixture
def exact(entry, tmp_path):
    project = Project.from_entry(entry.folder, tmp_path, 400)
    project.optics = project.optics.assign(**ALMOST_IDENTITY)
    return project


def project_with_relion(project, entry, relion):
    """Replace the images by RELION's projections of the entry's map."""
    options = ["--ang", project.write(), "--o", "clean", "--ctf", "--angpix", project.pixel_size]
    relion(project.folder, "project", "--i", entry.folder / "truth.mrc", *options)
    with mrcfile.open(project.folder / "clean.mrcs", permissive=True) as stack:
        project.images = stack.data / stack.data.std()


@pytest.mark.parametrize("group", ["C1", "C2", "C3", "D2", "D7", "T", "O", "I"])
def test_maps_are_relions_in_every_group(group, relion_map, tmp_path):
    cryorient.simulate(None, tmp_path, symmetry=group, particles_per_half=400, box=64, snr=0.02)
    star = tmp_path / "particles_0.star"
    ours, theirs = map_of(star, symmetry=group), relion_map(star, "--ctf", "--sym", group)
    assert correlation(ours, theirs) > 0.995
    assert ours.std() == pytest.approx(theirs.std(), rel=0.01)


@pytest.mark.parametrize("kind", ABERRATIONS)
def test_aberrations_are_applied_as_relion_does(kind, exact, relion_map):
    plain = map_of(exact.write())
    exact.optics = exact.optics.assign(**ABERRATIONS[kind])
    theirs = relion_map(exact.write(), "--ctf")
    ours = map_of(exact.write())
    if kind == "magnification":  # the two differ on which samples near Nyquist are used
        curve = cryorient.fsc(cryorient.Map(ours, 5), cryorient.Map(theirs, 5)).fsc
        assert curve.values[1:14].min() > 0.999
    else:
        assert_same_map(ours, theirs, 5e-3)
    assert correlation(plain, theirs) < 0.98


def test_phase_plate_b_factor_scale_and_confidence_weights(exact, relion_map):
    columns = ["rlnPhaseShift", "rlnCtfBfactor", "rlnCtfScalefactor", "rlnParticleFigureOfMerit"]
    exact.rows[columns] = np.random.default_rng(0).uniform(
        (0, 0, 0.5, 0), (150, 300, 1.5, 1), (400, 4)
    )
    star = exact.write()
    assert_same_map(map_of(star), relion_map(star, "--ctf"), 5e-3)
    assert_same_map(
        map_of(star, confidence_weights=True), relion_map(star, "--ctf", "--fom_weighting"), 5e-3
    )


def test_interleaved_groups_each_get_their_own_optics(exact, relion_map):
    exact.add_group(slice(None, None, 2), rlnVoltage=200, rlnSphericalAberration=1.4)
    theirs = relion_map(exact.write(), "--ctf")
    for table in (exact.optics, exact.rows):
        table["rlnOpticsGroup"] = table.rlnOpticsGroup.map({1: 7, 2: 2})
    assert_same_map(map_of(exact.write()), theirs, 5e-3)


def test_flipped_and_premultiplied_images(exact, relion_map):
    exact.optics["rlnCtfDataArePhaseFlipped"] = 1
    assert_same_map(
        map_of(exact.write()), relion_map(exact.write(), "--ctf", "--ctf_phase_flipped"), 5e-3
    )
    exact.optics = exact.optics.assign(rlnCtfDataArePhaseFlipped=0, rlnCtfDataAreCtfPremultiplied=1)
    assert_same_map(map_of(exact.write()), relion_map(exact.write(), "--ctf"), 5e-3)


def test_detectors_with_different_mtfs(exact, relion_map):
    for name, fall in (("sharp", 0.2), ("soft", 1.7)):
        rows = "".join(f"{k:.4f} {1 - fall * k:.5f}\n" for k in np.linspace(0, 0.5, 501))
        exact.write(
            f"data_\nloop_\n_rlnResolutionInversePixel\n_rlnMtfValue\n{rows}", f"{name}.star"
        )
    exact.optics = exact.optics.assign(
        rlnMtfFileName="sharp.star", rlnMicrographOriginalPixelSize=5
    )
    plain = map_of(exact.write())
    exact.add_group(slice(None, None, 2), rlnMtfFileName="soft.star")
    theirs = relion_map(exact.write(), "--ctf")
    assert_same_map(map_of(exact.write()), theirs, 0.01)
    assert correlation(plain, theirs) < 0.98


def test_simulated_images_are_relions_projections(relion, tmp_path):
    entry = cryorient.simulate(
        None, tmp_path / "entry", particles_per_half=20, box=48, snr=1e6, shift_sd_angstrom=8
    )
    project = Project.from_entry(entry.folder, tmp_path, 20)
    ours = project.images
    project_with_relion(project, entry, relion)
    assert min(map(correlation, ours, project.images)) > 0.995


@pytest.mark.parametrize("phase_shift", [0, 70])
def test_poses_of_relions_projections_are_recovered(phase_shift, project, entry, estimator, relion):
    project.rows["rlnPhaseShift"] = phase_shift
    project_with_relion(project, entry, relion)
    noise = np.random.default_rng(0).normal(0, 0.5, project.images.shape)
    project.store_images(images=(project.images + noise).astype(np.float32))
    star = project.write()
    errors = cryorient.score(cryorient.predict(estimator, star), star, symmetry="C2").to_dict()
    assert errors["within_5_degrees"] == 1
    assert errors["median_error_degrees"] < 1.2
    assert errors["median_shift_error_angstrom"] < 0.3


@pytest.mark.parametrize("kind", ABERRATIONS)
def test_prediction_corrects_the_aberrations_that_relion_does(
    kind, exact, entry, estimator, relion_map
):
    # relion_project leaves most aberrations out, so the images are ours; RELION checks them.
    truth, plain = cryorient.read_map(entry.folder / "truth.mrc"), exact.write(name="plain.star")
    exact.optics = exact.optics.assign(**ABERRATIONS[kind])
    particles, disc = cryorient.read_particles(exact.write()), FourierDisc.of(40)
    optics = particles.optics_groups[0][0].aberrations
    k = optics.magnification_matrix @ disc.flat / 200
    planes = particles.poses.rotations[:, :, :2] @ optics.magnification_matrix
    values = slices(padded_transform(truth), planes, disc.frequencies)
    values = (values * disc.shift_factors(particles.poses.origins_angstrom / 200)).reshape(400, -1)
    images = disc.to_images(
        values * particles.ctf.evaluate(k, optics.even_phase(k)) * np.exp(1j * optics.odd_phase(k))
    )
    noise = np.random.default_rng(0).standard_normal(images.shape, np.float32)
    exact.store_images(images=images + 0.5 * images.std() * noise)
    star = exact.write()
    theirs = cryorient.Map(relion_map(star, "--ctf", "--sym", "C2"), 5)
    assert cryorient.fsc(theirs, truth).fsc.values[1:14].min() > 0.9
    corrected, ignored = (
        cryorient.score(cryorient.predict(estimator, s), star, symmetry="C2").to_dict()
        for s in (star, plain)
    )
    assert corrected["within_5_degrees"] > 0.99
    assert corrected["median_shift_error_angstrom"] < 0.3
    assert corrected["median_error_degrees"] < min(1.2, 0.85 * ignored["median_error_degrees"])


def test_fsc_is_relions(entry, relion, tmp_path):
    for half in (0, 1):
        cryorient.reconstruct(entry.halves[half], tmp_path / f"{half}.mrc")
    text = relion(tmp_path, "image_handler", "--i", "0.mrc", "--fsc", "1.mrc", "--angpix", 5)
    (tmp_path / "fsc.star").write_text(text)
    theirs = starfile.read(tmp_path / "fsc.star").rlnFourierShellCorrelation
    np.testing.assert_allclose(
        cryorient.fsc(tmp_path / "0.mrc", tmp_path / "1.mrc").fsc.values[1:], theirs[1:], atol=0.01
    )


@pytest.mark.parametrize("dialect", ["3.1", "3.0", "stack named .mrc", "cs", "bare stack"])
def test_relion_accepts_predictions(dialect, project, estimator, relion_map):
    if dialect == "stack named .mrc":
        project.store_images("stack.mrc")
    source = project.write(project.text_of_relion_3_0() if dialect == "3.0" else None)
    if dialect == "cs":
        source = write_cs(project.folder / "particles.cs", project.cryosparc_fields())
    if dialect == "bare stack":
        source = cryorient.read_particles(project.folder / "stack.mrcs", pixel_size_angstrom=5)
    output = project.folder / "jobs" / "7" / "poses.star"
    cryorient.predict(estimator, source, output)
    theirs = relion_map(output, *["--ctf"] * (dialect != "bare stack"), folder=project.folder)
    assert correlation(map_of(output), theirs) > 0.98


def local_search(relion, folder, star, reference, group, *options):
    """The particles and the sampled views after one round of `relion_refine`'s local search."""
    usual = "--iter 1 --sigma_ang 3 --healpix_order 3 --pad 1 --random_seed 1 --dont_check_norm"
    files = ["--i", star, "--ref", reference, "--o", "./run", "--sym", group]
    relion(folder, "refine", *files, *usual.split(), "--particle_diameter", 180, *options)
    sampled = starfile.read(folder / "run_it001_sampling.star")["sampling_directions"]
    return folder / "run_it001_data.star", rotations_from_euler(sampled.assign(psi=0))[:, :, 2]


@pytest.mark.parametrize("name", ["C2", "C7", "D1", "D2", "D3", "T", "O", "I", "I1", "I3", "I4"])
def test_poses_are_written_among_relions_directions(name, project, entry, relion):
    particles, group = cryorient.read_particles(project.write()), cryorient.point_group(name)
    particles[:2].save(project.folder / "two.star")
    quick = ["--oversampling", 0, "--offset_range", 0]
    _, sampled = local_search(
        relion, project.folder, "two.star", entry.folder / "truth.mrc", name, *quick
    )
    given = replace(particles.poses, symmetry=group)
    written = particles.with_poses(given).poses.rotations
    assert group.rotation_distance_degrees(written, given.rotations).max() < 1e-4
    cosines = (written[:, :, 2] @ sampled.T).max(axis=1)
    assert cosines.min() > np.cos(np.radians(11))  # the grid's step is 7.5°, and wider at seams
    assert np.median(cosines) > np.cos(np.radians(4))


@pytest.mark.parametrize("group", ["D3", "O"])
def test_relions_local_search_keeps_our_poses(group, relion, tmp_path):
    sizes = {"particles_per_half": 150, "box": 40, "pixel_size_angstrom": 5.0}
    known, new = cryorient.simulate(None, tmp_path, symmetry=group, snr=1, **sizes).halves
    ours = cryorient.predict(cryorient.train(known), new, tmp_path / "poses.star")
    cryorient.reconstruct(known, tmp_path / "map.mrc")
    options = ["--ctf", "--ctf_corrected_ref", "--ini_high", 12, "--offset_range", 1]
    theirs, _ = local_search(relion, tmp_path, "poses.star", "map.mrc", group, *options)
    assert (cryorient.score(theirs, ours).angle_degrees > 20).mean() < 0.02
