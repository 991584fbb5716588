"""`classify3d` on a GPU and on a cluster, against this process alone."""

import numpy as np
import pytest
from mixtures import domain, mixture, molecule, share_right, without
from test_cluster import address, cluster  # noqa: F401
from test_devices import both, mock  # noqa: F401

import cryorient
from cryorient.refinement import class_fitting


@pytest.fixture
def particles(tmp_path, monkeypatch):
    """More than are learnt from."""
    monkeypatch.setattr(class_fitting, "LARGEST_SAMPLE", 500)
    atoms = molecule()
    return mixture(tmp_path, [atoms, without(atoms, domain(atoms, (0, 0, 1), 0.15))], [400, 200])


def assert_alike(first, second):
    assert share_right(first.particles) > 0.95
    assert np.mean(first.labels == second.labels) > 0.98


def test_on_a_gpu(both, particles):  # noqa: F811
    assert_alike(*both(lambda: cryorient.classify3d(particles)))


def test_on_a_cluster(address, particles):  # noqa: F811
    assert_alike(
        cryorient.classify3d(particles, scheduler=address), cryorient.classify3d(particles)
    )
