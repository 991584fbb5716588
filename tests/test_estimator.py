import json
import pickle

import numpy as np
import pytest
import starfile
from projects import ANGLES, ORIGINS, Project
from scipy import ndimage

import cryorient
from cryorient import Estimator, InputError, LikelihoodEstimator


def figures(estimator, star, group="C2"):
    return cryorient.score(cryorient.predict(estimator, star), star, symmetry=group).to_dict()


def test_held_out_poses_and_shifts_are_found(estimator, entry):
    assert isinstance(estimator, Estimator)
    result = figures(estimator, entry.halves[1])
    assert result["within_5_degrees"] > 0.98
    assert result["median_error_degrees"] < 1.5
    assert result["median_shift_error_angstrom"] < 0.7


@pytest.mark.parametrize(("group", "box"), [("C1", 45), ("D7", 56), ("T", 56), ("I", 80)])
def test_other_groups_and_an_odd_box(group, box, tmp_path):
    entry = cryorient.simulate(
        None, tmp_path, symmetry=group, particles_per_half=300, box=box, snr=0.3
    )
    assert (
        figures(cryorient.train(entry.halves[0]), entry.halves[1], group)["within_5_degrees"] > 0.97
    )


def test_confidence_tells_right_from_wrong_on_faint_particles(tmp_path):
    entry = cryorient.simulate(None, tmp_path, particles_per_half=1000, box=48, snr=0.025, seed=2)
    predicted = cryorient.predict(cryorient.train(entry.halves[0]), entry.halves[1])
    right = cryorient.score(predicted, entry.halves[1]).angle_degrees < 5
    confidence = predicted.poses.confidence
    assert 0.3 < right.mean() < 0.9
    assert confidence.mean() == pytest.approx(right.mean(), abs=0.12)
    assert right[confidence > np.median(confidence)].mean() > right.mean() + 0.1


def test_poses_in_the_input_are_never_read(project, estimator):
    expected = cryorient.predict(estimator, project.write()).poses
    project.rows[ANGLES + ORIGINS] = "unreadable"
    np.testing.assert_array_equal(
        cryorient.predict(estimator, project.write()).poses.rotations, expected.rotations
    )


def test_a_pose_depends_on_neither_threads_nor_company_nor_units(project, entry, estimator):
    expected = cryorient.predict(estimator, entry.halves[1], threads=1).poses[:120]
    scales = np.random.default_rng(0).uniform(0.01, 100, (120, 1, 1))
    project.store_images(images=((project.images + 5) * scales).astype(np.float32))
    project.rows = project.rows[::-1]
    poses = cryorient.predict(estimator, project.write(), threads=3).poses[::-1]
    assert (
        np.quantile(
            entry.symmetry.rotation_distance_degrees(poses.rotations, expected.rotations), 0.95
        )
        < 0.05
    )


def test_a_single_particle(entry, estimator):
    assert figures(estimator, entry.halves[1][[7]])["mean_error_degrees"] < 5


def test_picks_further_off_centre_than_in_training(project, estimator):
    moves = np.random.default_rng(0).integers(-5, 6, (120, 2))
    moved = [
        np.roll(image, move[::-1], (0, 1))
        for image, move in zip(project.images, moves, strict=True)
    ]
    project.store_images(images=np.array(moved))
    project.rows[ORIGINS] -= moves * project.pixel_size
    assert figures(estimator, project.write())["within_5_degrees"] > 0.95


def test_noise_does_not_widen_the_search(project, estimator):
    project.store_images(images=np.random.default_rng(0).standard_normal((120, 40, 40), np.float32))
    assert (
        estimator._adapted(cryorient.read_particles(project.write()))[2] == estimator.model_.origins
    )


def test_other_noise_than_in_training(project, estimator):
    noise = np.random.default_rng(0).normal(size=project.images.shape)
    blotches = 25 * ndimage.gaussian_filter(noise, (0, 3, 3), mode="wrap")
    project.store_images(images=(project.images + blotches).astype(np.float32))
    assert figures(estimator, cryorient.read_particles(project.write()))["within_5_degrees"] > 0.9


@pytest.mark.parametrize(("box", "pixel_size"), [(30, 7.0), (64, 3.0), (36, 5.0)])
def test_other_pixels_than_in_training(box, pixel_size, entry, estimator, tmp_path):
    truth = cryorient.read_map(entry.folder / "truth.mrc")
    other = cryorient.simulate(
        truth, tmp_path, particles_per_half=100, box=box, pixel_size_angstrom=pixel_size, snr=0.5
    )
    result = figures(estimator, other.halves[0])
    assert result["within_5_degrees"] > 0.95
    assert result["median_shift_error_angstrom"] < 1


def test_the_distribution_peaks_at_the_pose_and_expands_by_symmetry(entry, estimator):
    particles = entry.halves[1][:6]
    truth = particles.poses.rotations
    unit = estimator.pose_distribution(particles)
    whole = estimator.pose_distribution(particles, expand_symmetry=True)
    assert whole.probabilities.shape == (6, 36_864)
    assert len(unit.rotations) == 36_864 // 2
    for distribution in (unit, whole):
        np.testing.assert_allclose(distribution.probabilities.sum(axis=1), 1, atol=1e-4)
        peaks = distribution.rotations[distribution.probabilities.argmax(axis=1)]
        assert entry.symmetry.rotation_distance_degrees(peaks, truth).max() < 10
    near = np.einsum("cij,nij->nc", whole.rotations, truth) > 1 + 2 * np.cos(np.radians(20))
    np.testing.assert_allclose((whole.probabilities * near).sum(axis=1), 0.5, atol=0.05)


def test_noise_aligned_to_a_model_gets_no_resolution(entry, estimator, tmp_path, cli):
    project = Project.from_entry(entry.folder, tmp_path, 400)
    project.store_images(images=np.random.default_rng(0).standard_normal((400, 40, 40), np.float32))
    cryorient.predict(estimator, project.write(), tmp_path / "poses.star")
    assert (
        10 <= starfile.read(tmp_path / "poses.star")["particles"].cryorientAlignedResolution[0] < 20
    )
    assert "not gold-standard" in cli(
        "reconstruct", tmp_path / "poses.star", "--halves", "-o", tmp_path / "map.mrc"
    )
    halves = json.loads((tmp_path / "map_fsc.json").read_text())["halves"]
    assert np.mean(halves["fsc"][3:12]) > 0.143  # the bias is real
    assert halves["resolution_0143_angstrom"] is None
    assert halves["resolution_05_angstrom"] is None


def test_training_on_noise_or_on_too_little_is_refused(project):
    project.store_images(images=np.random.default_rng(0).standard_normal((120, 40, 40), np.float32))
    with pytest.raises(InputError, match="half maps do not agree"):
        cryorient.train(project.write())
    with pytest.raises(InputError, match="at least 20"):
        cryorient.train(cryorient.read_particles(project.write())[:5])


def test_a_saved_model_predicts_what_the_fitted_one_does(entry, tmp_path):
    fitted = LikelihoodEstimator("C2").fit(entry.halves[0])
    fitted.save(tmp_path / "model")
    first, second = (
        e.predict(entry.halves[1][:20])
        for e in (fitted, LikelihoodEstimator.load(tmp_path / "model"))
    )
    np.testing.assert_array_equal(first.rotations, second.rotations)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_other_files_are_refused_and_never_unpickled(model, tmp_path):
    path = tmp_path / "model"
    for content in (pickle.dumps(Trap(tmp_path / "sprung")), b"", model.read_bytes()[:-100]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="is not a model"):
            cryorient.load_estimator(path)
    assert not (tmp_path / "sprung").exists()
