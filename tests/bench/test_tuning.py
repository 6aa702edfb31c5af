import pytest
import torch

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.bench import tuning
from mm_encoder_graphs.bench.isolation import Journal
from mm_encoder_graphs.bench.tuning import Trial, TuningJob, find_winners, sizes_of
from mm_encoder_graphs.kernels.registry import REFERENCE
from tests.support.models import VISION
from tests.support.tuning import add_candidates


def job_for(largest_budget=64, device="cpu"):
    adapter = adapter_for("qwen2_5_vl", {"hidden_size": 1280})
    names = adapter.record.parts
    return TuningJob(adapter.spec, names, torch.device(device), torch.float32, True, largest_budget)


@pytest.mark.parametrize(
    ("largest", "sizes"),
    [(8, [8]), (64, [64]), (300, [64, 256, 300]), (8192, [64, 256, 1024, 4096])],
)
def test_no_size_above_the_largest_budget_is_timed(largest, sizes):
    assert job_for(largest, "cuda").sizes == sizes


@pytest.mark.parametrize(
    ("fused", "dropped", "winner", "speedup"),
    [
        ([98, 98], set(), "cublas", 1),
        ([80, 80], set(), "fused-64x64", 1.25),
        ([50, 200], set(), "cublas", 1),
        ([80, 80], {"qkv fused-64x64"}, "cublas", 1),
        ([200, 200], {"qkv cublas"}, "fused-64x64", 1),
    ],
    ids=["within noise", "faster", "as much slower elsewhere", "failed later", "default failed"],
)
def test_the_default_gives_way_only_to_a_clear_gain(fused, dropped, winner, speedup):
    timings = {Trial(16, "qkv", False): {"fused-64x64": fused, "cublas": [100, 100]}}
    (found,) = find_winners(job_for(), timings, dropped)
    assert (found.name, found.speedup) == (winner, pytest.approx(speedup))


def test_small_gains_count_together():
    gains = {"qkv": 98, "proj": 98, "mlp_up": 99.5}
    timings = {
        Trial(16, stage, False): {"cublas": [100], "fused-64x64": [time]}
        for stage, time in gains.items()
    }
    names = [winner.name for winner in find_winners(job_for(), timings, set())]
    assert names == ["fused-64x64", "fused-64x64", "cublas"]


def test_each_size_and_weight_layout_has_its_own_winner():
    timings = {
        Trial(16, "mlp_down", False): {"cublas": [2], "fused-64x64-tma": [1]},
        Trial(16, "mlp_down", True): {"cublas": [2], "cublas-padded": [1]},
        Trial(64, "mlp_down", False): {"cublas": [1], "fused-64x64-tma": [2]},
    }
    assert timings.keys() < set(job_for().trials())
    assert sizes_of(job_for(), find_winners(job_for(), timings, set())) == [
        (16, {"mlp_down": "fused-64x64-tma"}, {"mlp_down": "cublas-padded"}),
        (64, {"mlp_down": "cublas"}, {}),
    ]


def test_attention_is_timed_on_one_frame_and_on_many():
    spec = adapter_for("qwen2_vl", {}).spec
    assert tuning._grids(Trial(1024, "frame_attention", False), spec) == [(1, 64, 64), (7, 24, 24)]
    assert tuning._grids(Trial(1024, "qkv", False), spec) == [(16, 16, 16)]


@pytest.mark.parametrize("other", [Trial(64, "mlp_up", False), Trial(16, "mlp_up", True)])
def test_a_gain_at_another_size_or_weight_layout_does_not_count(other):
    timings = {
        Trial(16, "mlp_up", False): {"cublas": [100], "fused-64x64": [98]},
        other: {"cublas": [100], "fused-64x64": [50]},
    }
    names = [winner.name for winner in find_winners(job_for(), timings, set())]
    assert names == ["cublas", "fused-64x64"]


def test_a_trial_times_each_candidate_itself_on_the_trials_weights(monkeypatch):
    adapter, launched, timed = adapter_for("qwen2_5_vl", VISION["qwen2_5_vl"]), [], []
    spec = adapter.spec
    job = TuningJob(spec, adapter.record.parts, torch.device("cpu"), torch.float32, False, 4)

    def bind_attention(*arguments):
        attend = REFERENCE.frame_attention(*arguments)
        return lambda qkv, out: (launched.append("frame_attention"), attend(qkv, out))

    def mlp_down(x, layer, *rest):
        launched.append(("mlp_down", layer.weight.shape[1]))
        return REFERENCE.mlp_down(x, layer, *rest)

    def time_candidates(launches, *arguments, **options):
        for name, (launch,) in launches.items():
            launched.clear()
            launch()
            timed.append((name, set(launched)))
        return {}

    add_candidates(monkeypatch, "frame_attention", watched=bind_attention)
    add_candidates(monkeypatch, "mlp_down", watched=mlp_down)
    monkeypatch.setattr(tuning, "time_candidates", time_candidates)
    tuning.run_trials(job, Journal(job.device, {"timings": {}}))
    assert spec.padded_mlp_width > spec.mlp_width
    assert [(name, ran) for name, ran in timed if ran or name == "watched"] == [
        ("watched", {"frame_attention"}),
        ("watched", {("mlp_down", spec.padded_mlp_width)}),
        ("watched", {("mlp_down", spec.mlp_width)}),
    ]


def test_a_new_child_does_not_repeat_the_trials_that_are_done(monkeypatch):
    adapter = adapter_for("qwen2_vl", VISION["qwen2_vl"])
    job = TuningJob(
        adapter.spec, adapter.record.parts, torch.device("cpu"), torch.float32, False, 20
    )
    add_candidates(monkeypatch, "proj", other=REFERENCE.proj)
    done, remaining = job.trials()
    timings = {done: {"torch": [7.0]}}
    tuning.run_trials(job, Journal(job.device, {"timings": timings}))
    assert (timings[done], list(timings[remaining])) == ({"torch": [7.0]}, ["torch", "other"])
