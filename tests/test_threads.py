"""Maps over threads."""

import threading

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
