"""The parts of Image2Sphere: equivariance, slow references, and augmentation against RELION."""

from conftest import needs_pytorch

needs_pytorch()

import mrcfile
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import ANGLES, ORIGINS, correlation
from scipy.spatial.transform import Rotation
from torch.nn import functional

from cryorient import point_group, so3_grid
from cryorient.geometry import healpix_views
from cryorient.imaging import distance_from_centre
from cryorient.poses.networks import Architecture, Augmentation, Image2Sphere, outputs, spherical
from cryorient.poses.networks.harmonics import is_order, spherical_harmonics, wigner_matrices

DEGREE = 5
seeds = st.integers(0, 10_000)


def tensor(array):
    return torch.tensor(np.asarray(array), dtype=torch.float32)


def random_rotations(count, seed):
    return Rotation.random(count, rng=seed).as_matrix()


def random_signal(seed, *shape, degree=DEGREE):
    """(…, l, m, n) on SO(3)."""
    used = is_order(degree)[:, :, None] & is_order(degree)[:, None]
    return tensor(np.random.default_rng(seed).normal(size=(*shape, *used.shape)) * used)


def values_at(signal, rotations):
    """The definition, with one dense Wigner matrix."""
    degree = signal.shape[-3] - 1
    norms = np.sqrt(2 * np.arange(degree + 1) + 1)[:, None, None]
    dense = (wigner_matrices(degree, rotations) * norms).reshape(len(rotations), -1)
    return signal.detach().flatten(-3).numpy() @ dense.T


def turned(signal, rotation):
    """With the sphere, or the image's side of SO(3), turned by a rotation."""
    matrices = tensor(wigner_matrices(DEGREE, rotation[None])[0])
    return torch.einsum("lkn,bcl...n->bcl...k", matrices, signal)


def test_harmonics_are_orthonormal():
    values = spherical_harmonics(DEGREE, healpix_views(48))[:, is_order(DEGREE)]
    np.testing.assert_allclose(values.T @ values / len(values), np.eye(36), atol=2e-3)


@given(seeds, st.integers(1, 16))
def test_wigner_matrices_turn_the_harmonics(seed, degree):
    rotations, points = random_rotations(2, seed), random_rotations(5, seed + 1)[:, 0]
    rotations[1] = Rotation.from_euler("ZY", [seed, 180 * (seed % 2)], degrees=True).as_matrix()
    for rotation, matrices in zip(rotations, wigner_matrices(degree, rotations), strict=True):
        moved = np.einsum("lmn,pln->plm", matrices, spherical_harmonics(degree, points))
        expected = spherical_harmonics(degree, points @ rotation.T)
        np.testing.assert_allclose(moved, expected, atol=1e-8)


@pytest.mark.parametrize(("degree", "order"), [(1, 0), (DEGREE, 1), (8, 2)])
def test_the_separable_transform_equals_the_dense_one(degree, order):
    signal = random_signal(0, 2, 3, degree=degree)
    values = spherical.RotationGrid.healpix(degree, order)(signal).flatten(2)
    expected = values_at(signal, so3_grid(order).reshape(-1, 3, 3))
    np.testing.assert_allclose(values, expected, atol=1e-3)


def test_the_relu_keeps_a_positive_signal_and_removes_a_negative_one():
    signal, relu = random_signal(0, 1, 1), spherical.RotationReLU(DEGREE)
    signal[..., 0, DEGREE, DEGREE] = 200
    np.testing.assert_allclose(relu(signal), signal, atol=1e-3)
    assert not relu(-signal).any()


@settings(max_examples=10)
@given(seeds)
def test_the_convolutions_are_equivariant(seed):
    """Turning the sphere by g moves the value at each pose R to R·gᵀ."""
    torch.manual_seed(seed)
    turn, *poses = random_rotations(21, seed)
    lift = spherical.SphereConvolution(DEGREE, 3, 4)
    convolve = spherical.RotationConvolution(DEGREE, 4, 2, point_group("C1"))
    on_sphere = torch.randn(2, 3, DEGREE + 1, 2 * DEGREE + 1) * tensor(is_order(DEGREE))
    for layers in (lift, torch.nn.Sequential(lift, convolve)):
        before, after = layers(on_sphere), layers(turned(on_sphere, turn))
        expected = values_at(before, np.array(poses))
        np.testing.assert_allclose(values_at(after, poses @ turn.T), expected, atol=1e-4)
        assert np.abs(values_at(after, np.array(poses)) - expected).max() > 0.3


@settings(max_examples=10)
@given(seeds)
def test_the_relu_is_equivariant_up_to_aliasing(seed):
    signal, relu = random_signal(seed, 1, 4), spherical.RotationReLU(DEGREE)
    turn = random_rotations(1, seed)[0]
    first, second = relu(turned(signal, turn)), turned(relu(signal), turn)
    assert (first - second).norm() < 0.15 * second.norm()


@pytest.mark.parametrize(("degrees", "tolerance"), [(90, 1e-4), (37, 0.15)])
def test_turning_a_feature_map_turns_the_pose_as_it_turns_an_image(degrees, tolerance):
    torch.manual_seed(0)
    layers = Image2Sphere(Architecture(sphere_channels=3, projection_order=3), 48).spherical.eval()
    turn = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    centres, (y, x) = np.array([[4, 1], [-2, 5], [-3, -4]]), np.mgrid[:20, :20] - 9.5

    def blobs(points):
        return tensor([[np.exp(-((x - a) ** 2 + (y - b) ** 2) / 8) for a, b in points]])

    poses = random_rotations(200, 0)
    before = values_at(layers(blobs(centres)), poses)
    after = layers(blobs(centres @ turn[:2, :2].T))
    assert np.std(values_at(after, poses @ turn.T) - before) < tolerance * np.std(before)
    assert np.std(values_at(after, poses @ turn) - before) > 0.5 * np.std(before)


