import multiprocessing
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.bench.isolation import Journal, run_isolated
from mm_encoder_graphs.bench.trials import Trial, TuningJob
from tests.support.models import VISION
from tests.support.tuning import run_trials_with_faults

CPU = torch.device("cpu")


def test_candidates_that_fail_in_any_way_are_named_and_the_rest_is_kept():
    adapter, journal = adapter_for("qwen2_vl", VISION["qwen2_vl"]), Journal(CPU)
    job = TuningJob(adapter.spec, adapter.record.parts, CPU, torch.float32, False, 20)
    run_isolated(partial(run_trials_with_faults, job), journal)

    assert [(x["who"], x["error"][:22], x["fatal"]) for x in journal.results["failures"]] == [
        ("proj wrong", "a row differs from pla", False),
        ("proj raises", "ZeroDivisionError: div", False),
        ("proj crashes", "it crashed its process", True),
        ("proj hangs", "it hung: no result wit", True),
        ("proj loses", "RuntimeError: an illeg", True),
    ]
    timed = {trial: list(times) for trial, times in journal.results["timings"].items()}
    assert timed == {Trial(tokens, "proj", False): ["torch", "right"] for tokens in (16, 20)}
    assert multiprocessing.active_children() == []


def test_an_error_outside_any_candidate_reaches_the_caller():
    with pytest.raises(TypeError, match="has no len"):
        run_isolated(len, Journal(CPU))


def test_a_worker_does_not_outlive_a_supervisor_that_is_killed():
    program = (
        "import torch; from tests.support.tuning import hang, isolation;"
        "isolation.run_isolated(hang, isolation.Journal(torch.device('cpu')))"
    )
    command, root = [sys.executable, "-c", program], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as supervisor:
        assert int(supervisor.stdout.readline()) != supervisor.pid
        supervisor.kill()
        # The pipe closes only when the worker, which shares it, has gone.
        assert supervisor.communicate(timeout=60)[0] == b""
