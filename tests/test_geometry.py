from dataclasses import replace

import astropy_healpix
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from cryorient import InputError, Poses, point_group, so3_grid
from cryorient.geometry import (
    PointGroup,
    asymmetric_unit,
    euler_from_rotations,
    healpix_views,
    rotations_from_euler,
)
from cryorient.geometry.asymmetric_units import into_relion_unit

ORDERS = {"C1": 1, "c2": 2, "C12": 12, "D2": 4, "d7": 14, "D3Y": 6, "T": 12, "O": 24, "I": 60}
ORDERS |= dict.fromkeys(["I1", "i2", "I3", "I4"], 60)

angle = st.floats(-720, 720) | st.sampled_from([0.0, 90.0, 180.0, 1e-9])
euler = st.tuples(angle, angle, angle).map(np.array)
groups = st.sampled_from(list(ORDERS)).map(point_group)


@given(euler)
def test_euler_angles_match_scipy_and_survive_a_round_trip(angles):
    rotation = rotations_from_euler(angles)
    expected = Rotation.from_euler("ZYZ", angles, degrees=True).as_matrix()
    np.testing.assert_allclose(rotation, expected, atol=1e-12)
    np.testing.assert_allclose(
        rotations_from_euler(euler_from_rotations(rotation)), rotation, atol=1e-9
    )


@pytest.mark.parametrize(("name", "order"), ORDERS.items())
def test_groups_are_closed(name, order):
    operators = point_group(name).operators
    assert len(operators) == order
    products = (operators[:, None] @ operators).reshape(-1, 9)
    assert ((products @ operators.reshape(-1, 9).T > 3 - 1e-9).sum(axis=1) == 1).all()


@pytest.mark.parametrize("name", [name for name in ORDERS if name != "D3Y"])
def test_operators_are_relions(name, relion, tmp_path):
    text = relion(tmp_path, "refine", "--sym", name, "--print_symmetry_ops")
    rows = [line.split() for line in text.splitlines()]
    numbers = [row for row in rows if len(row) == 3 and row[0][-1].isdigit() and "=" not in row]
    theirs = np.array(numbers, float).reshape(-1, 9)
    ours = point_group(name).operators.reshape(-1, 9)
    assert len(theirs) == len(ours)
    assert ((ours @ theirs.T).max(axis=1) > 3 - 1e-3).all()


@pytest.mark.parametrize(
    "name", ["C0", "D", "", "C-1", "C2.5", "I5", "C2v", "D07", "C361", "C" + "9" * 5000]
)
def test_other_names_are_refused(name):
    with pytest.raises(InputError, match=r"not a point group|limit"):
        point_group(name)


@given(groups, euler, euler, st.integers(0, 59))
def test_distance_is_to_the_nearest_symmetry_mate(group, first, second, which):
    a, b = rotations_from_euler(np.array([first, second]))
    mate = group.operators[which % len(group)] @ a
    expected = np.degrees(Rotation.from_matrix(group.operators @ a @ b.T).magnitude().min())
    assert group.rotation_distance_degrees(mate[None], b[None]) == pytest.approx(expected, abs=1e-4)
    assert group.view_distance_degrees(mate[None, :, 2], b[None, :, 2]) <= expected + 1e-4


@pytest.mark.parametrize("nside", [1, 2, 8])
def test_views_are_healpix_centres(nside):
    expected = astropy_healpix.healpix_to_xyz(np.arange(12 * nside**2), nside, order="ring")
    np.testing.assert_allclose(healpix_views(nside), np.transpose(expected), atol=1e-12)


@given(st.integers(1, 14))
def test_views_cover_the_sphere_at_any_nside(nside):
    probes = Rotation.random(200, random_state=0).as_matrix()[:, 2]
    views = healpix_views(nside)
    assert len(views) == 12 * nside**2
    assert np.arccos((probes @ views.T).max(axis=1)).max() < 1.1 / nside


@given(groups, st.integers(0, 1000))
def test_one_mate_of_each_view_is_in_the_asymmetric_unit(group, seed):
    mates = group.operators @ Rotation.random(random_state=seed).as_matrix()[2]
    assert asymmetric_unit(mates, group.operators).sum() == 1


def test_so3_grid_has_the_published_sizes_and_a_limit():
    assert so3_grid(3).shape == (768, 48, 3, 3)
    assert so3_grid(4).size == 9 * 294_912
    assert len(so3_grid(3, "D2")) == pytest.approx(768 / 4, rel=0.05)
    with pytest.raises(InputError, match="0 to 5"):
        so3_grid(9)


def test_poses_state_the_expected_and_received_shape():
    with pytest.raises(ValueError, match=r"\(2, 2\), not \(2, 3\)"):
        Poses(np.zeros((2, 3, 3)), np.zeros((2, 3)))


@given(
    st.sampled_from(["C1", "C5", "D1", "D4", "D5Y", "T", "O", "I", "I4"]), st.integers(0, 2**32 - 1)
)
def test_all_symmetry_mates_have_one_place_in_relions_unit(name, seed):
    group = point_group(name)
    mates = group.operators @ Rotation.random(rng=seed).as_matrix()
    placed = into_relion_unit(mates, group)
    assert np.abs(placed - placed[0]).max() < 1e-9
    assert np.abs(mates - placed[0]).max(axis=(1, 2)).min() < 1e-9


def test_mates_can_be_kept_with_the_group_recorded(entry):
    particles = entry.halves[0][:9]
    given = replace(particles.poses, symmetry=point_group("O"))
    kept = particles.with_poses(given, keep_mates=True).poses
    assert kept.symmetry.name == "O"
    np.testing.assert_allclose(kept.rotations, given.rotations, atol=1e-9)


def test_a_subgroup_on_other_axes_is_neither_moved_nor_recorded(entry):
    particles, about_x = entry.halves[0][:9], PointGroup("C2", point_group("D1").operators)
    posed = particles.with_poses(replace(particles.poses, symmetry=about_x)).poses
    assert posed.symmetry is None
    np.testing.assert_allclose(posed.rotations, particles.poses.rotations, atol=1e-9)
