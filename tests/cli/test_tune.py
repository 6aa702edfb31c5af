import json
from importlib.resources import files
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from mm_encoder_graphs import cli, load_output
from mm_encoder_graphs.bench import tuning
from mm_encoder_graphs.engine.cases import Case
from mm_encoder_graphs.kernels.registry import CANDIDATES, REFERENCE
from tests.support.bench import measure_here
from tests.support.kernels import interpreted
from tests.support.models import assert_matches, errors, expected, random_pixels, stacked
from tests.support.tuning import add_candidates, table_for

# Photographs that scikit-image ships: by Stefan van der Walt and Rachel Michetti, both CC0.
PHOTOGRAPHS = [files("skimage") / "data" / name for name in ("chelsea.png", "coffee.png")]
FEW_CANDIDATES = "torch", "cublas", "fused-64x64", "last-tile-64x64"


@pytest.fixture(autouse=True)
def workspace(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def run(command, model, options):
    return cli.main([command, str(model), *map(str, options)])


@pytest.mark.usefixtures("no_start_up_check")
def test_later_encoders_follow_what_tune_found(
    checkpoint, make_encoder, device, monkeypatch, capfd
):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    if device == "cpu":  # the interpreter is slow, so it gets only the smallest tiles
        measure_here(monkeypatch)
        for stage, candidates in CANDIDATES.items():
            few = {name: x for name, x in candidates.items() if name in FEW_CANDIDATES}
            monkeypatch.setitem(CANDIDATES, stage, few)
    Path("small.toml").write_text("token_budgets = [2, 4]")
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    options = ["--device", device, "--dtype", dtype, "--kernels=triton", "--config=small.toml"]
    assert run("tune", checkpoint("qwen2_vl"), options) == 0
    printed, (path,) = capfd.readouterr(), Path.cwd().glob("cache/**/*.json")
    (size,) = json.loads(path.read_text())["sizes"]
    assert "5/5" in printed.err
    assert "dropped" not in printed.out
    rows = [line.split()[:3] for line in printed.out.splitlines()[1:6]]
    assert rows == [[stage, "4", name] for stage, name in size["kernels"].items()]

    encoder = make_encoder("qwen2_vl", "triton", dtype, token_budgets=[4])
    assert encoder.info()["tuning"] == str(path)
    assert encoder.info()["graphs"][0]["kernels"] == size["kernels"]
    pixels = random_pixels("qwen2_vl", grids := [(1, 2, 6)])
    worst = errors(stacked(encoder(pixels, grids)), expected("qwen2_vl", pixels, grids)).max()
    assert worst <= (5e-5 if dtype == torch.float32 else 5e-2)


def test_out_takes_the_table_and_leaves_the_cache_alone(
    checkpoint, make_encoder, monkeypatch, device
):
    options = ["--device", device, "--dtype=fp32", "--kernels=torch", "--out=new/table.json"]
    assert run("tune", checkpoint("qwen2_vl"), options) == 0
    assert not Path("cache").exists()
    monkeypatch.setenv("MM_ENCODER_GRAPHS_TUNING", "new/table.json")
    encoder = make_encoder("qwen2_vl", "torch", token_budgets=[4])
    assert encoder.info()["tuning"] == str(Path("new/table.json").absolute())


@pytest.fixture
def tune_with(checkpoint, monkeypatch, capsys):
    """Runs `tune` in this process, so that patches apply. Only `proj` gets the given candidates."""

    def tune(**runs):
        add_candidates(monkeypatch, "proj", **runs)
        options = ["--device=cpu", "--kernels=torch", "--out=table.json"]
        return run("tune", checkpoint("qwen2_vl"), options), capsys.readouterr().out

    measure_here(monkeypatch)
    return tune


def test_a_stage_without_a_working_candidate_ends_the_run_and_keeps_the_old_table(tune_with):
    def no_compiler(*arguments):
        raise RuntimeError("no {compiler}")

    Path("table.json").write_text("old")
    status, printed = tune_with(torch=no_compiler, other=no_compiler)
    assert status == 1
    assert "dropped proj other in its check at 16 tokens: RuntimeError: no {compiler}" in printed
    assert "every candidate for proj has failed" in printed
    assert Path("table.json").read_text() == "old"


def test_no_memory_for_a_reference_blames_no_candidate_and_keeps_smaller_sizes(
    tune_with, monkeypatch
):
    def fp32_result_while_it_fits(case, fp32_result=Case.fp32_result):
        if len(case.inputs[0]) > 16 * 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return fp32_result(case)

    monkeypatch.setattr(Case, "fp32_result", fp32_result_while_it_fits)
    times = {"torch": [2], "other": [1]}
    monkeypatch.setattr(tuning, "time_candidates", lambda *given, **named: times)
    status, printed = tune_with(torch=REFERENCE.proj, other=REFERENCE.proj)
    assert status == 1
    assert printed.splitlines()[1].split() == ["proj", "16", "other", "torch", "+100.0%"]
    (dropped,) = [line for line in printed.splitlines() if line.startswith("dropped")]
    assert dropped.startswith("dropped the remaining trials in set-up: OutOfMemoryError")
    sizes = json.loads(Path("table.json").read_text())["sizes"]
    assert [size["kernels"] for size in sizes] == [{"proj": "other"}, {}]


@interpreted
@pytest.mark.usefixtures("no_start_up_check")
@pytest.mark.parametrize(
    ("family", "matmuls", "attention"),
    [
        pytest.param("qwen2_vl", "fused-128x128", "fixed-max-128x64", marks=pytest.mark.exhaustive),
        ("qwen2_5_vl", "fused-128x256-tma", "last-tile-128x64"),
        pytest.param(
            "qwen3_vl", "fused-128x128-tma", "fixed-max-64x64", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_encode_runs_photographs_through_tuned_kernels(
    checkpoint, monkeypatch, capsys, family, matmuls, attention
):
    kernels = dict.fromkeys(["qkv", "proj", "mlp_up", "mlp_down"], matmuls)
    kernels["frame_attention"] = attention
    if family == "qwen2_5_vl":
        kernels["window_attention"] = "one-tile-64x64"
    Path("table.json").write_text(json.dumps(table_for(family, [(64, kernels)])))
    Path("tape.toml").write_text("token_budgets = [56]\nrecorder = 'tape'")
    monkeypatch.setenv("MM_ENCODER_GRAPHS_TUNING", "table.json")
    patch = 16 if family == "qwen3_vl" else 14
    size = {"shortest_edge": 3136, "longest_edge": 120 * patch**2}
    options = ["--kernels=triton", "--config=tape.toml", "--out=out", "--min-pixels=3136"]
    options += ["--max-pixels", size["longest_edge"]]
    assert run("encode", checkpoint(family), [*PHOTOGRAPHS, *options]) == 0
    logged = capsys.readouterr().err
    assert "triton kernels from the table" in logged
    assert "without a graph" not in logged

    centred = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} if family == "qwen3_vl" else {}
    processor = transformers.Qwen2VLImageProcessor(size=size, patch_size=patch, **centred)
    for path in PHOTOGRAPHS:
        batch = processor(Image.open(path), return_tensors="pt")
        wanted = expected(family, batch["pixel_values"], batch["image_grid_thw"])
        assert wanted.shape[1] == 24  # more than one tile of keys
        assert_matches(load_output(f"out/{path.name}.safetensors"), wanted)


def test_a_table_serves_the_dtype_that_it_was_tuned_for(checkpoint, make_encoder, device):
    Path("small.toml").write_text("token_budgets = [4]")
    options = ["--device", device, "--dtype=fp16", "--kernels=torch", "--config=small.toml"]
    assert run("tune", checkpoint("qwen2_vl"), options) == 0
    (path,) = Path.cwd().glob("cache/**/*.json")
    for dtype, table in ((torch.float16, str(path)), (torch.float32, None)):
        assert make_encoder("qwen2_vl", "torch", dtype, token_budgets=[4]).info()["tuning"] == table
