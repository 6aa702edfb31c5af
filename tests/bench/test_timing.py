from contextlib import nullcontext, suppress
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mm_encoder_graphs.bench import timing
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
    times = timing.interleave({name: [clock.work(name, 1)] for name in "abc"}, CPU, seconds=0)
    assert "".join(clock.log) == "abc" + "bca" + "cab"
    assert times["a"].tolist() == [[1], [1], [1]]


def test_contenders_share_the_time_evenly(clock):
    passes = {"fast": [clock.work("fast", 1)], "slow": [clock.work("slow", s) for s in (2, 8)]}
    times = timing.interleave(passes, CPU, seconds=200)
    assert clock.now == 200
    assert (times["fast"].shape, times["slow"].shape) == ((100, 1), (10, 2))
    assert len(list(groupby(clock.log))) > 10


def test_a_contender_that_fails_late_is_dropped_whole(clock):
    once = iter([clock.work("b", 1)])
    passes = {"a": [clock.work("a", 1)], "b": [lambda: next(once)()]}
    times = timing.interleave(passes, CPU, 0, lambda name: suppress(StopIteration))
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
    times = timing.time_candidates(launches, torch.device("cuda"), 20, nullcontext)
    assert times == {"a": pytest.approx([300, 500])}
    assert released == [True]


def test_a_short_action_is_repeated_and_its_time_is_that_of_one_run(clock):
    assert timing.median_seconds(clock.work("a", 2**-10), CPU) == 2**-10
    assert len(clock.log) > 4
