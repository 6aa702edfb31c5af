import json
import logging
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from mm_encoder_graphs import EncoderOutput, VisionEncoder, cli
from mm_encoder_graphs.bench.comparison import TransformersReference
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.kernels import qkv
from mm_encoder_graphs.tower import weights
from mm_encoder_graphs.tower.weights import Norm
from tests.support.models import expected, random_pixels

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("command", ["", *cli.COMMANDS])
def test_help_imports_nothing_heavy(command):
    arguments = ["-X", "importtime", "-m", "mm_encoder_graphs", *command.split(), "--help"]
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("usage: mm-encoder-graphs")
    assert "argparse" in imported
    assert imported.isdisjoint({"torch", "numpy", "transformers"})


def test_plan_prints_what_is_really_allocated(make_encoder, checkpoint, tmp_path, capsys):
    (tmp_path / "profile.toml").write_text("token_budgets = [81, 85, 324]\nmax_items = 8")
    arguments = ["--config", str(tmp_path / "profile.toml"), "--dtype", "float32"]
    assert cli.main(["plan", str(checkpoint("qwen2_vl")), *arguments]) == 0
    *_, shared, last, total = capsys.readouterr().out.splitlines()
    encoder = make_encoder("qwen2_vl", token_budgets=[324], max_items=8)
    assert shared.split()[:4] == ["81,", "85", "88", "8"]
    assert last.split()[:3] == ["324", "328", "8"]
    assert total.startswith("2 graphs")
    assert total.endswith(f" {encoder.engine.graphs[0].buffers.nbytes / 2**20:.1f} MiB")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_passes_and_fails_with_the_tower(
    checkpoint, device, dtype, monkeypatch, capsys, tmp_path
):
    arguments = ["check", str(checkpoint("qwen3_vl")), "--device", device, "--dtype", dtype]
    arguments += ["--json", str(path := tmp_path / "new" / "check.json")]
    assert cli.main(arguments) == 0
    assert capsys.readouterr().out.count(" ok") == 4
    written = json.loads(path.read_text())
    assert (written["model_type"], written["dtype"], written["tuning"]) == ("qwen3_vl", dtype, None)
    assert [0 < case["error"] < 0.05 for case in written["errors"]] == [True] * 4
    give_norms_another_epsilon(monkeypatch, 1e-3 if dtype == "float32" else 0.1)
    assert cli.main(arguments) == 1
    assert capsys.readouterr().out.count("MISMATCH") == 4
    assert [case["matches"] for case in json.loads(path.read_text())["errors"]] == [False] * 4


def give_norms_another_epsilon(monkeypatch, eps):
    monkeypatch.setattr(weights, "Norm", lambda weight, bias, _: Norm(weight, bias, eps))


def test_check_writes_strict_json_when_the_result_is_nan(checkpoint, monkeypatch, tmp_path):
    give_norms_another_epsilon(monkeypatch, -1e9)
    path = tmp_path / "check.json"
    assert cli.main(["check", str(checkpoint("qwen2_vl")), "--device=cpu", f"--json={path}"]) == 1
    written = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert [case["error"] for case in written["errors"]] == [None] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "/no/such/model"], "/no/such/model is not a folder"),
        (["check", "random:qwen3-vl-2b", "--dtype", "int4"], "dtype must be one of"),
        (["plan", "random:qwen3-vl-2b", "--config", "absent.toml"], "absent.toml"),
        (["check", "random:qwen3-vl-2b", "--json", "."], "not a regular file"),
        (["tune", "random:qwen3-vl-2b", "--out", "."], "not a regular file"),
        (["tune", "random:qwen3-vl-2b", "--device", "gpu"], "device must be like"),
        (["tune", "/no/such/model"], "/no/such/model is not a folder"),
    ],
)
def test_a_users_mistake_is_one_line(arguments, message, capsys):
    assert cli.main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.parametrize("command", ["check", "plan", "tune", "bench"])
