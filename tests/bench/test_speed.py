import json
import os
import re
from functools import partial
from itertools import cycle, repeat
from types import SimpleNamespace

import pytest
import torch

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from mm_encoder_graphs.bench import isolation, speed, timing
from mm_encoder_graphs.bench.implementations import LoadedModel
from mm_encoder_graphs.bench.report import format_results
from tests.support import flash_attention_3
from tests.support.bench import forked_children, measure_here, results_of, shrink
from tests.support.models import FAMILIES, errors, expected, stock_tower
from tests.support.tuning import table_for

NAMES = ("ours", "ours-eager", "ours-torch", "transformers", "transformers-matmul", "graph")


@pytest.fixture(autouse=True)
def small(monkeypatch, request):
    shrink(monkeypatch)
    if "children" not in request.fixturenames:
        measure_here(monkeypatch)


@pytest.fixture
def children():
    with forked_children():
        yield


def wrap_calls(monkeypatch, wrap):
    """Every implementation's calls return `wrap(name, call, result)`."""
    build = LoadedModel.build

    def wrapped(self, name):
        built = build(self, name)

        def bind(call):
            encode = built.bind(call)
            return lambda: wrap(name, call, encode())

        return built._replace(bind=bind)

    monkeypatch.setattr(LoadedModel, "build", wrapped)


@pytest.fixture
def sabotage(monkeypatch):
    """sabotage(name, change) passes each of that implementation's results through `change`."""
    return lambda victim, change: wrap_calls(
        monkeypatch, lambda name, call, out: change(out) if name == victim else out
    )


def fail(*arguments):
    raise RuntimeError("it broke\nwith details")


def timed(results):
    return {name: list(entry["contenders"]) for name, entry in results["workloads"].items()}


@pytest.mark.parametrize(
    ("model_type", "workloads", "dtype"),
    [
        ("qwen2_vl", ("batch", "jpeg"), torch.float32),
        ("qwen2_5_vl", ("stream",), torch.bfloat16),
        ("qwen3_vl", ("video",), torch.bfloat16),
    ],
    ids=FAMILIES,
)
def test_every_implementation_is_right_and_timed(
    checkpoint, monkeypatch, target, model_type, workloads, dtype
):
    (device, recorder), outputs = target, []
    wrap_calls(monkeypatch, lambda name, call, out: outputs.append((name, call, out)) or out)
    results = results_of(
        checkpoint(model_type),
        device=device,
        dtype=dtype,
        config=CaptureConfig(token_budgets=[16, 64], recorder=recorder),
        workloads=workloads,
        implementations=NAMES,
    )
    assert results["failures"] == []
    assert timed(results) == {name: list(NAMES) for name in workloads}
    assert [row["graphs"] for row in results["startup"].values()] == [2, 0, 2]
    assert results["startup"]["ours"]["kernels"] == ("triton" if device == "cuda" else "torch")
    assert ("graph_mib" in results["startup"]["ours"]) == (device == "cuda")
    for entry in results["workloads"].values():
        assert {row["samples"] for row in entry["contenders"].values()} == {3 * entry["calls"]}

    # Measured again here, so that the test does not rest on the benchmark's own verdict.
    assert {name for name, _, _ in outputs} == set(NAMES)
    for name, call, out in outputs:
        wanted = expected(stock_tower(model_type), call.pixels.cpu().float(), call.grids)
        worst = errors(torch.stack(list(out)), wanted).max()
        assert worst < (5e-5 if dtype == torch.float32 else 5e-2), name


def test_the_figures_follow_from_the_clock(checkpoint, monkeypatch):
    now, delays = [0.0], {"ours": cycle([2, 2, 2, 5]), "transformers": repeat(7)}

    def after(ms, result):
        now[0] += ms / 1e3
        return result

    convolve = torch.nn.Conv3d.forward
    monkeypatch.setattr(torch.nn.Conv3d, "forward", lambda *given: after(1, convolve(*given)))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(speed, "matrix_rate", lambda *given: 1e12)
    wrap_calls(monkeypatch, lambda name, call, out: after(next(delays[name]), out))
    entry = results_of(checkpoint("qwen2_vl"))["workloads"]["batch"]

    # The first call is the check, so the samples of ours are 2, 2 and 5 ms.
    ours, theirs = entry["contenders"].values()
    figures = [ours[key] for key in ("ms", "p50_ms", "p99_ms", "tokens_per_s")]
    assert figures == pytest.approx([2, 2, 4.94, 12 / 0.002])
    assert (theirs["ms"], entry["convolution_share"]) == pytest.approx((8, 1 / 8))
    assert ours["floor_share"] == pytest.approx(entry["flops"] / 1e12 / 0.002)


