from threading import Barrier
from types import SimpleNamespace

import pytest

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from mm_encoder_graphs.bench import callers, speed, timing
from mm_encoder_graphs.bench.report import format_results
from mm_encoder_graphs.engine.requests import Request
from tests.support.bench import measure_here, results_of, shrink


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    shrink(monkeypatch)
    measure_here(monkeypatch)


def measure(checkpoint, target):
    config = CaptureConfig(token_budgets=[4, 32], recorder=target[1])
    options = {"workloads": ("concurrent",), "implementations": ("ours",), "config": config}
    return results_of(checkpoint("qwen3_vl"), device=target[0], **options)


def test_direct_calls_and_submit_are_both_measured(checkpoint, target):
    results = measure(checkpoint, target)
    assert results["failures"] == []
    workload = results["concurrent"]
    assert "concurrent: 8 callers, 4 tokens a request" in format_results(results)
    assert [row["samples"] for row in workload["ways"].values()] == [3 * 8] * 2
    assert workload["ways"]["direct"]["replays_per_request"] == 1
    assert 1 / 8 <= workload["ways"]["submit"]["replays_per_request"] < 1


def test_a_neighbours_result_is_not_timed(checkpoint, target, monkeypatch):
    advance = Request.advance

    def misplace(request, items, result, *rest):
        is_submitted = hasattr(request, "future")
        advance(request, items, result.roll(1, 1) if is_submitted else result, *rest)

    monkeypatch.setattr(Request, "advance", misplace)
    results = measure(checkpoint, target)
    assert "concurrent" not in results
    assert "from transformers' fp32 result" in results["failures"][0]["error"]


def test_a_wait_is_one_calls_and_throughput_is_all_calls_over_the_elapsed_time(
    checkpoint, monkeypatch
):
    def after(ms, call):
        return lambda *given: waited.append(ms / 1e3) or call(*given)

    waited = []
    monkeypatch.setattr(callers, "CALLERS", 1)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(waited)))
    monkeypatch.setattr(VisionEncoder, "submit", after(20, VisionEncoder.submit))
    monkeypatch.setattr(VisionEncoder, "encode_images", after(40, VisionEncoder.encode_images))
    monkeypatch.setattr(Barrier, "wait", after(10, Barrier.wait))  # in a turn, but in no call
    monkeypatch.setattr(speed, "matrix_rate", lambda *given: 1e12)
    submit, direct = measure(checkpoint, ("cpu", "none"))["concurrent"]["ways"].values()
    assert (submit["p50_ms"], submit["requests_per_s"]) == pytest.approx((20, 1 / 0.03))
    assert (direct["p99_ms"], direct["requests_per_s"]) == pytest.approx((40, 1 / 0.05))