def test_a_profile_over_a_limit_is_refused_before_the_model_is_opened(command, tmp_path, capsys):
    (tmp_path / "a.toml").write_text("max_tokens = 1_000_000_000")
    assert cli.main([command, str(tmp_path / "absent"), "--config", str(tmp_path / "a.toml")]) == 2
    assert "max_tokens is 1,000,000,000, over the limit of 4,194,304" in capsys.readouterr().err


@pytest.mark.parametrize("wrong", ["embeddings", "deepstack", "grid"])
def test_check_fails_on_one_wrong_token_or_grid_in_one_case(checkpoint, monkeypatch, capsys, wrong):
    encode_videos = VisionEncoder.encode_videos

    def spoiled(encoder, videos):
        out = encode_videos(encoder, videos)
        if wrong == "grid":
            return replace(out, grid_thw=out.grid_thw[:, [0, 2, 1]])
        (out.embeddings if wrong == "embeddings" else out.deepstack[-1])[-1] *= 1.001
        return out

    monkeypatch.setattr(VisionEncoder, "encode_videos", spoiled)
    assert cli.main(["check", str(checkpoint("qwen3_vl")), "--device=cpu"]) == 1
    verdicts = [line.split()[-1] for line in capsys.readouterr().out.splitlines()[1:5]]
    assert verdicts == ["ok", "ok", "ok", "MISMATCH"]


def test_half_precision_may_have_one_and_a_half_times_transformers_mean_error(checkpoint):
    folder, grid = checkpoint("qwen2_vl"), torch.tensor([(1, 6, 10)])
    pixels = random_pixels("qwen2_vl", grid.tolist())
    stock = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)
    (exact,) = expected("qwen2_vl", pixels, grid)
    rounding = expected(stock.model.visual, pixels, grid)[0] - exact
    with VisionEncoder.from_pretrained(folder, "cpu", "bf16") as encoder:
        reference = TransformersReference(encoder, open_checkpoint(folder))

    def matches(embeddings):
        return reference.compare("case", EncoderOutput(embeddings, (), grid), pixels, grid).matches

    assert matches(exact + 1.45 * rounding)
    assert not matches(exact + 1.55 * rounding)
    assert not matches(exact.index_fill(0, torch.tensor(7), 0))


def test_check_runs_the_graphs_of_its_profile(checkpoint, tmp_path):
    (tmp_path / "tape.toml").write_text("token_budgets = [16]\nrecorder = 'tape'")
    options = ["--device=cpu", f"--config={tmp_path}/tape.toml", f"--json={tmp_path}/check.json"]
    assert cli.main(["check", str(checkpoint("qwen2_vl")), *options]) == 0
    written = json.loads((tmp_path / "check.json").read_text())
    assert [graph["budgets"] for graph in written["graphs"]] == [[16]]


def test_check_reports_chosen_kernels_that_fail_at_start_up(
    checkpoint, device, monkeypatch, capsys
):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    monkeypatch.setattr(qkv, "rope", lambda *arguments: None)
    options = ["--device", device, "--kernels=triton"]
    assert cli.main(["check", str(checkpoint("qwen2_vl")), *options]) == 2
    assert "error: kernels='triton' failed at start-up: qkv" in capsys.readouterr().err


@pytest.mark.parametrize(("options", "dtype"), [([], "bfloat16"), (["--device=cpu"], "float32")])
def test_plan_takes_the_default_dtype_of_the_device(checkpoint, capsys, options, dtype):
    assert cli.main(["plan", str(checkpoint("qwen2_vl")), *options]) == 0
    assert f"qwen2_vl in torch.{dtype}," in capsys.readouterr().out


def test_a_command_leaves_the_logger_as_it_was(caplog):
    caplog.set_level(logging.ERROR, "mm_encoder_graphs")
    assert cli.main(["plan", "random:siglip-base-224"]) == 0
    logger = logging.getLogger("mm_encoder_graphs")
    assert (logger.level, logger.handlers) == (logging.ERROR, [])
