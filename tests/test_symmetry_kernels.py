"""The parts of symmetry detection, against slow references and their own laws."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import special
from scipy.spatial.transform import Rotation

import cryorient
from cryorient.alignment import sampled
from cryorient.geometry import healpix_views, point_group, psi_angles, rotations_from_views
from cryorient.geometry.coverage import view_coverage
from cryorient.geometry.subgroups import contains, maximal_subgroups, rotation_axes
from cryorient.imaging import Grid
from cryorient.initial_model import abinitio
from cryorient.initial_model.abinitio import frequency_marching, maximise
from cryorient.initial_model.sample import draw_sample
from cryorient.maps.projection import padded_transform, slices
from cryorient.particles.sources import HeldSource
from cryorient.simulation.molecules import Molecule, generate_molecule

names = st.one_of(
    st.sampled_from(["T", "O", "I"]),
    st.builds("{}{}".format, st.sampled_from("CD"), st.integers(2, 24)),
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("C7", "C1"),
        ("C12", "C4 C6"),
        ("D2", "C2 C2 C2"),
        ("D6", "C6 D2 D3 D3"),
        ("D7", "C2 C7"),
        ("T", "C3 D2"),
        ("O", "D3 D4 T"),
        ("I", "D3 D5 T"),
    ],
)
def test_maximal_subgroups_are_the_textbooks(name, expected):
    assert sorted(map(str, maximal_subgroups(point_group(name)))) == expected.split()


@given(names)
@settings(max_examples=20)
def test_subgroups_are_closed_and_axes_account_for_every_operator(name):
    group = point_group(name)
    assert sum(fold - 1 for fold, _ in rotation_axes(group.operators)) == len(group) - 1
    for subgroup in maximal_subgroups(group):
        assert len(subgroup) == len(point_group(subgroup.name))
        products = (subgroup.operators[:, None] @ subgroup.operators).reshape(-1, 3, 3)
        identity = np.tile(np.eye(3), (len(products), 1, 1))
        assert subgroup.rotation_distance_degrees(products, identity).max() < 1e-3
        assert contains(name, subgroup.name)
        assert not contains(subgroup.name, name)


def test_coverage_falls_as_views_gather():
    views, c1 = healpix_views(12), point_group("C1")
    assert view_coverage(views, c1) > 0.99
    assert 0.6 < view_coverage(views[np.abs(views[:, 2]) < 0.1], c1) < 0.9
    assert view_coverage(views[views[:, 2] > 0.9], c1) < 0.05
    assert view_coverage(views[views[:, 2] > 0.9], point_group("I")) > 0.9


class Unturned:
    """A generator that leaves each view's in-plane angles where the reference has them."""

    random = np.random.default_rng(0).random

    def uniform(self, _, __, count):
        return np.zeros(count)


def test_the_posterior_is_the_likelihood_summed_over_the_grid(entry, monkeypatch):
    sample = draw_sample(entry.halves[0], 0)
    rng, band, views = np.random.default_rng(0), sample.band(0.75), healpix_views(3)[:41]
    density = maximise(
        sample, sample.training, entry.symmetry, frequency_marching(0.5, 6, 200), rng
    ).density
    batch = sample.images.within(band.radius).read(np.arange(5))
    batch.transforms[:] *= 0.1
    monkeypatch.setattr(abinitio, "DRAWS", 400)
    search = sampled.SampledSearch(band, views, 4, band.nearby_shifts(0), Unturned(), draws=400)
    low_snr = replace(sample, images=HeldSource.of(batch))
    found = abinitio.Model(entry.symmetry, density).align(low_snr, np.arange(5), search)

    direct = rotations_from_views(views)
    in_plane = Rotation.from_euler("z", psi_angles(24)[:, None], degrees=True).as_matrix()
    cells = (np.concatenate([direct, direct * (1, -1, -1)])[:, None] @ in_plane).reshape(-1, 3, 3)
    signal = slices(padded_transform(density), cells[:, :, :2], batch.disc.frequencies)
    signal = (signal * np.floor(batch.disc.counted)).reshape(len(cells), -1)
    real, imaginary, weight = np.moveaxis(batch.transforms, 2, 0).reshape(3, 5, -1)
    match, norm = real @ signal.real.T + imaginary @ signal.imag.T, weight @ np.abs(signal.T) ** 2
    scale = np.linspace(0, 3, 601)[:, None, None]
    prior = ((scale - 1) / abinitio.SCALE.sd) ** 2 / 2
    scores = (2 * scale * match - scale**2 * norm - prior).max(axis=0)
    slow = special.logsumexp(scores, axis=1) - np.log(len(cells))
    assert np.ptp(slow) > 2
    assert found.evidence == pytest.approx(slow, abs=0.15)
    drawn = np.einsum("ndij,cij->ndc", found.rotations, cells).argmax(axis=2)
    mean_drawn = (np.take_along_axis(scores, drawn, axis=1) * found.weights).sum(axis=1)
    assert mean_drawn == pytest.approx((special.softmax(scores, 1) * scores).sum(axis=1), abs=0.3)


@given(st.integers(0, 2**32 - 1))
@settings(max_examples=5)
def test_turning_a_map_moves_its_atoms(seed):
    rng = np.random.default_rng(seed)
    atoms, grid = Molecule(rng.uniform(-6, 6, (8, 3)), np.ones(8)), Grid(40, 0.8)
    frame, centre = Rotation.random(random_state=rng).as_matrix(), rng.uniform(-2, 2, 3)
    moved = Molecule((atoms.positions_angstrom - centre) @ frame, atoms.strengths)
    turned = atoms.density(grid).turned(frame, centre)
    assert cryorient.fsc(turned, moved.density(grid)).correlation > 0.995


def placed(atoms, seed, box=48):
    """A map of the molecule, rotated and moved at random, with that rotation and move."""
    rng, size = np.random.default_rng(seed), atoms.diameter_angstrom
    rotation, move = Rotation.random(random_state=rng).as_matrix(), rng.uniform(-0.1, 0.1, 3) * size
    moved = Molecule(atoms.positions_angstrom @ rotation.T + move, atoms.strengths)
    return moved.density(Grid(box, 1.5 * size / box)), rotation, move


@given(names, st.integers(0, 2**32 - 1))
@settings(max_examples=10)
def test_a_map_is_named_in_any_place(name, seed):
    group = point_group(name)
    density, rotation, move = placed(
        generate_molecule(group, np.random.default_rng(seed)), seed, 64
    )
    found = cryorient.find_symmetry(density)
    assume(found.group or found.self_rotation.ring_fraction < 0.99)
    assert found.group == name
    ours = found.rotation @ group.operators @ found.rotation.T
    identity = np.tile(np.eye(3), (len(group), 1, 1))
    assert group.rotation_distance_degrees(rotation.T @ ours @ rotation, identity).max() < 1.5
    unmoved = (found.centre_angstrom - move) @ rotation  # any point on every axis will do
    assert np.abs(group.operators @ unmoved - unmoved).max() < density.pixel_size_angstrom
    mate = found.aligned.turned(group.operators[-1])
    assert cryorient.fsc(found.aligned, mate).correlation > 0.95
