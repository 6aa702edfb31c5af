import itertools
import threading
import time
from contextlib import closing

from mm_encoder_graphs.batch.prefetch import MAX_PREFETCH_BYTES, MAX_PREFETCH_ITEMS, prefetch


def test_results_keep_their_order_even_when_each_passes_the_bound():
    def work(item, stop):
        time.sleep(item % 3 / 1000)
        return item

    assert list(prefetch(work, range(300), lambda _: 2 * MAX_PREFETCH_BYTES, 4)) == list(range(300))


def test_the_number_of_prefetched_items_is_bounded():
    endless = itertools.count()
    with closing(prefetch(lambda item, _: item, endless, lambda _: 0, 2)) as results:
        next(results)
    assert next(endless) == MAX_PREFETCH_ITEMS


def test_the_prefetched_bytes_are_bounded():
    begun = []
    results = prefetch(
        lambda item, _: begun.append(item), range(99), lambda _: MAX_PREFETCH_BYTES, 2
    )
    with closing(results):
        next(results)
        time.sleep(0.1)
    assert len(begun) <= 4


def test_work_runs_ahead_and_closing_stops_it():
    running, stopped = threading.Event(), []

    def work(item, stop):
        if item:
            running.set()
            stopped.append(stop.wait(30))

    with closing(prefetch(work, range(2), lambda _: 0, 2)) as results:
        next(results)
        assert running.wait(30)
    assert stopped == [True]
