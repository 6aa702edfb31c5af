import os
import shutil
import threading
from pathlib import Path
from struct import pack

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from transformers.video_utils import VideoMetadata

from mm_encoder_graphs import cli, load_output
from mm_encoder_graphs.batch.file_job import FileJob
from mm_encoder_graphs.engine.engine import Engine
from tests.support.media_files import (
    clip,
    files_under,
    noise,
    read_report,
    tiff,
    write_image,
    write_video,
)
from tests.support.media_jobs import MODEL_TYPE, assert_is_result_of, assert_outputs, encode
from tests.support.models import FAMILIES, assert_matches, expected

IN, OUT = Path("in"), Path("out")


def reasons(kind):
    report = read_report(OUT / f"{kind}.jsonl")
    return {os.path.relpath(path, IN): reason for path, reason in report.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_photo_matches_transformers(checkpoint, tmp_path, family):
    photo, out = write_image(tmp_path / "photo.png"), tmp_path / "out"
    assert encode(checkpoint(family), photo, "--min-pixels", 9000, out=out) == 0
    assert os.listdir(out) == ["photo.png.safetensors"]
    qwen3 = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor = transformers.Qwen2VLImageProcessor(
        size={"shortest_edge": 9000, "longest_edge": 10**6}, **(qwen3 if "3" in family else {})
    )
    pixels, grid = processor(noise(), return_tensors="pt").values()
    assert_matches(load_output(out / "photo.png.safetensors"), expected(family, pixels, grid))
    tensors = load_file(out / "photo.png.safetensors")
    assert torch.equal(tensors["grid_thw"], grid)
    assert ("deepstack" in tensors) == (family == "qwen3_vl")


def test_a_video_beside_a_photo_matches_transformers(model):
    pytest.importorskip("av")
    write_image(IN / "a.png")
    write_video(IN / "b.jpg", clip(21))
    assert encode(model, IN, "--fps", 3, "--max-pixels", 20_000) == 0
    processor = transformers.Qwen2VLVideoProcessor(
        size={"shortest_edge": 20_000, "longest_edge": 20_000}
    )
    stock = processor(
        videos=[clip(21)],
        video_metadata=[VideoMetadata(21, 10)],
        **{"do_sample_frames": True, "fps": 3, "return_metadata": True, "return_tensors": "pt"},
    )
    video = load_output(OUT / "b.jpg.safetensors")
    assert_matches(video, expected(MODEL_TYPE, stock.pixel_values_videos, stock.video_grid_thw))
    times = [float(time) for time in stock.video_metadata[0].timestamps]
    assert video.timestamps.tolist() == pytest.approx(times)
    assert_is_result_of(OUT / "a.png.safetensors", 0)


def test_many_files_under_graphs(model, target):
    device, recorder = target
    seeds = {f"{number}.png": number % 11 for number in range(40)}
    for name, seed in seeds.items():
        write_image(IN / name, seed)
    Path("profile").write_text(f'token_budgets = [128]\nrecorder = "{recorder}"')
    assert encode(model, IN, "--config", "profile", "--device", device, "--dtype", "fp32") == 0
    assert_outputs(OUT, seeds)


def test_an_untidy_folder(model, capsys):
    good = ["a.png", "A.PNG", "sub/a.png", "写真 1.txt", "bare", ".hidden/a\nb", "-x"]
    tagged = ["x" * 255, os.fsdecode(b"caf\xe9"), "a.png.safetensors/b", "failures.jsonl/b"]
    for seed, name in enumerate(good + tagged):
        write_image(IN / name, seed)
    os.truncate(write_image(IN / "cut"), 1000)
    bad_name = os.fsdecode(b"\xff.jpg")
    for name, content in {"e.JPG": "", bad_name: "<html>", "n.txt": "x", "._a.png": "x"}.items():
        (IN / name).write_text(content)
    (IN / "broken").symlink_to("nowhere")
    (IN / "loop").symlink_to(".")
    os.mkfifo(IN / "pipe")

    assert encode(model, IN) == 1
    assert set(reasons("failures")) == {"cut", "e.JPG", bad_name, "broken"}
    assert "cut short" in reasons("failures")["cut"]
    assert set(reasons("skipped")) == {"n.txt", "._a.png", "loop", "pipe"}
    printed = capsys.readouterr()
    assert "11 encoded into out, 4 skipped (see out/skipped.jsonl), 4 failed (see" in printed.out
    assert "e.JPG: the file is empty" in printed.err
    assert "n.txt" not in printed.err
    for seed, name in enumerate(good):
        assert_is_result_of(OUT / f"{name}.safetensors", seed)
    for seed, pattern in enumerate(["xxx*", "caf_~*", "a.png.*~*/b.*", "fail*~*/b.*"], len(good)):
        [path] = OUT.glob(pattern)
        assert_is_result_of(path, seed)
    assert len(files_under(OUT)) == 13
    encode(model, IN)
    assert "0 encoded into out, 11 already done" in capsys.readouterr().out


def test_other_files_fail_only_when_they_are_asked_for(model, capsys):
    write_image(IN / "a.png")
    (IN / "notes").write_text("x")
    assert encode(model, IN) == 0
    assert encode(model, IN, IN / "notes", IN / "gone") == 1
    assert set(reasons("failures")) == {"notes", "gone"}
    assert not (OUT / "skipped.jsonl").exists()
    (IN / "a.png").unlink()
    assert encode(model, IN) == 2
    assert "none of the files is an image or a video" in capsys.readouterr().err


def test_a_list(model):
    write_image(Path("a/é.png"), 0)
    write_image(Path("b/é.png"), 1)
    Path("list").write_bytes("a/é.png\r\n\r\nb\r\n".encode("utf-8-sig"))
    assert encode(model, "--from-list", "list") == 0
    assert_outputs(OUT, {"a/é.png": 0, "b/é.png": 1})


@pytest.mark.parametrize("out", [IN, IN / "out"])
def test_the_output_folder_may_lie_in_the_input(model, out):
    write_image(IN / "sub/a.png")
    for _ in range(2):
        assert encode(model, IN, out=out) == 0
        assert files_under(out) == ["sub/a.png"] * (out == IN) + ["sub/a.png.safetensors"]


def test_two_inputs_never_share_an_output(model):
    write_image(Path("a.png"), 0)
    write_image(IN / "a.png", 1)
    Path("list").write_text("a.png")
    assert encode(model, IN, "--from-list", "list") == 1
    assert encode(model, IN, "--from-list", "list", "--overwrite") == 1
    assert encode(model, "a.png") == 1
    assert (
        f"holds the result of another file, {IN.absolute()}/a.png"
        in reasons("failures")["../a.png"]
    )
    assert_outputs(OUT, {"a.png": 1})


def test_names_that_collide_on_a_case_insensitive_file_system(model):
    """A link between two output folders stands in for a file system that ignores case."""
    write_image(IN / "dir/a.png", 0)
    write_image(IN / "DIR/a.png", 1)
    (OUT / "dir").mkdir(parents=True)
    (OUT / "DIR").symlink_to("dir")
    assert encode(model, IN) == 1
    [loser] = reasons("failures")
    assert_is_result_of(OUT / "dir/a.png.safetensors", int(loser == "dir/a.png"))


def test_nothing_lands_outside_or_on_a_foreign_file(model):
    for name in ("away/a.png", "model", "blocked/a.png", "fine"):
        write_image(IN / name)
    OUT.mkdir()
    Path("elsewhere").mkdir()
    (OUT / "away").symlink_to("../elsewhere")
    (OUT / "blocked").touch()
    shutil.copy(model / "model.safetensors", OUT)
    assert encode(model, IN) == 1
    assert set(reasons("failures")) == {"away/a.png", "model", "blocked/a.png"}
    assert not os.listdir("elsewhere")
    assert (OUT / "model.safetensors").read_bytes() == (model / "model.safetensors").read_bytes()
    assert_is_result_of(OUT / "fine.safetensors", 0)


@pytest.mark.parametrize("fault", [ValueError("overflow"), torch.OutOfMemoryError("overflow")])
def test_a_file_that_makes_the_encoder_raise_loses_no_other(model, monkeypatch, fault):
    seeds = {f"{seed}.png": seed for seed in range(7)}
    for name, seed in seeds.items():
        write_image(IN / name, seed)
    write_image(IN / "3-big.png", height=112, width=112)
    run = Engine.run

    def failing(engine, items):
        if any(item.grid == (1, 8, 8) for item in items):
            raise fault
        return run(engine, items)

    monkeypatch.setattr(Engine, "run", failing)
    assert encode(model, IN) == 1
    assert_outputs(OUT, seeds)
    [(name, reason)] = reasons("failures").items()
    assert (name, reason[-8:]) == ("3-big.png", "overflow")


def test_pillows_limit_is_lifted_for_the_decoders_only(model):
    """The file has only a header, so it fails; but not for its 196 million pixels."""
    limit, path = Image.MAX_IMAGE_PIXELS, Path("a.tif")
    path.write_bytes(tiff(noise(0, 251, 251)).replace(pack("<II", 1, 251), pack("<II", 1, 14_000)))
    assert encode(model, path) == 1
    assert "image file is truncated" in reasons("failures")["../a.tif"]
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give an INPUT or --from-list"),
        ([""], "an INPUT is empty"),
        (["gone.png"], "no input exists; the first is /"),
        (["empty"], "there are no files"),
        (["--from-list", "gone.txt"], "gone.txt"),
        (["--from-list", "a.png"], "is not a path"),
        (["a.png", "--out", "a.png"], "--out must be a folder"),
    ],
)
def test_mistakes_are_reported_before_the_model_is_loaded(model, capsys, arguments, message):
    write_image(Path("a.png"))
    Path("empty").mkdir()
    assert encode("no-such-model", *arguments) == 2
    assert message in capsys.readouterr().err
    assert not OUT.exists()


