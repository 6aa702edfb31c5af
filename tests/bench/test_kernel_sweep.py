from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from triton.runtime.errors import OutOfResources

from mm_encoder_graphs.bench import isolation, kernel_sweep, timing
from mm_encoder_graphs.bench.kernel_sweep import Column, measure_kernels
from mm_encoder_graphs.bench.report import format_results
from mm_encoder_graphs.engine.cases import Case
from mm_encoder_graphs.engine.tape import TapeRecorder
from tests.support.bench import measure_here, results_of

KERNELS = {"attention", "qkv", "proj", "mlp_up", "mlp_down"}
KERNELS |= {"add_norm", "rope", "activate", "write_pixels"}


@pytest.fixture
def sweep(monkeypatch):
    measure_here(monkeypatch)
    return partial(results_of, measure=measure_kernels, mode="kernels")


@pytest.mark.parametrize(
    ("model_type", "extra"),
    [
        ("qwen2_5_vl", set()),
        ("qwen3_vl", {"add_positions"}),
        ("glm4v", {"add_positions"}),
        ("glm_ocr", set()),
    ],
)
def test_every_candidate_is_right_and_can_be_captured(
    checkpoint, monkeypatch, sweep, device, model_type, extra
):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    monkeypatch.setattr(kernel_sweep, "PATCHES", {device: (16,)})
    monkeypatch.setattr(kernel_sweep, "ELEMENTS", (16384,))
    taped = set()

    def on_tape(launches, *how):
        # The tape cannot see a raw Triton launch, so only the PyTorch candidates are recorded.
        for name in launches.keys() & {"torch", "flash, dense"}:
            TapeRecorder().record(*launches[name])()
            taped.add(name)
        return {name: [1.0] for name in launches}

    if device == "cpu":
        monkeypatch.setattr(kernel_sweep, "time_candidates", on_tape)
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    results = sweep(checkpoint(model_type), device=device, dtype=dtype)
    assert results["failures"] == []
    assert {case["kernel"] for case in results["kernels"]} == KERNELS | extra
    for case in results["kernels"]:
        checked = {name for name, row in case["candidates"].items() if "error" in row}
        assert case["shipped"] in checked
        assert len(checked) >= 3
    assert taped == ({"torch", "flash, dense"} if device == "cpu" else set())


def too_large(x):
    raise OutOfResources(200_000, 101_376, "shared memory")


@pytest.fixture
def sweep_of(monkeypatch, sweep):
    def run(shipped, reference=torch.neg, shapes=("2 rows",), **candidates):
        negate = Case((torch.ones(2, 3),), reference)
        columns = [Column("negate", shape, negate, candidates, shipped) for shape in shapes]
        monkeypatch.setattr(kernel_sweep, "columns_of", lambda *given: columns)
        monkeypatch.setattr(kernel_sweep, "why_unusable", lambda *given: None)
        return sweep("random:qwen2-vl-2b")

    return run


def test_a_candidate_that_does_not_fit_is_no_failure_but_a_wrong_one_is(sweep_of):
    results = sweep_of("right", large=too_large, idle=lambda x: x, right=torch.neg_)
    assert [failure["who"] for failure in results["failures"]] == ["negate idle"]
    candidates = results["kernels"][0]["candidates"]
    assert list(candidates) == ["large", "right"]
    assert "shared memory" in candidates["large"]["unavailable"]
    large, right = format_results(results).split("\n\n")[1].splitlines()[1:]
    assert large.split() == ["large", "n/a"]
    assert right.endswith("*<")


def test_each_candidate_gets_its_own_time_and_error(sweep_of, monkeypatch):
    now = [0.0]

    def candidate(microseconds, error):
        def negate(x):
            now[0] += microseconds / 1e6
            return -x * torch.tensor([[1], [1 + error]])

        return negate

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    results = sweep_of("slow", slow=candidate(30, 0), fast=candidate(20, 5e-5))
    slow, fast = results["kernels"][0]["candidates"].values()
    assert slow == pytest.approx({"us": 30, "error": 0})
    assert fast == pytest.approx({"us": 20, "error": 5e-5}, rel=0.01)
    table = format_results(results).split("\n\n")[1].splitlines()[1:]
    assert [line.split() for line in table] == [["slow", "30", "*"], ["fast", "20", "<"]]


def test_the_shipped_config_must_fit(sweep_of):
    assert [failure["who"] for failure in sweep_of("large", large=too_large)["failures"]] == [
        "negate large"
    ]


def test_a_lost_device_costs_the_sweep_one_candidate(sweep_of, monkeypatch):
    monkeypatch.setattr(isolation, "device_works", lambda device: False)
    launches = count()

    def breaks_at_the_second_shape(x):
        return -x if next(launches) < 2 else 1 / 0  # one check and one timing come first

    candidates = {"first": torch.neg, "broken": breaks_at_the_second_shape, "last": torch.neg}
    results = sweep_of("first", shapes="abc", **candidates)
    assert [(x["shape"], "broken" in x["candidates"]) for x in results["kernels"]] == [
        ("a", True),
        ("b", False),
        ("c", False),
    ]
    assert list(results["kernels"][1]["candidates"]) == ["first", "last"]
    assert [(x["who"], x["during"]) for x in results["failures"]] == [("negate broken", "b")]


@pytest.mark.parametrize("device_survives", [True, False])
def test_a_reference_that_fails_is_blamed_on_no_candidate(sweep_of, monkeypatch, device_survives):
    monkeypatch.setattr(isolation, "device_works", lambda device: device_survives)
    results = sweep_of("right", reference=lambda x: 1 / 0, right=torch.neg)
    assert [failure["who"] for failure in results["failures"]] == ["negate's fp32 reference"]
    assert results["kernels"][0]["candidates"] == {}
    assert "negate" in format_results(results)
