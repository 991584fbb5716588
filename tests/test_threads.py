"""Maps over threads."""

import threading

import numpy as np
import pytest
from conftest import skip_unless
from threadpoolctl import threadpool_info

import cryorient
from cryorient.compute.threads import parallel_map, same_threads, use_threads


def test_a_block_can_keep_its_threads():
    with use_threads(2), same_threads():
        used = [parallel_map(lambda _: threading.current_thread(), range(4)) for _ in range(5)]
    threads = set().union(*used)
    assert len(threads) <= 2
    assert not any(thread.is_alive() for thread in threads)


def test_a_map_inside_another_does_not_take_its_threads():
    def inner_threads(_):
        return set(parallel_map(lambda _: threading.current_thread().name, range(4)))

    with use_threads(4), same_threads():
        first, second = parallel_map(inner_threads, range(2))
    pools = [{name.rpartition("_")[0] for name in names} for names in (first, second)]
    assert not pools[0] & pools[1]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_users_functions_get_the_jobs_threads_for_blas(threads, entry):
    seen = []

    def note_threads():
        seen.append(
            {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
        )

    def predictor(images):
        note_threads()
        return np.tile(np.eye(3), (len(images), 1, 1))

    def trainer(_):
        note_threads()
        return predictor

    has_pool = any(pool["user_api"] == "blas" for pool in threadpool_info())
    skip_unless(has_pool, "needs a BLAS whose threads can be set, which Apple's is not")
    particles = entry.halves[0][:200]
    estimator = cryorient.train(particles, method=trainer, box=16, threads=threads)
    cryorient.predict(estimator, particles, threads=threads)
    assert seen == [{threads}] * 3

    class OwnEstimator:
        def fit(self, _):
            note_threads()
            return self

        def predict(self, particles):
            note_threads()
            return particles.poses

    seen.clear()
    estimator = cryorient.train(particles, method=OwnEstimator(), threads=threads)
    cryorient.predict(estimator, particles, threads=threads)
    assert seen == [{threads}] * 2