def test_the_fp32_error_is_that_of_the_worst_token(checkpoint, sabotage):
    def scale_one_token(out):
        out[0][3] *= 1 + 4e-5
        return out

    sabotage("transformers-matmul", scale_one_token)
    results = results_of(checkpoint("qwen2_vl"), implementations=("transformers-matmul",))
    (row,) = results["workloads"]["batch"]["contenders"].values()
    assert (row["error"], row["allowed"]) == pytest.approx((4e-5, 5e-5), rel=0.01)


def test_the_bf16_bound_is_one_and_a_half_times_the_error_of_transformers(checkpoint):
    names = "ours", "transformers-matmul"
    results = results_of(checkpoint("qwen2_vl"), dtype=torch.bfloat16, implementations=names)
    ours, theirs = results["workloads"]["batch"]["contenders"].values()
    assert 1e-3 < theirs["error"] < 5e-2
    assert ours["allowed"] == pytest.approx(1.5 * theirs["error"])


def test_padding_is_what_the_replays_computed(checkpoint):
    config = CaptureConfig(token_budgets=[15], recorder="tape")
    entry = results_of(checkpoint("qwen2_vl"), config=config)["workloads"]["batch"]
    assert entry["tokens"] == 12
    assert [row["padding"] for row in entry["contenders"].values()] == [0.25, 0]


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        (torch.float32, lambda out: [*out[:-1], out[-1] * 1.001]),
        (torch.float32, lambda out: out[:1]),
        (torch.bfloat16, lambda out: [x * 1.03 for x in out]),
        (torch.bfloat16, lambda out: [x * torch.nan for x in out]),
    ],
    ids=["deepstack", "shape", "bf16", "nan"],
)
def test_a_wrong_result_is_not_timed(checkpoint, sabotage, dtype, change):
    sabotage("ours", change)
    results = results_of(checkpoint("qwen3_vl"), dtype=dtype, workloads=("video",))
    assert timed(results) == {"video": ["transformers"]}
    (failure,) = results["failures"]
    assert failure["who"] == "ours"
    assert re.search("differs from transformers' fp32 result|has shape", failure["error"])


def test_failures_at_start_up_and_in_a_call_lose_nothing_else(checkpoint, monkeypatch, sabotage):
    monkeypatch.setattr(VisionEncoder, "capture", fail)
    sabotage("graph", fail)
    results = results_of(checkpoint("qwen2_vl"), implementations=("ours", "transformers", "graph"))
    assert timed(results) == {"batch": ["transformers"]}
    assert format_results(results).splitlines()[-2:] == [
        "FAILED: ours in start-up: RuntimeError: it broke",
        "FAILED: graph in batch: RuntimeError: it broke",
    ]


def test_a_broken_convolution_fails_only_stock_transformers(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.nn.Conv3d, "forward", fail)
    names = "ours", "transformers", "transformers-matmul"
    results = results_of(checkpoint("qwen2_vl"), dtype=torch.bfloat16, implementations=names)
    assert timed(results) == {"batch": ["ours", "transformers-matmul"]}


def test_finished_workloads_are_on_disk_when_a_run_dies(checkpoint, sabotage, tmp_path):
    def die_on_video(out):
        if len(out[0]) != 12:
            raise KeyboardInterrupt
        return out

    sabotage("ours", die_on_video)
    with pytest.raises(KeyboardInterrupt):
        results_of(checkpoint("qwen2_vl"), path=tmp_path / "run.json", workloads=("batch", "video"))
    saved = json.loads((tmp_path / "run.json").read_text())
    assert timed(saved) == {"batch": ["ours", "transformers"]}
    assert not saved["complete"]