@pytest.mark.parametrize("group", ["C3", "D2", "T"])
def test_symmetry_mates_get_one_value(group):
    torch.manual_seed(0)
    layer = spherical.RotationConvolution(DEGREE, 2, 1, point_group(group))
    signal, poses = layer(random_signal(0, 1, 2)), random_rotations(10, 0)
    values = np.array([values_at(signal, s @ poses) for s in point_group(group).operators])
    assert np.ptp(values, axis=0).max() < 1e-4 * values.std()


@settings(max_examples=12)
@given(seeds, st.integers(1, 3))
def test_the_nearest_cell_is_that_of_an_exhaustive_search(seed, order):
    rotations = random_rotations(100, seed)
    traces = rotations.reshape(-1, 9) @ so3_grid(order).reshape(-1, 9).T
    cells = outputs.nearest_cells(tensor(rotations), order)
    np.testing.assert_allclose(traces[np.arange(100), cells], traces.max(axis=1), atol=1e-5)


def test_the_loss_is_smoothed_cross_entropy_with_all_symmetry_mates():
    rotations, operators = random_rotations(6, 0), point_group("D3").operators
    logits, target = tensor(np.random.default_rng(0).normal(size=(6, 4608))), torch.zeros(6, 4608)
    for mates in operators[:, None] @ rotations:
        cells = (mates.reshape(-1, 9) @ so3_grid(2).reshape(-1, 9).T).argmax(axis=1)
        target[np.arange(6), cells] += 1 / len(operators)
    np.testing.assert_allclose(
        outputs.pose_loss(logits, tensor(rotations), tensor(operators)),
        functional.cross_entropy(logits, target, reduction="none", label_smoothing=0.1),
        rtol=1e-5,
    )
    mates = tensor(operators @ rotations)
    assert outputs.pose_loss(mates, tensor(rotations), tensor(operators)).max() < 1e-9


def test_a_peak_is_located_more_finely_than_the_grid_and_its_mates_count():
    group, rotations = point_group("C3"), random_rotations(20, 0)
    traces = (group.operators[:, None] @ rotations).reshape(3, 20, 9) @ so3_grid(3).reshape(-1, 9).T
    logits = tensor(150 * traces.max(axis=0))
    found, confidence = outputs.likeliest_poses(logits, tensor(group.operators))
    errors = group.rotation_distance_degrees(found.double().numpy(), rotations)
    assert errors.mean() < 1  # the nearest cell is 3.7° away on average
    assert confidence.min() > 0.95
    measured = outputs.errors_degrees(found, tensor(rotations), tensor(group.operators))
    np.testing.assert_allclose(measured, errors, atol=0.1)


@pytest.mark.parametrize(
    "augmentation",
    [
        Augmentation(shift=0.08, zoom=0, blur=0, erase=0),
        Augmentation(shift=0.08, blur=1, erase=0),
        Augmentation(turn=False, mirror=False, shift=0, zoom=0, blur=0, erase=1),
    ],
)
def test_each_augmented_image_is_relions_projection_at_its_new_label(
    augmentation, project, entry, relion
):
    def projections():
        common = ["--i", entry.folder / "truth.mrc", "--angpix", 5, "--o", "clean"]
        relion(project.folder, "project", *common, "--ang", project.write())
        return mrcfile.read(project.folder / "clean.mrcs")

    torch.manual_seed(0)
    original = projections()
    images, rotations, origins = augmentation(
        tensor(original)[:, None],
        tensor(project.rotations.as_matrix()),
        tensor(project.rows[ORIGINS] / 5),
    )
    project.rows[ANGLES] = Rotation.from_matrix(rotations).as_euler("ZYZ", degrees=True)
    project.rows[ORIGINS] = 5 * origins.numpy()
    images, expected = images[:, 0].numpy(), projections()
    compared = (distance_from_centre(40, 2) < 18) & (images != 0)
    matches = [correlation(a[m], b[m]) for a, b, m in zip(images, expected, compared, strict=True)]
    assert min(matches) > 0.99
    if augmentation.turn:
        assert np.median(list(map(correlation, images, original))) < 0.8
    else:
        assert 0.002 < (images == 0).mean() < 0.04


def test_zoom_moves_the_origin_with_the_particle():
    torch.manual_seed(0)
    y, x = np.mgrid[:41, :41] - 20
    images = tensor(np.exp(-((x + 6) ** 2 + (y - 4) ** 2) / 6)).repeat(50, 1, 1, 1)
    labels = torch.eye(3).repeat(50, 1, 1), tensor([[6, -4]] * 50)
    images, _, origins = Augmentation(zoom=0.3, erase=0)(images, *labels)
    mass = images[:, 0].numpy() * (np.hypot(x, y) < 18)  # the corners hold reflections
    centres = np.array([(mass * axis).sum(axis=(1, 2)) for axis in (x, y)]) / mass.sum(axis=(1, 2))
    np.testing.assert_allclose(-centres.T, origins, atol=0.05)
    assert mass.sum(axis=(1, 2)).max() > 2 * mass.sum(axis=(1, 2)).min()
