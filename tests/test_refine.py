"""`refine`: poses from elsewhere, polished locally."""

import numpy as np
import pytest
from projects import ANGLES, ORIGINS
from scipy.spatial.transform import Rotation

import cryorient


def turn(project, degrees):
    """Put every pose off by this angle, about a random axis."""
    axes = np.random.default_rng(0).normal(size=(len(project.rows), 3))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    turned = project.rotations * Rotation.from_rotvec(degrees * axes, degrees=True)
    project.rows[ANGLES] = turned.as_euler("ZYZ", degrees=True)


def test_rough_rotations_are_polished_and_gain_origins(project, model, cli):
    truth, output = project.write(name="truth.star"), project.folder / "refined.star"
    turn(project, 14)
    project.rows = project.rows.drop(columns=ORIGINS)
    cli("refine", model, project.write(), "-o", output)
    # Scored without the symmetry: each pose stays by the mate that it came as.
    result = cryorient.score(output, truth, symmetry="C1").to_dict()
    assert result["within_5_degrees"] > 0.97
    assert result["median_error_degrees"] < 1.5
    assert result["median_shift_error_angstrom"] < 0.7
    assert cryorient.read_particles(output).aligned_resolution_angstrom > 0


def test_the_search_is_local_and_the_range_widens_it(project, estimator):
    truth = project.write(name="truth.star")
    turn(project, 42)
    shares = [
        cryorient.score(
            cryorient.refine(estimator, project.write(), range_degrees=degrees),
            truth,
            symmetry="C2",
        ).to_dict()["within_5_degrees"]
        for degrees in (0, 45)
    ]
    assert shares[0] < 0.6
    assert shares[1] > 0.95


def test_an_origin_far_outside_the_prior_is_kept(project, estimator):
    project.images[7] = np.roll(project.images[7], 6, axis=1)
    project.store_images()
    project.rows.loc[7, "rlnOriginXAngst"] -= 6 * project.pixel_size
    refined = cryorient.refine(estimator, project.write()).poses
    np.testing.assert_allclose(refined.origins_angstrom[7], project.rows[ORIGINS].loc[7], atol=3)


def test_an_unusable_image_keeps_its_pose(project, estimator):
    project.images[3] = 0
    project.store_images()
    refined = cryorient.refine(estimator, project.write()).poses
    np.testing.assert_allclose(refined.rotations[3], project.rotations[3].as_matrix(), atol=1e-9)
    assert refined.confidence[3] == 0


@pytest.mark.parametrize(
    ("dropped", "options", "message"),
    [(ANGLES, [], "poses are missing"), ([], ["--range", 90], "--range must be from 0 to 45")],
)
def test_refusals(dropped, options, message, project, model, cli):
    project.rows = project.rows.drop(columns=dropped)
    output = project.folder / "refined.star"
    assert message in cli.refuses("refine", model, project.write(), "-o", output, *options)
    assert not output.exists()
