import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cryorient.compute.lanes import cos_sin, floor, gather, load, scatter_add, store, total
from cryorient.imaging import Ctf, Grid, resample
from cryorient.imaging.disc import FourierDisc

boxes = st.integers(8, 41)


@pytest.mark.parametrize(
    ("k", "phase", "b_factor", "scale", "from_relion"),
    [
        ((0, 0), 0, 0, 1, 0.1),
        ((5, 0), 0, 0, 1, -0.728153),
        ((0, 5), 0, 0, 1, -0.982209),
        ((7, 4), 0, 0, 1, 0.822987),
        ((7, -4), 0, 0, 1, -0.022020),
        ((7, 4), 45, 100, 0.9, 0.109106),
    ],
)
def test_ctf_has_relions_values(k, phase, b_factor, scale, from_relion):
    ctf = Ctf(*np.array([[15000, 12000, 30, 300, 2.7, 0.1, phase, b_factor, scale]]).T)
    assert ctf.evaluate(np.array(k)[:, None] / 64).item() == pytest.approx(from_relion, abs=2e-5)


@given(boxes)
def test_the_disc_counts_each_frequency_once(box):
    disc = FourierDisc.of(box)
    counts = np.zeros((4 * box, 4 * box))
    for sign in (1, -1):
        np.add.at(counts, tuple(sign * disc.flat.astype(int) + 2 * box), disc.counted.ravel())
    np.testing.assert_array_equal(
        counts, np.hypot(*np.mgrid[: 4 * box, : 4 * box] - 2 * box) < box / 2
    )


@given(boxes, st.integers(-3, 3), st.integers(-3, 3))
def test_an_origin_moves_a_point_away_from_the_centre_by_its_negative(box, x, y):
    disc = FourierDisc.of(box)
    image = disc.to_images(disc.shift_factors(np.array([[x, y]]) / box).reshape(1, -1))[0]
    assert np.unravel_index(image.argmax(), image.shape) == (box // 2 - y, box // 2 - x)


@given(st.integers(30, 41), st.integers(24, 50), st.floats(0.7, 1.2))
def test_resampling_keeps_a_smooth_blob_in_place(old_box, new_box, pixel):
    def blob(grid):
        position = (np.arange(grid.box) - grid.box // 2) * grid.pixel_size_angstrom
        return np.exp(-((position[:, None] - 2) ** 2 + (position + 1) ** 2) / 10)

    source, target = Grid(old_box, 1.0), Grid(new_box, pixel)
    np.testing.assert_allclose(resample(blob(source), source, target), blob(target), atol=0.04)


@numba.njit
def trigonometry(turns, out):
    cos, sin = cos_sin(load(turns, (0,)))
    store(out, (0,), cos)
    store(out, (1,), sin)
    return total(cos)


@given(st.lists(st.floats(-50, 50, width=32), min_size=16, max_size=16))
def test_lanes_cosine_sine_and_total(turns):
    out = np.empty((2, 16), np.float32)
    summed = trigonometry(np.array(turns, np.float32), out)
    angles = 2 * np.pi * np.array(turns)
    np.testing.assert_allclose(out, [np.cos(angles), np.sin(angles)], atol=3e-6)
    assert summed == pytest.approx(np.cos(angles).sum(), abs=1e-4)


@numba.njit
def move_cells(source, target, positions):
    cell = (
        floor(load(positions, (0,))),
        floor(load(positions, (1,))),
        floor(load(positions, (2,))),
    )
    z, y, x = load(positions, (0,)), load(positions, (1,)), load(positions, (2,))
    scatter_add(target, cell, gather(source, cell, 4) + gather(source, cell, 0), (z, y, x, x * y))


@given(st.integers(0, 1000))
def test_lanes_gather_and_scatter_even_where_lanes_collide(seed):
    rng = np.random.default_rng(seed)
    source, positions = rng.random((3, 4, 5, 4), np.float32), 2 * rng.random((3, 16), np.float32)
    target, expected = np.zeros_like(source), np.zeros_like(source)
    move_cells(source, target, positions)
    z, y, x = positions.astype(int)
    weights = [*positions, positions[1] * positions[2]]
    for dz, dy, dx in np.ndindex(2, 2, 2):
        values = source[z, y, x + 1 - dx] * weights[2 * dz + dy][:, None]
        np.add.at(expected, (z + dz, y + dy, x + dx), values)
    np.testing.assert_allclose(target, expected, rtol=1e-5)
