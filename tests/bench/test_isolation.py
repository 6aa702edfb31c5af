import multiprocessing
import os
import signal
import time

import pytest
import torch

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.bench import isolation
from mm_encoder_graphs.bench.isolation import Journal, run_isolated
from mm_encoder_graphs.bench.tuning import Trial, TuningJob, tune
from mm_encoder_graphs.kernels.registry import REFERENCE
from tests.support.bench import CPU, forked_children
from tests.support.models import VISION
from tests.support.tuning import add_candidates


@pytest.fixture(autouse=True)
def _forked():
    with forked_children():
        yield


def crash(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def lose_the_device(*arguments):
    isolation.device_works = lambda device: False  # only in the child
    raise RuntimeError("an illegal memory access was encountered")


def test_candidates_that_fail_in_any_way_are_named_and_the_rest_is_kept(monkeypatch):
    def impatient(journal, who, *rest, attempt=Journal.attempt):
        # Only the one that hangs gets a short limit, so that a busy machine cannot fail the others.
        assert journal.limit is not None
        journal.limit = 0.1 if "hangs" in who else 600
        return attempt(journal, who, *rest)

    monkeypatch.setattr(Journal, "attempt", impatient)
    add_candidates(
        monkeypatch,
        "proj",
        wrong=lambda *arguments: 1.01 * REFERENCE.proj(*arguments),
        raises=lambda *arguments: 1 / 0,
        crashes=crash,
        hangs=lambda *arguments: time.sleep(3600),
        loses=lose_the_device,
        right=REFERENCE.proj,
    )
    adapter, earlier = (
        adapter_for("qwen2_vl", VISION["qwen2_vl"]),
        multiprocessing.active_children(),
    )
    journal = tune(TuningJob(adapter.spec, adapter.record.parts, CPU, torch.float32, False, 20))

    assert [(x["who"], x["error"][:22], x["fatal"]) for x in journal.failures] == [
        ("proj wrong", "a row differs from pla", False),
        ("proj raises", "ZeroDivisionError: div", False),
        ("proj crashes", "it crashed its process", True),
        ("proj hangs", "it hung: no result wit", True),
        ("proj loses", "RuntimeError: an illeg", True),
    ]
    timed = {trial: list(times) for trial, times in journal.results["timings"].items()}
    assert timed == {Trial(tokens, "proj", False): ["torch", "right"] for tokens in (16, 20)}
    assert set(multiprocessing.active_children()) <= set(earlier)


def test_a_crash_bars_every_later_attempt_but_an_error_only_its_own():
    def measure(journal):
        actions = {"raises": lambda: 1 / 0, "crashes": crash, "works": lambda: 0.0}
        journal.results["first"] = journal.attempt_each(actions, "first")
        journal.results["second"] = journal.attempt_each(dict.fromkeys(actions, int), "second")

    run_isolated(measure, journal := Journal(CPU))
    assert [failure["who"] for failure in journal.failures] == ["raises", "crashes"]
    assert journal.results["first"] == {"works": 0}
    assert list(journal.results["second"]) == ["raises", "works"]


def test_an_asynchronous_error_discards_the_result_of_its_attempt(monkeypatch):
    monkeypatch.setattr(isolation, "synchronize", lambda device: 1 / 0)
    assert (journal := Journal(CPU)).attempt_each({"late": int}, "a call") == {}
    assert [failure["who"] for failure in journal.failures] == ["late"]


@pytest.mark.parametrize(
    ("measure", "error", "message"),
    [(len, TypeError, "has no len"), (crash, ChildProcessError, "exit code -9")],
)
def test_a_failure_outside_any_attempt_reaches_the_caller(measure, error, message):
    with pytest.raises(error, match=message):
        run_isolated(measure, Journal(CPU))


def test_a_child_does_not_outlive_a_supervisor_that_is_killed():
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def hang(journal):
        sender.send(os.getpid())
        time.sleep(120)

    supervisor = context.Process(target=run_isolated, args=(hang, Journal(CPU)))
    supervisor.start()
    sender.close()
    assert receiver.recv() != supervisor.pid
    supervisor.kill()
    # The pipe closes only when the child, which shares it, has gone.
    assert receiver.poll(60)
    with pytest.raises(EOFError):
        receiver.recv()
    supervisor.join()
