import json
from functools import partial

import pytest
import torch

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from mm_encoder_graphs.bench.contenders import Lineup
from mm_encoder_graphs.bench.tables import format_results
from mm_encoder_graphs.tuning import isolation
from tests.support import flash_attention_3
from tests.support.bench import shrink, side_by_side
from tests.support.models import FAMILIES
from tests.support.tuning import table_for

CONTENDERS = ("ours", "ours-eager", "ours-torch", "transformers", "transformers-matmul", "graph")


@pytest.fixture(autouse=True)
def small(monkeypatch):
    shrink(monkeypatch)


@pytest.fixture
def sabotage(monkeypatch):
    """sabotage(name, change) passes each of that contender's results through `change`."""

    def install(victim, change):
        build = Lineup.build

        def changed(self, name):
            contender = build(self, name)

            def bind(call):
                encode = contender.bind(call)
                return lambda: change(encode())

            return contender._replace(bind=bind) if name == victim else contender

        monkeypatch.setattr(Lineup, "build", changed)

    return install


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
def test_every_contender_is_right_and_timed(checkpoint, target, model_type, workloads, dtype):
    device, recorder = target
    results = side_by_side(
        checkpoint(model_type),
        device=device,
        dtype=dtype,
        config=CaptureConfig(token_budgets=[16, 64], recorder=recorder),
        workloads=workloads,
        contenders=CONTENDERS,
    )
    assert results["failures"] == []
    assert timed(results) == {name: list(CONTENDERS) for name in workloads}
    assert [row["graphs"] for row in results["startup"].values()] == [2, 0, 2]
    assert results["startup"]["ours"]["kernels"] == ("triton" if device == "cuda" else "torch")
    assert ("graph_mib" in results["startup"]["ours"]) == (device == "cuda")
    for entry in results["workloads"].values():
        assert entry["convolution_share"] > 0
        for row in entry["contenders"].values():
            assert row["error"] <= row["allowed"]
            assert row["samples"] == 3 * entry["calls"]
            assert 0 < row["p50_ms"] <= row["p99_ms"]
            assert row["tokens_per_s"] == pytest.approx(1e3 * entry["tokens"] / row["ms"])
            rate = entry["flops"] / row["ms"] / 1e9
            assert row["floor_share"] == pytest.approx(rate / results["matrix_tflops"])


def test_padding_is_what_the_replays_computed(checkpoint):
    config = CaptureConfig(token_budgets=[15], recorder="tape")
    entry = side_by_side(checkpoint("qwen2_vl"), config=config)["workloads"]["batch"]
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
    results = side_by_side(checkpoint("qwen3_vl"), dtype=dtype, workloads=("video",))
    assert timed(results) == {"video": ["transformers"]}
    (failure,) = results["failures"]
    assert (failure["who"], failure["error"].split(":")[0]) == ("ours", "Mismatch")


def test_failures_at_start_up_and_in_a_call_lose_nothing_else(checkpoint, monkeypatch, sabotage):
    monkeypatch.setattr(VisionEncoder, "capture", fail)
    sabotage("graph", fail)
    results = side_by_side(checkpoint("qwen2_vl"), contenders=("ours", "transformers", "graph"))
    assert timed(results) == {"batch": ["transformers"]}
    assert format_results(results).splitlines()[-2:] == [
        "FAILED: ours in start-up: RuntimeError: it broke",
        "FAILED: graph in batch: RuntimeError: it broke",
    ]


def test_a_broken_convolution_fails_only_stock_transformers(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.nn.Conv3d, "forward", fail)
    contenders = "ours", "transformers", "transformers-matmul"
    results = side_by_side(checkpoint("qwen2_vl"), dtype=torch.bfloat16, contenders=contenders)
    assert timed(results) == {"batch": ["ours", "transformers-matmul"]}


def test_finished_workloads_are_on_disk_when_a_run_dies(checkpoint, sabotage, tmp_path):
    def die_on_video(out):
        if len(out[0]) != 12:
            raise KeyboardInterrupt
        return out

    sabotage("ours", die_on_video)
    with pytest.raises(KeyboardInterrupt):
        side_by_side(checkpoint("qwen2_vl"), tmp_path / "run.json", workloads=("batch", "video"))
    saved = json.loads((tmp_path / "run.json").read_text())
    assert timed(saved) == {"batch": ["ours", "transformers"]}
    assert not saved["complete"]


def test_a_new_process_goes_on_when_the_device_is_lost(checkpoint, monkeypatch, sabotage, tmp_path):
    sabotage("graph", fail)
    monkeypatch.setattr(isolation, "device_works", lambda device: False)
    path, contenders = tmp_path / "run.json", ("ours", "graph", "transformers")
    results = side_by_side(
        checkpoint("qwen2_vl"), path, workloads=("image-64",), contenders=contenders
    )
    assert timed(results) == {"image-64": ["ours", "transformers"]}
    assert [failure["who"] for failure in results["failures"]] == ["graph"]
    assert json.loads(path.read_text())["workloads"] == results["workloads"]


def test_a_profile_lists_kernels_longest_first(checkpoint, target):
    device, recorder = target
    config = CaptureConfig(token_budgets=[16], recorder=recorder)
    results = side_by_side(
        checkpoint("qwen2_vl"), device=device, config=config, contenders=("ours",), profile=True
    )
    rows = results["workloads"]["batch"]["profiles"]["ours"]
    assert [row["us"] for row in rows] == sorted((row["us"] for row in rows), reverse=True)
    name = "_attention_kernel" if device == "cuda" else "flash_attention_for_cpu"
    assert [row["launches"] for row in rows if name in row["kernel"]] == [2]
    assert rows[0]["kernel"][:40] in format_results(results)


def test_the_rival_runs_on_flash_attention_3(checkpoint, monkeypatch, pretend_card):
    module, calls = flash_attention_3.install(monkeypatch, "vllm"), []
    attend = module.flash_attn_varlen_func
    module.flash_attn_varlen_func = lambda *a, **k: calls.append(None) or attend(*a, **k)
    for contender, uses_it in (("graph", False), ("graph-fa3", True)):
        results = side_by_side(
            checkpoint("qwen2_5_vl"), dtype=torch.bfloat16, contenders=(contender,)
        )
        assert (timed(results), bool(calls)) == ({"batch": [contender]}, uses_it)


def test_the_compiled_rival_traces_each_block_whole(checkpoint, monkeypatch, pretend_card):
    def without_inductor(graph, inputs):  # which needs a C++ compiler and most of a minute
        traced.append(graph.code)
        return graph

    traced = []
    flash_attention_3.install(monkeypatch, "vllm")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=without_inductor))
    results = side_by_side(
        checkpoint("qwen2_5_vl"), dtype=torch.bfloat16, contenders=("graph-fa3-compiled",)
    )
    assert (timed(results), results["failures"]) == ({"batch": ["graph-fa3-compiled"]}, [])
    assert {code.count("mm_encoder_graphs.baseline_attention") for code in traced} == {1}


def test_a_named_table_of_triton_kernels_does_not_fail_ours_torch(
    checkpoint, monkeypatch, tmp_path
):
    (table := tmp_path / "table.json").write_text(json.dumps(table_for("qwen2_vl", [(16, {})])))
    monkeypatch.setenv("MM_ENCODER_GRAPHS_TUNING", str(table))
    results = side_by_side(checkpoint("qwen2_vl"), contenders=("ours-torch",))
    assert (results["failures"], results["startup"]["ours-torch"]["tuning"]) == ([], None)
