import itertools
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from mm_encoder_graphs.batch import pipeline
from mm_encoder_graphs.batch.pipeline import Decoded, encode_all
from mm_encoder_graphs.engine import scheduler
from mm_encoder_graphs.engine.transfer import StreamMark
from tests.support.media_files import noise

BUDGET = 64


@pytest.fixture
def encoder(make_encoder, monkeypatch):
    monkeypatch.setattr(pipeline, "MIN_ROUND_PATCHES", 1)
    return make_encoder("qwen2_vl", token_budgets=[BUDGET])


def picture(encoder, seed=0, side=56):
    """By default it has four tokens."""
    return encoder.prepare_images([noise(seed, side, side)])


def count_requests(encoder, monkeypatch):
    """Returns a function that waits for so many requests, and then for a moment more."""
    submit, arrived = encoder.submit, threading.Semaphore(0)
    monkeypatch.setattr(encoder, "submit", lambda items: (submit(items), arrived.release())[0])

    def stops_after(count):
        assert all(arrived.acquire(timeout=60) for _ in range(count))
        return not arrived.acquire(timeout=0.1)

    return stops_after


def test_each_input_gets_its_own_outcome_in_order(encoder):
    def read(number, stop):
        time.sleep(number % 3 / 1000)
        return Decoded(picture(encoder, number), lambda output: output) if number % 4 else "kept"

    outcomes = list(encode_all(encoder, range(20), read))
    assert [number for number, _ in outcomes] == list(range(20))
    for number, outcome in outcomes:
        if number % 4:
            wanted = encoder.encode_images(picture(encoder, number)).embeddings.cpu()
            torch.testing.assert_close(outcome.embeddings, wanted, rtol=1e-4, atol=1e-4)
        else:
            assert outcome == "kept"


@pytest.mark.parametrize(("side", "submitted", "replays"), [(56, 4 * BUDGET // 4, 6), (476, 1, 0)])
def test_a_busy_encoder_is_given_four_rounds_which_share_replays(
    encoder, monkeypatch, side, submitted, replays
):
    monkeypatch.setattr(pipeline, "_MAX_READERS", 1)  # or the first input may overtake the room
    decoded = Decoded(picture(encoder, side=side), lambda output: "written")
    stops_after = count_requests(encoder, monkeypatch)
    with ThreadPoolExecutor(1) as pool, encoder.engine.lock:
        outcomes = pool.submit(list, encode_all(encoder, range(submitted + 2), lambda *_: decoded))
        assert stops_after(submitted)
    assert [outcome for _, outcome in outcomes.result()] == ["written"] * (submitted + 2)
    assert encoder.stats().replays <= replays


@pytest.mark.parametrize(("side", "submitted"), [(56, 4 * BUDGET // 4), (420, 4)])
def test_a_slow_disk_holds_the_encoder_back(encoder, monkeypatch, side, submitted):
    disk = threading.Event()
    decoded = Decoded(picture(encoder, side=side), lambda output: disk.wait(60))
    stops_after = count_requests(encoder, monkeypatch)
    with ThreadPoolExecutor(1) as pool:
        outcomes = pool.submit(list, encode_all(encoder, range(submitted + 2), lambda *_: decoded))
        has_stopped = stops_after(submitted)
        disk.set()
    assert has_stopped
    assert len(outcomes.result()) == submitted + 2


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUESTS", 5), ("MAX_PIXEL_BYTES", 40_000)])
def test_a_full_queue_costs_no_input(encoder, monkeypatch, limit, value):
    monkeypatch.setattr(scheduler, limit, value)
    decoded = Decoded(picture(encoder), lambda output: "written")
    outcomes = encode_all(encoder, range(30), lambda *_: decoded)
    assert [outcome for _, outcome in outcomes] == ["written"] * 30


def test_inputs_are_taken_as_they_are_needed_and_closing_stops_their_work(encoder):
    endless, running, stopped = itertools.count(), threading.Event(), []

    def read(number, stop):
        if number:
            running.set()
            stopped.append(stop.wait(60))

    with closing(encode_all(encoder, endless, read)) as outcomes:
        next(outcomes)
        assert running.wait(60)
    assert next(endless) == scheduler.MAX_REQUESTS
    assert set(stopped) == {True}


def test_closing_cancels_the_requests_that_wait(encoder, monkeypatch):
    decoded, requests = Decoded(picture(encoder), pytest.fail), []
    monkeypatch.setattr(encoder, "submit", lambda _: requests.append(Future()) or requests[-1])
    stops_after = count_requests(encoder, monkeypatch)
    with closing(encode_all(encoder, range(99), lambda n, _: decoded if n else "kept")) as outcomes:
        next(outcomes)
        assert stops_after(4 * BUDGET // 4)
    assert all(request.cancelled() for request in requests)


def test_a_fatal_device_error_is_raised_and_is_no_inputs_outcome(encoder, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access")

    decoded = Decoded(picture(encoder), pytest.fail)
    monkeypatch.setattr(encoder.engine, "run", fail)
    [(_, outcome)] = encode_all(encoder, [0], lambda *_: decoded)
    assert isinstance(outcome, RuntimeError)
    monkeypatch.setattr(StreamMark, "wait_on_host", fail)  # a fatal error fails every later call
    with pytest.raises(RuntimeError, match="illegal memory access"):
        next(encode_all(encoder, range(9), lambda *_: decoded))


def test_results_that_wait_for_a_slow_row_hold_the_encoder_back(encoder, monkeypatch):
    decoded, is_read = Decoded(picture(encoder), lambda output: "result"), threading.Event()
    stops_after = count_requests(encoder, monkeypatch)

    def read(number, stop):
        assert number or is_read.wait(60)
        return decoded

    with ThreadPoolExecutor(1) as pool:
        outcomes = pool.submit(list, encode_all(encoder, range(200), read, size_of=lambda _: 1))
        has_stopped = stops_after(4 * BUDGET // 4)
        is_read.set()
        assert outcomes.result(60) == [(number, "result") for number in range(200)]
    assert has_stopped


def test_rows_are_read_ahead_by_their_size(encoder, monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_READERS", 2)
    for size, ahead in [(1 << 20, 64), (1 << 30, 4)]:
        endless = itertools.count()
        outcomes = encode_all(encoder, endless, lambda *_: None, lambda _, size=size: size)
        with closing(outcomes):
            assert len(list(itertools.islice(outcomes, 100))) == 100
        assert next(endless) == 99 + ahead
