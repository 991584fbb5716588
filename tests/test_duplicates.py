"""One molecule in several rows, and the half sets."""

import numpy as np
import pandas as pd
import pytest
import starfile
from hypothesis import given
from hypothesis import strategies as st
from projects import ORIGINS, Project
from scipy.sparse.csgraph import connected_components

import cryorient

COORDINATES = ["rlnCoordinateX", "rlnCoordinateY"]


def picked(project, places_angstrom, unit_angstrom=5.0, micrograph="a.mrc"):
    """The first rows, picked at (n, 2) places with no origins."""
    rows = project.rows[: len(places_angstrom)].assign(rlnMicrographName=micrograph)
    rows[COORDINATES], rows[ORIGINS] = np.array(places_angstrom) / unit_angstrom, 0.0
    return Project(project.folder, project.optics.copy(), rows, project.images)


def molecules(project):
    return cryorient.read_particles(project.write()).molecules.tolist()


@pytest.mark.parametrize("fault", ["listed", "picked"])
def test_a_molecule_in_both_half_sets_gives_the_fsc_of_single_ones(fault, project):
    project.rows = project.rows.drop(columns="rlnRandomSubset")
    project.rows["rlnMicrographName"] = [f"{i // 10}.mrc" for i in range(120)]
    once = cryorient.reconstruct(project.write(), symmetry="C1", halves=True).half_maps
    project.rows = pd.concat(
        [project.rows.assign(rlnRandomSubset=h) for h in (1, 2)], ignore_index=True
    )
    if fault == "picked":
        spot = np.arange(240) % 120
        project.store_images(images=project.images[spot])
        project.rows[COORDINATES] = np.c_[80 * spot + project.rows.rlnRandomSubset, 80 + spot % 2]
    twice = cryorient.reconstruct(project.write(), symmetry="C1", halves=True).half_maps
    found, expected = (cryorient.fsc(*maps).fsc.values for maps in (twice, once))
    np.testing.assert_allclose(found, expected, atol=0.01)
    assert found[-3:].mean() < 0.5
    assert cryorient.inspect(project.write()).duplicates == 120


def test_only_torn_molecules_leave_the_files_half_sets(project):
    project.rows["rlnRandomSubset"] = [1, 2] * 60
    project.rows.loc[[1, 3, 5], "rlnImageName"] = project.rows.rlnImageName[0]  # symmetry-expanded
    particles = cryorient.read_particles(project.write())
    half = particles.halves()
    assert np.flatnonzero(particles.duplicates).tolist() == [1, 3, 5]
    assert len(set(half[[0, 1, 3, 5]])) == 1
    assert half[6:].tolist() == [0, 1] * 57


@pytest.mark.parametrize("label", ["rlnMicrographPixelSize", "rlnMicrographOriginalPixelSize"])
def test_coordinates_are_in_the_micrographs_pixels(label, project):
    picks = picked(project, [(100, 100), (115, 110), (200, 100)], unit_angstrom=0.8)
    picks.optics[label] = 0.8
    assert molecules(picks) == [0, 0, 2]


def test_origins_bring_two_picks_to_one_molecule(project):
    picks = picked(project, [(100, 100), (160, 100), (100, 160)])
    picks.rows[ORIGINS] = [(-30, 0), (30, 0), (30, 0)]
    assert molecules(picks) == [0, 0, 2]


def test_overlapping_boxes_show_the_unit_of_coordinates(project):
    rng = np.random.default_rng(0)
    micrograph = rng.standard_normal((400, 400), np.float32)
    corners = 28 * np.indices((10, 10)).reshape(2, -1).T + rng.integers(5, 10, (100, 2))
    corners = np.r_[corners, corners[:20] + np.array([3, -2])]
    project.store_images(images=np.array([micrograph[y : y + 40, x : x + 40] for x, y in corners]))
    picks = picked(project, 5.0 * (corners + 20), unit_angstrom=0.9)
    assert molecules(picks) == [*range(100), *range(20)]


@pytest.mark.parametrize("case", ["zeros", "constant", "missing", "one name for all"])
def test_placeholders_are_not_duplicates(case, project):
    places = {"zeros": 0, "constant": 500, "missing": -999}.get(case)
    scattered = np.random.default_rng(0).uniform(100, 300, (120, 2))
    picks = picked(project, scattered if places is None else np.full((120, 2), places))
    assert molecules(picks) == list(range(120))


@given(st.integers(0, 999), st.integers(4, 40))
def test_molecules_are_those_of_every_pair_compared(project, seed, count):
    rng = np.random.default_rng(seed)
    places, micrograph = rng.uniform(100, 300, (count, 2)), rng.integers(3, size=count)
    picks = picked(project, places, micrograph=[f"{m}.mrc" for m in micrograph])
    picks.optics["rlnMicrographPixelSize"] = 5.0
    picks.rows[ORIGINS] = origins = rng.normal(0, 10, (count, 2))
    picks.rows["rlnRandomSubset"] = np.arange(count) % 2 + 1
    near = [np.linalg.norm(p[:, None] - p, axis=2) <= 25 for p in (places, places - origins)]
    label = connected_components((near[0] | near[1]) & (micrograph[:, None] == micrograph))[1]
    particles = cryorient.read_particles(picks.write())
    np.testing.assert_array_equal(particles.molecules, (label[:, None] == label).argmax(axis=1))
    half = particles.halves(seed)
    np.testing.assert_array_equal(half, half[particles.molecules])


def test_a_second_job_of_binned_experimental_picks_is_found(shared, tmp_path):
    tables = starfile.read(shared / "data/betagal/particles_all_ctf.star")
    rows = tables["particles"]
    # Ten more picks, 20 Å from others, in micrograph pixels that the table does not record.
    again = rows[-10:].copy()
    again[["rlnMicrographName", *COORDINATES]] = rows[["rlnMicrographName", *COORDINATES]][
        :10
    ].values
    again["rlnCoordinateX"] += 20 / 0.885
    starfile.write(tables | {"particles": pd.concat([rows[:-10], again])}, tmp_path / "p.star")
    particles = cryorient.read_particles(tmp_path / "p.star", root=shared / "data/betagal")
    assert particles.molecules[particles.duplicates].tolist() == list(range(10))
