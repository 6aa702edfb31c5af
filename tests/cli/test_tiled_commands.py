"""Every command, on the families that take tiles."""

from pathlib import Path

import pytest

from mm_encoder_graphs import cli, load_output
from tests.support import tiled_models
from tests.support.bench import measure_here, results_of, shrink
from tests.support.media_files import clip, write_video
from tests.support.media_jobs import encode
from tests.support.models import assert_matches
from tests.support.tiled_models import TILE_TOKENS, expected_of_pictures
from tests.support.whole_checkpoints import picture

HEADS = ("smolvlm", "siglip")  # one model type for each kind of head


@pytest.fixture(autouse=True)
def workspace(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("small.toml").write_text("token_budgets = [2]")


@pytest.mark.parametrize("model_type", HEADS)
def test_encode_writes_pictures_and_names_a_video_as_unsupported(checkpoint, model_type, capsys):
    pictures = {"a.png": picture(0), "b.png": picture(1, 200, 50)}
    for name, each in pictures.items():
        each.save(name)
    write_video(Path("c.mp4"), clip(4, 64, 96))
    assert encode(checkpoint(model_type), *pictures, "c.mp4") == 1
    assert f"{model_type} is supported for images only" in "".join(capsys.readouterr())
    for name, each in pictures.items():
        out = load_output(f"out/{name}.safetensors")
        assert_matches(out, expected_of_pictures(model_type, [each]))
    assert out.origins[0].tiles == {"smolvlm": (3, 1), "siglip": None}[model_type]


@pytest.mark.parametrize(
    "change", [{"size": {"longest_edge": 180}}, {"do_image_splitting": False}], ids=str
)
def test_a_result_is_reused_only_under_the_same_tiling(checkpoint, tmp_path, change):
    picture(0).save("a.png")
    assert encode(checkpoint("smolvlm"), "a.png") == 0
    inode = (path := Path("out/a.png.safetensors")).stat().st_ino
    assert encode(checkpoint("smolvlm"), "a.png") == 0
    assert path.stat().st_ino == inode
    other = tiled_models.save(tmp_path / "other", "smolvlm", **change)
    assert encode(other, "a.png") == 1
    assert encode(other, "a.png", "--overwrite") == 0
    assert_matches(load_output(path), expected_of_pictures("smolvlm", [picture(0)], **change))


def test_plan_sizes_the_default_ladder_by_rows(capsys):
    assert cli.main(["plan", "random:siglip-base-224"]) == 0
    *_, largest, summary = capsys.readouterr().out.splitlines()
    assert largest.split()[:4] == ["167"] * 4
    assert summary.startswith("43 graphs")


@pytest.mark.parametrize("model_type", HEADS)
def test_the_benchmark_checks_and_times_every_implementation(
    checkpoint, device, model_type, monkeypatch
):
    shrink(monkeypatch)
    measure_here(monkeypatch)
    names = "ours", "transformers", "transformers-matmul", "graph"
    workloads = "image-256", "batch", "stream", "jpeg", "concurrent"
    results = results_of(
        checkpoint(model_type), device=device, implementations=names, workloads=workloads
    )
    assert results["failures"] == []
    assert [tuple(x["contenders"]) for x in results["workloads"].values()] == [names] * 4
    assert results["workloads"]["image-256"]["tokens"] == 4 * TILE_TOKENS[model_type]
    assert results["concurrent"]["tokens"] == TILE_TOKENS[model_type]


@pytest.mark.parametrize(
    ("option", "message"),
    [("--workloads=video", "video workload does not apply"), ("--host", "frames of many sizes")],
)
def test_the_benchmark_refuses_what_does_not_apply(capsys, option, message):
    assert cli.main(["bench", "random:siglip-base-224", "--device=cpu", option]) == 2
    assert message in capsys.readouterr().err
