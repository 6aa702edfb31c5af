import pytest
import torch
from triton.runtime.errors import OutOfResources

from mm_encoder_graphs.bench import kernel_cases, kernel_sweep, report
from mm_encoder_graphs.bench.kernel_cases import Case
from mm_encoder_graphs.bench.report import Report
from mm_encoder_graphs.bench.tables import format_results
from mm_encoder_graphs.capture.tape import TapeRecorder
from tests.support.bench import settings_for

ROW_KERNELS = {"add_norm", "rope", "activate", "linear_activate", "write_pixels"}


def sweep(model, **changes):
    settings = settings_for(model, **changes)
    return kernel_sweep.measure_kernels(settings, Report("kernels", settings, None))


@pytest.mark.parametrize(
    ("model_type", "extra"), [("qwen2_5_vl", set()), ("qwen3_vl", {"add_positions"})]
)
def test_every_candidate_is_right_and_can_be_captured(
    checkpoint, monkeypatch, device, model_type, extra
):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    monkeypatch.setattr(kernel_cases, "TOKENS", {device: (4,)})
    monkeypatch.setattr(kernel_cases, "ELEMENTS", (16384,))
    monkeypatch.setattr(kernel_cases, "TILINGS", (kernel_cases.Tiling(128, 64, 4, 2),))

    def on_tape(launch, device):
        # The tape cannot see a raw Triton launch, but it does vouch for the PyTorch candidates.
        if "_reference" in repr(launch):
            TapeRecorder().record(launch)()
        return 1e-6

    if device == "cpu":
        monkeypatch.setattr(kernel_sweep, "kernel_seconds", on_tape)
    dtype = torch.bfloat16 if device == "cuda" else torch.float16
    results = sweep(checkpoint(model_type), device=device, dtype=dtype)
    assert results["failures"] == []
    assert {case["kernel"] for case in results["kernels"]} == {"attention"} | ROW_KERNELS | extra
    for case in results["kernels"]:
        assert case["candidates"][case["shipped"]]["us"] > 0
        assert sum("us" in row for row in case["candidates"].values()) >= 3


def too_large(x):
    raise OutOfResources(200_000, 101_376, "shared memory")


@pytest.fixture
def sweep_of(monkeypatch):
    def run(shipped, **candidates):
        case = Case("negate", "2 rows", (torch.ones(2, 3),), torch.neg, candidates, shipped)
        monkeypatch.setattr(kernel_sweep, "kernel_cases", lambda *given: [case])
        monkeypatch.setattr(kernel_sweep, "why_unusable", lambda *given: None)
        return sweep("random:qwen2-vl-2b")

    return run


def test_a_candidate_that_does_not_fit_is_no_failure_but_a_wrong_one_is(sweep_of):
    results = sweep_of("right", large=too_large, idle=lambda x: None, right=torch.neg_)
    assert [failure["who"] for failure in results["failures"]] == ["idle"]
    candidates = results["kernels"][0]["candidates"]
    assert list(candidates) == ["large", "right"]
    assert "shared memory" in candidates["large"]["unavailable"]
    large, right = format_results(results).split("\n\n")[1].splitlines()[1:]
    assert large.split() == ["large", "n/a"]
    assert right.endswith("*<")


def test_the_shipped_config_must_fit(sweep_of):
    assert [failure["who"] for failure in sweep_of("large", large=too_large)["failures"]] == [
        "large"
    ]


def test_a_lost_device_ends_the_sweep_with_its_results(sweep_of, monkeypatch):
    monkeypatch.setattr(report, "device_works", lambda device: False)
    results = sweep_of("first", first=torch.neg, broken=lambda x: 1 / 0, last=torch.neg)
    assert list(results["kernels"][0]["candidates"]) == ["first"]
    assert [failure["who"] for failure in results["failures"]] == ["broken"]
