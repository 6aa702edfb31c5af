import json
import time
from itertools import count
from types import SimpleNamespace

import pytest

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from mm_encoder_graphs.bench import callers, targets
from mm_encoder_graphs.cli import main
from mm_encoder_graphs.engine.requests import Request
from tests.support.bench import made_up_results, shrink, side_by_side


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    shrink(monkeypatch)


def measure(checkpoint, target):
    config = CaptureConfig(max_tokens=128, recorder=target[1])
    options = {"workloads": ("concurrent",), "contenders": ("ours",), "config": config}
    return side_by_side(checkpoint("qwen3_vl"), device=target[0], **options)


def test_direct_calls_and_submit_are_both_measured(checkpoint, target):
    results = measure(checkpoint, target)
    assert results["failures"] == []
    workload = results["concurrent"]
    assert (workload["callers"], workload["tokens"]) == (32, 4)
    assert [row["samples"] for row in workload["ways"].values()] == [3 * 32] * 2
    assert workload["ways"]["direct"]["replays_per_request"] == 1
    assert 1 / 32 <= workload["ways"]["submit"]["replays_per_request"] < 1


def test_a_callers_wait_is_timed_from_its_call_to_its_result(checkpoint, monkeypatch):
    monkeypatch.setattr(callers, "CALLERS", 2)
    encoder = VisionEncoder.from_pretrained(checkpoint("qwen2_vl"), "cpu")
    requests, _ = callers.make_requests(encoder)
    out = encoder.encode_images(requests[:1])
    monkeypatch.setattr(encoder, "encode_images", lambda _: time.sleep(0.05) or out)
    direct = callers.measure_concurrent(encoder, requests, lambda _: {}, 0)["ways"]["direct"]
    assert 50 <= direct["p50_ms"] <= direct["p99_ms"]
    assert direct["requests_per_s"] <= 2 / 0.05


def test_a_neighbours_result_is_not_timed(checkpoint, target, monkeypatch):
    advance = Request.advance

    def misplace(request, items, result, *rest):
        is_submitted = hasattr(request, "future")
        advance(request, items, result.roll(1, 1) if is_submitted else result, *rest)

    monkeypatch.setattr(Request, "advance", misplace)
    results = measure(checkpoint, target)
    assert "concurrent" not in results
    assert "from transformers' fp32 result" in results["failures"][0]["error"]


@pytest.mark.parametrize(("rate", "met"), [(199, False), (200, True)])
def test_the_target_is_twice_the_throughput(rate, met):
    ways = {"submit": {"requests_per_s": rate}, "direct": {"requests_per_s": 100}}
    results = made_up_results() | {"concurrent": {"ways": ways}}
    assert targets.speed_targets(results)[0]["met"] is met


def test_the_command_prints_saves_and_compares_it(checkpoint, tmp_path, capsys):
    model, path = str(checkpoint("qwen2_vl")), tmp_path / "run.json"
    command = ["bench", model, "--device", "cpu", "--workloads", "concurrent", "--seconds", "0"]
    assert main([*command, "--json", str(path)]) == 0
    assert "32 callers, 4 tokens a request" in capsys.readouterr().out
    earlier = json.loads(path.read_text())
    earlier["concurrent"]["ways"]["submit"]["requests_per_s"] *= 1e6
    path.write_text(json.dumps(earlier))
    assert main([*command, "--compare", str(path)]) == 1
    assert main([*command, "--contenders", "transformers"]) == 2
    assert "needs the contender ours" in capsys.readouterr().err


def test_throughput_is_all_requests_over_the_elapsed_time(checkpoint, monkeypatch):
    encoder = VisionEncoder.from_pretrained(checkpoint("qwen2_vl"), "cpu")
    requests = callers.make_requests(encoder)[0][:1]
    ticks = count(step=0.25)  # each turn reads it at its start and end, and around its one call
    monkeypatch.setattr(callers, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    for row in callers.measure_concurrent(encoder, requests, lambda _: {}, 0)["ways"].values():
        assert (row["p50_ms"], row["requests_per_s"]) == pytest.approx((250, 1 / 0.75))