@pytest.mark.parametrize("fault", [fail, lambda out: os._exit(3)], ids=["lost device", "crash"])
def test_a_baseline_that_ends_its_process_costs_only_itself(
    checkpoint, monkeypatch, sabotage, tmp_path, children, fault
):
    sabotage("graph", lambda out: out if len(out[0]) == 12 else fault(out))  # after the batch
    monkeypatch.setattr(isolation, "device_works", lambda device: False)
    path, names = tmp_path / "run.json", ["ours", "graph", "transformers"]
    workloads = "batch", "video", "stream"
    results = results_of(
        checkpoint("qwen2_vl"), path=path, workloads=workloads, implementations=names
    )
    rest = ["ours", "transformers"]
    assert timed(results) == {"batch": names, "video": rest, "stream": rest}
    assert [(x["who"], x["during"], x["fatal"]) for x in results["failures"]] == [
        ("graph", "video", True)
    ]
    assert json.loads(path.read_text())["workloads"] == results["workloads"]


def test_a_profile_lists_kernels_longest_first(checkpoint, target):
    device, recorder = target
    config = CaptureConfig(token_budgets=[16], recorder=recorder)
    results = results_of(
        checkpoint("qwen2_vl"),
        device=device,
        config=config,
        implementations=("ours",),
        mode="profile",
    )
    rows = results["workloads"]["batch"]["profiles"]["ours"]
    assert [row["us"] for row in rows] == sorted((row["us"] for row in rows), reverse=True)
    name = "_attention_kernel" if device == "cuda" else "flash_attention_for_cpu"
    assert [row["launches"] for row in rows if name in row["kernel"]] == [2]
    assert rows[0]["kernel"][:40] in format_results(results)


def test_the_graph_fa3_baseline_runs_on_flash_attention_3(checkpoint, monkeypatch, pretend_gpu):
    module, calls = flash_attention_3.install(monkeypatch, "vllm"), []
    attend = module.flash_attn_varlen_func
    module.flash_attn_varlen_func = lambda *a, **k: calls.append(None) or attend(*a, **k)
    for name, uses_it in (("graph", False), ("graph-fa3", True)):
        results = results_of(
            checkpoint("qwen2_5_vl"), dtype=torch.bfloat16, implementations=(name,)
        )
        assert (timed(results), bool(calls)) == ({"batch": [name]}, uses_it)


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "siglip"])
def test_the_compiled_baseline_traces_each_block_without_a_graph_break(
    checkpoint, monkeypatch, pretend_gpu, model_type
):
    def without_inductor(graph, inputs):  # Inductor needs a C++ compiler and most of a minute
        traced.append(graph.code)
        return graph

    traced = []
    flash_attention_3.install(monkeypatch, "vllm")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=without_inductor))
    results = results_of(
        checkpoint(model_type), dtype=torch.bfloat16, implementations=("graph-fa3-compiled",)
    )
    assert (timed(results), results["failures"]) == ({"batch": ["graph-fa3-compiled"]}, [])
    assert {code.count("mm_encoder_graphs.baseline_attention") for code in traced} == {1}


def test_a_named_table_of_triton_kernels_does_not_fail_ours_torch(
    checkpoint, monkeypatch, tmp_path
):
    (table := tmp_path / "table.json").write_text(json.dumps(table_for("qwen2_vl", [(16, {})])))
    monkeypatch.setenv("MM_ENCODER_GRAPHS_TUNING", str(table))
    results = results_of(checkpoint("qwen2_vl"), implementations=("ours-torch",))
    assert (results["failures"], results["startup"]["ours-torch"]["tuning"]) == ([], None)


def test_the_error_is_that_of_the_worst_call(checkpoint, sabotage):
    scales = cycle([1 + 4e-5, 1 + 1e-5])
    sabotage("transformers-matmul", lambda out: [out[0] * next(scales)])
    options = {"workloads": ("stream",), "implementations": ("transformers-matmul",)}
    results = results_of(checkpoint("qwen2_vl"), **options)
    (row,) = results["workloads"]["stream"]["contenders"].values()
    assert row["error"] == pytest.approx(4e-5, rel=0.01)