@pytest.mark.parametrize("argument", ["--fps=0", "--fps=nan", "--max-frames=-1", "--max-pixels=.5"])
def test_numbers_must_be_positive(model, capsys, argument):
    with pytest.raises(SystemExit):
        encode(model, "a.png", argument)
    assert f"argument {argument.partition('=')[0]}" in capsys.readouterr().err


def test_a_number_over_its_limit_is_refused_before_anything_is_read(model, capsys):
    with pytest.raises(SystemExit):
        encode("no-such-model", "a.png", "--fps=1e308")
    assert (
        "--fps: fps = 1e+308 is outside the limits of 0.000001 and 1,000,000"
        in capsys.readouterr().err
    )
    assert encode("no-such-model", "a.png", f"--min-pixels={10**400}") == 2
    assert "is over the limit of 300,000,000 pixels" in capsys.readouterr().err


def test_a_content_warning_is_printed_with_the_files_name(model, capsys):
    IN.mkdir()
    Image.fromarray(np.dstack([noise(), noise()[..., :1] & 0])).save(IN / "clear.png")
    assert encode(model, IN) == 0
    assert "/in/clear.png': it is wholly transparent" in capsys.readouterr().err


@pytest.mark.parametrize(
    "url", ["s3://bucket/run", "gs://bucket", "file:///tmp/x", "zip::s3://a/b"]
)
def test_a_url_is_not_taken_for_a_folder(model, capsys, url):
    assert encode(model, write_image(Path("a.png")), out=Path(url)) == 2  # it has lost a slash
    assert cli.main(["check", str(model), "--json", f"{url}/a.json"]) == 2
    assert capsys.readouterr().err.count("cannot write to a URL") == 2
    assert os.listdir() == ["a.png"]


def test_an_input_whose_path_is_not_utf8_keeps_its_output(model):
    first = write_image(Path(os.fsdecode(b"caf\xe9")) / "a.png", 0)
    assert encode(model, first) == 0
    assert encode(model, write_image(IN / "a.png", 1)) == 1
    assert_outputs(OUT, {"a.png": 0})


def test_of_two_inputs_with_one_output_the_second_waits_for_a_slow_write(model, monkeypatch):
    write_image(IN / "a.png", 0)
    write_image(Path("a.png"), 1)
    Path("list").write_text("a.png")
    write, overtaken = FileJob._write, threading.Event()

    def slow_for_the_first(job, item, *rest):
        if Path(item.path).parent.name == IN.name:
            overtaken.wait(0.3)
        outcome = write(job, item, *rest)
        overtaken.set()
        return outcome

    monkeypatch.setattr(FileJob, "_write", slow_for_the_first)
    assert encode(model, IN, "--from-list", "list") == 1
    assert_outputs(OUT, {"a.png": 0})
