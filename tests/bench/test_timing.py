from functools import partial
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mm_encoder_graphs.bench import timing
from mm_encoder_graphs.bench.isolation import Journal
from tests.support.bench import CPU


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when `clock.work(name, seconds)` is called."""
    clock = SimpleNamespace(now=0.0, log=[])

    def work(name, seconds):
        def call():
            clock.now += seconds
            clock.log.append(name)

        return call

    clock.work = work
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_the_order_rotates_and_there_are_at_least_three_rounds(clock):
    times = timing.time_in_turns({name: [clock.work(name, 1)] for name in "abc"}, CPU, seconds=0)
    assert "".join(clock.log) == "abc" + "bca" + "cab"
    assert times["a"].tolist() == [[1], [1], [1]]


def test_the_time_is_shared_evenly(clock):
    passes = {"fast": [clock.work("fast", 1)], "slow": [clock.work("slow", s) for s in (2, 8)]}
    times = timing.time_in_turns(passes, CPU, seconds=200)
    assert clock.now == 200
    assert (times["fast"].shape, times["slow"].shape) == ((100, 1), (10, 2))
    assert len(list(groupby(clock.log))) > 10


def test_one_that_fails_late_is_dropped_whole(clock):
    once = iter([clock.work("b", 1)])
    passes = {"a": [clock.work("a", 1)], "b": [lambda: next(once)()]}
    times = timing.time_in_turns(
        passes, CPU, 0, partial(Journal(CPU).attempt_each, during="a turn")
    )
    assert {name: len(found) for name, found in times.items()} == {"a": 3}


def test_the_typical_time_counts_every_call_and_no_outlier():
    assert timing.typical_seconds(np.array([[1, 1, 10], [1, 99, 10], [1, 1, 10]])) == 4


def test_on_cuda_a_launch_is_timed_from_a_graph_after_the_device_has_finished(clock, monkeypatch):
    queued, released = [], []

    class Recorder:
        def __init__(self, device):
            self.release = lambda: released.append(True)

        def record(self, run):
            run()
            launches = [queued.pop() for _ in list(queued)]
            return lambda: queued.extend(launches)

    def finish(device):
        while queued:
            clock.now += queued.pop()

    monkeypatch.setattr(timing, "CudaRecorder", Recorder)
    monkeypatch.setattr(torch.cuda, "synchronize", finish)
    launches = {"a": [lambda: queued.append(3e-4), lambda: queued.append(5e-4)]}
    times = timing.time_candidates(launches, torch.device("cuda"), 20, timing.run_each)
    assert times == {"a": pytest.approx([300, 500])}
    assert released == [True]


def test_a_profile_counts_the_launches_of_one_call():
    rows = timing.time_by_kernel([partial(torch.cumsum, torch.ones(4), 0)] * 3, CPU)
    assert [row["launches"] for row in rows if row["kernel"] == "aten::cumsum"] == [1]
