"""Steerable coefficients and their kernels, against turning images and trying every angle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import assert_same_map
from scipy import ndimage

from cryorient.classes.averages import add_turned
from cryorient.classes.bispectrum import bispectrum, randomised_pca, strongest_triples
from cryorient.classes.steerable_pca import Components, steerable_pca
from cryorient.classes.whitening import Whitened
from cryorient.diffusion.vector import plane_transforms
from cryorient.imaging.disc import FourierDisc
from cryorient.imaging.fourier_bessel import fourier_bessel_functions
from cryorient.imaging.steerable import Layout, SteerableBasis, in_blocks

DISC = FourierDisc.of(40, 14)
BASIS = SteerableBasis.from_radial(DISC.frequencies, fourier_bessel_functions(DISC))
angles, seeds = st.floats(-7, 7), st.integers(0, 1000)


def blobs(positions):
    """The spectrum of Gaussian blobs at positions in fractions of the box."""
    values = DISC.shift_factors(-positions).sum(axis=0) * np.exp(-((DISC.radii / 6) ** 2))
    return np.stack([values.real, values.imag], axis=1)[None]


def random_coefficients(seed, count):
    rng = np.random.default_rng(seed)
    layout = Layout.of({m: rng.integers(1, 4) for m in rng.permutation(12)[: rng.integers(1, 9)]})
    return layout, rng.normal(size=(count, len(layout), 2)).astype(np.float32).view(np.complex64)[
        ..., 0
    ]


def every_alignment(layout, first, second, turns):
    """Correlations (first, second, mirror, turns)."""
    turned = (
        np.array([second, second.conj()])[:, None]
        * np.exp(1j * np.outer(turns, layout.order_of))[:, None]
    )
    return np.einsum("iq,mtjq->ijmt", first.conj(), turned).real


@given(seeds, st.booleans(), angles)
def test_coefficients_steer_and_shift_as_images_do(seed, mirror, angle):
    positions, origin = (
        np.random.default_rng(seed).uniform(-0.15, 0.15, (5, 2)),
        np.array([[0.03, -0.05]]),
    )
    mirror, angle = np.array([mirror]), np.array([angle])
    original = BASIS.expand(blobs(positions), 0 * origin)
    moved = BASIS.expand(blobs(positions @ plane_transforms(mirror, angle)[0].T - origin), origin)
    assert_same_map(BASIS.layout.turned(original, mirror, angle), moved, 0.01)
    assert_same_map(BASIS.expand(BASIS.synthesise(original), 0 * origin), original, 0.05)


@given(seeds)
def test_pair_alignment_finds_the_best_angle(seed):
    layout, values = random_coefficients(seed, 6)
    found = layout.align(values[:2], values[2:], np.tile(np.arange(4), (2, 1)))
    best = every_alignment(layout, values[:2], values[2:], np.linspace(0, 2 * np.pi, 3000)).max(
        axis=(2, 3)
    )
    reached = (
        layout.turned(values[None, 2:], found.mirror, found.angle_radians) * values[:2, None].conj()
    ).real.sum(axis=2)
    # Of two peaks of nearly one height, the grid of angles may prefer the lower. That is rare.
    shortfall = np.abs(np.array([found.correlation, reached]) - best) / np.abs(best).max()
    assert np.median(shortfall) < 0.03
    assert shortfall.max() < 0.15


@given(seeds, st.sampled_from([8, 24, 48]))
def test_all_pairs_correlation_tries_every_angle_and_mirror(seed, count):
    layout, values = random_coefficients(seed, 23)
    slow = every_alignment(
        layout, values[:3], values[3:], (np.arange(count) + 0.5) * 2 * np.pi / count
    )
    fast = layout.best_correlations(values[:3], in_blocks(values[3:]), count)
    np.testing.assert_allclose(fast[:, :20], slow.max(axis=(2, 3)), atol=1e-4)


@settings(max_examples=10)
@given(seeds, angles)
def test_the_bispectrum_ignores_turns_and_is_conjugated_by_mirrors(seed, angle):
    rng, size = np.random.default_rng(seed), len(BASIS.layout)
    components = Components(BASIS, np.zeros(size, np.float32), rng.random(size, np.float32))
    image = BASIS.expand(blobs(rng.uniform(-0.2, 0.2, (5, 2))), np.zeros((1, 2)))
    images = BASIS.layout.turned(image, np.array([False, False, True]), np.array([0, angle, angle]))
    plain, turned, mirrored = bispectrum(components, images, strongest_triples(components))
    assert_same_map(turned, plain)
    assert_same_map(mirrored, plain.conj())
    assert np.linalg.norm(plain.imag) > 0.01 * np.linalg.norm(plain)


def test_randomised_pca_finds_the_leading_axes():
    rng = np.random.default_rng(0)
    data = (rng.normal(size=(300, 80)) * 0.8 ** np.arange(80)).astype(np.float32)
    overlap = np.linalg.svd(data)[2][:5] @ randomised_pca(data, 5, rng)
    np.testing.assert_allclose(np.abs(overlap), np.eye(5), atol=1e-3)


def test_steerable_pca_recovers_a_planted_variance():
    rng, n = np.random.default_rng(0), 4000
    planted = np.zeros((n, len(BASIS.layout)), np.complex64)
    planted[:, np.flatnonzero(BASIS.layout.order_of == 3)[1]] = rng.normal(0, 2, (n, 2)) @ (1, 1j)
    noise = rng.normal(0, 0.5**0.5, (n, len(DISC), 2, 16))
    whitened = Whitened(
        (BASIS.synthesise(planted) + noise).astype(np.float32), DISC, np.arange(n), np.ones(n)
    )
    components = steerable_pca(whitened, np.zeros((n, 2)))
    assert components.basis.layout.order_of.tolist() == [3]
    assert components.variance[0] == pytest.approx(4, rel=0.1)


@given(seeds, st.integers(12, 21), st.booleans(), angles)
def test_adding_a_turned_image_matches_scipy(seed, box, mirror, angle):
    image, sums = (
        np.random.default_rng(seed).random((1, box, box), np.float32),
        np.ones((2, box, box), np.float32),
    )
    transform = plane_transforms(np.array([mirror]), np.array([angle]))
    add_turned(sums, np.array([1]), image, np.array([0]), transform)
    xy = np.indices((box, box))[::-1] - box // 2
    expected = ndimage.map_coordinates(
        image[0], np.tensordot(transform[0].T, xy, 1)[::-1] + box // 2, order=1
    )
    np.testing.assert_allclose(
        sums[1], 1 + expected * (np.hypot(*xy) <= (box - 1) // 2 - 1), atol=1e-4
    )
