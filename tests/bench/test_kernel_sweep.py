from types import SimpleNamespace

import pytest
import torch
from triton.runtime.errors import OutOfResources

from mm_encoder_graphs.bench import isolation, kernel_cases, kernel_sweep, timing
from mm_encoder_graphs.bench.kernel_cases import KernelCase
from mm_encoder_graphs.bench.report import Report
from mm_encoder_graphs.bench.tables import format_results
from mm_encoder_graphs.engine.cases import Case
from mm_encoder_graphs.engine.tape import TapeRecorder
from tests.support.bench import settings_for

KERNELS = {"attention", "qkv", "proj", "mlp_up", "mlp_down"}
KERNELS |= {"add_norm", "rope", "activate", "write_pixels"}


def run_in_this_process(measure, journal, watch):
    """Replaces `run_isolated`, which has its own tests, since patches do not reach its worker."""
    try:
        measure(journal)
    except isolation.DeviceLost:
        run_in_this_process(measure, journal, watch)


@pytest.fixture
def sweep(monkeypatch):
    def run(model, **changes):
        settings = settings_for(model, **changes)
        return kernel_sweep.measure_kernels(settings, Report("kernels", settings, None))

    monkeypatch.setattr(kernel_sweep, "run_isolated", run_in_this_process)
    return run


@pytest.mark.parametrize(
    ("model_type", "extra"), [("qwen2_5_vl", set()), ("qwen3_vl", {"add_positions"})]
)
def test_every_candidate_is_right_and_can_be_captured(
    checkpoint, monkeypatch, sweep, device, model_type, extra
):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    monkeypatch.setattr(kernel_cases, "PATCHES", {device: (16,)})
    monkeypatch.setattr(kernel_cases, "ELEMENTS", (16384,))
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
    def run(shipped, reference=torch.neg, **candidates):
        negate = Case((torch.ones(2, 3),), reference)
        case = KernelCase("negate", "2 rows", negate, candidates, shipped)
        monkeypatch.setattr(kernel_sweep, "kernel_cases", lambda *given: [case])
        monkeypatch.setattr(kernel_sweep, "why_unusable", lambda *given: None)
        return sweep("random:qwen2-vl-2b")

    return run


def test_a_candidate_that_does_not_fit_is_no_failure_but_a_wrong_one_is(sweep_of):
    results = sweep_of("right", large=too_large, idle=lambda x: x, right=torch.neg_)
    assert [failure["who"] for failure in results["failures"]] == ["idle"]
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
        "large"
    ]


def test_a_lost_device_costs_the_sweep_one_candidate(sweep_of, monkeypatch):
    monkeypatch.setattr(isolation, "device_works", lambda device: False)
    results = sweep_of("first", first=torch.neg, broken=lambda x: 1 / 0, last=torch.neg)
    assert list(results["kernels"][0]["candidates"]) == ["first", "last"]
    assert [failure["who"] for failure in results["failures"]] == ["broken"]


@pytest.mark.parametrize("device_survives", [True, False])
def test_a_reference_that_fails_is_blamed_on_no_candidate(sweep_of, monkeypatch, device_survives):
    monkeypatch.setattr(isolation, "device_works", lambda device: device_survives)
    results = sweep_of("right", reference=lambda x: 1 / 0, right=torch.neg)
    assert [failure["who"] for failure in results["failures"]] == ["the fp32 reference"]
    assert results["kernels"][0]["candidates"] == {}
    assert "negate" in format_results(results)
