import errno
import hashlib
import itertools
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from mm_encoder_graphs import load_output, save_output
from mm_encoder_graphs.batch import pipeline
from mm_encoder_graphs.batch.file_job import FileJob, Written
from mm_encoder_graphs.batch.reports import Reports
from mm_encoder_graphs.output import serialized
from tests.support.media_files import (
    clip,
    files_under,
    noise,
    read_report,
    tiff,
    write_image,
    write_video,
)
from tests.support.media_jobs import MODEL_TYPE, assert_outputs, encode

IN, OUT = Path("in"), Path("out")
SEEDS = {f"{seed}.bmp": seed for seed in range(6)}


@pytest.fixture(autouse=True)
def pictures(model, monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_READERS", 1)  # each of the many runs starts one decoder
    for name, seed in SEEDS.items():
        write_image(IN / name, seed, format="BMP")


def rewritten(*arguments, status=0):
    """Runs `encode`, and returns the names of the inputs whose results it wrote."""
    names, write = set(), FileJob._write

    def recording(job, item, *rest):
        if isinstance(outcome := write(job, item, *rest), Written):
            names.add(Path(item.name).stem)
        return outcome

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileJob, "_write", recording)
        assert encode(*arguments) == status
    return names


def test_copies_of_the_same_model_and_inputs_are_not_encoded_again(model):
    assert rewritten(model, IN) == set(SEEDS)
    assert not rewritten(model, IN)
    assert not rewritten(shutil.copytree(model, "model-copy"), shutil.copytree(IN, "in-copy"))


def test_a_change_that_keeps_size_and_time_is_noticed(model, capsys):
    encode(model, IN)
    stat = (IN / "2.bmp").stat()
    write_image(IN / "2.bmp", 9, format="BMP")
    os.utime(IN / "2.bmp", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert rewritten(model, IN) == {"2.bmp"}
    assert "1 replaced an outdated output" in capsys.readouterr().out
    assert_outputs(OUT, SEEDS | {"2.bmp": 9})


def replaced_only_on_request(*arguments, because):
    """Returns what `--overwrite` rewrites, once the same command without it has changed nothing."""
    before = {path: path.read_bytes() for path in OUT.glob("*.safetensors")}
    assert not rewritten(*arguments, status=1)
    assert {path: path.read_bytes() for path in OUT.glob("*.safetensors")} == before
    for reason in read_report(OUT / "failures.jsonl").values():
        assert because in reason
        assert "--overwrite" in reason
    names = rewritten(*arguments, "--overwrite")
    assert not rewritten(*arguments, "--overwrite")
    return names


@pytest.mark.parametrize(
    ("setting", "because"),
    [
        ("--dtype=bf16", "other settings: dtype float32, not bfloat16"),
        ("--min-pixels=4000", "min_pixels unset, not 4000"),
        ("--max-pixels=3000", "max_pixels unset, not 3000"),
    ],
)
def test_other_settings_are_noticed(model, setting, because):
    encode(model, IN)
    assert replaced_only_on_request(model, IN, setting, because=because) == set(SEEDS)


def test_the_result_of_a_file_that_is_gone_is_not_given_to_another(model):
    encode(model, IN)
    shutil.rmtree(IN)
    write_image(Path("two/0.bmp"), 9, format="BMP")
    assert replaced_only_on_request(model, "two", because="in/0.bmp") == {"0.bmp"}
    assert_outputs(OUT, SEEDS | {"0.bmp": 9})


def test_a_failed_input_leaves_the_result_of_other_settings_and_of_another_file(model):
    encode(model, IN)
    (IN / "0.bmp").write_text("no picture")
    assert encode(model, IN / "0.bmp", "--dtype=bf16") == 1
    assert encode(model, IN.rename("two") / "0.bmp") == 1
    assert_outputs(OUT, SEEDS)


def test_a_result_that_the_user_saved_is_not_replaced(model):
    encode(model, IN)
    save_output(OUT / "0.bmp.safetensors", load_output(OUT / "1.bmp.safetensors"))
    assert replaced_only_on_request(model, IN, because="save_output") == {"0.bmp"}


def test_video_settings_concern_only_videos(model):
    pytest.importorskip("av")
    write_video(IN / "v.mp4", clip(8))
    encode(model, IN, "--max-pixels=4000")
    for setting in ("--fps=5", "--max-frames=2"):
        arguments = model, IN, "--max-pixels=4000", setting
        assert replaced_only_on_request(*arguments, because="other settings") == {"v.mp4"}
    assert len(load_output(OUT / "v.mp4.safetensors").timestamps) == 2


def test_a_checkpoint_that_changed_in_place_is_noticed(model):
    model = Path(shutil.copytree(model, "model"))
    encode(model, IN)
    weights = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    next(t for name, t in weights.items() if name.endswith("merger.mlp.2.bias"))[-1] += 1
    save_file(weights, model / "model.safetensors")
    assert replaced_only_on_request(model, IN, because="another model") == set(SEEDS)
    settings = {"min_pixels": 3136, "max_pixels": 1003520, "image_mean": [0.5] * 3}
    (model / "preprocessor_config.json").write_text(json.dumps(settings))
    assert replaced_only_on_request(model, IN, because="processor's image_mean") == set(SEEDS)


def test_missing_and_damaged_outputs_are_made_again(model):
    encode(model, IN)
    (OUT / "0.bmp.safetensors").unlink()
    os.truncate(OUT / "1.bmp.safetensors", 0)
    os.truncate(OUT / "2.bmp.safetensors", (OUT / "2.bmp.safetensors").stat().st_size - 1)
    assert rewritten(model, IN) == {"0.bmp", "1.bmp", "2.bmp"}
    assert_outputs(OUT, SEEDS)


def test_the_result_of_an_input_that_now_fails_is_marked_stale(model, capsys):
    write_image(IN / "bare", 7)
    encode(model, IN)
    (IN / "bare").write_text("no longer a picture")
    os.truncate(IN / "0.bmp", 100)
    (IN / "1.bmp").rename("away")
    assert encode(model, IN, IN / "1.bmp") == 1
    assert "3 failed" in capsys.readouterr().out
    assert_outputs(OUT, {name: seed for name, seed in SEEDS.items() if seed > 1})

    write_image(IN / "bare", 8)
    write_image(IN / "0.bmp", 9)
    Path("away").rename(IN / "1.bmp")
    assert encode(model, IN) == 0
    assert "2 encoded" in capsys.readouterr().out
    assert_outputs(OUT, SEEDS | {"bare": 8, "0.bmp": 9})
    assert len(os.listdir(OUT)) == 7


def fail_after(monkeypatch, owner, name, calls, fault):
    count, original = itertools.count(), getattr(owner, name)

    def failing(*arguments):
        if next(count) >= calls:
            raise fault
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "status", "message"),
    [
        (os, "fsync", OSError(errno.ENOSPC, "No space left"), 2, "No space left"),
        (Reports, "encoded", KeyboardInterrupt(), 130, "interrupted"),
    ],
    ids=["full disk", "Ctrl-C"],
)
def test_the_same_command_finishes_the_rest(model, capsys, owner, name, fault, status, message):
    with pytest.MonkeyPatch.context() as patch:
        fail_after(patch, owner, name, 4, fault)
        done = rewritten(model, IN, status=status)
    assert message in capsys.readouterr().err
    assert len(done) == 4 if name == "fsync" else len(done) > 4
    assert len(os.listdir(OUT)) == len(done)
    assert rewritten(model, IN) == set(SEEDS) - done
    assert_outputs(OUT, SEEDS)


def test_the_metadata_names_the_source_and_the_settings(model):
    encode(model, IN, "--dtype=bf16", "--max-pixels=5000")
    assert len(files_under(OUT)) == len(SEEDS)
    output = load_output(OUT / "0.bmp.safetensors")
    settings = json.loads(output.metadata["settings"])
    assert output.embeddings.dtype == torch.bfloat16
    assert (settings["dtype"], settings["max_pixels"]) == ("bfloat16", 5000)
    assert output.metadata["source"] == str(IN.absolute() / "0.bmp")
    assert (output.metadata["model"], output.metadata["model_type"]) == (str(model), MODEL_TYPE)


def as_released(path, **changes):
    """Rewrites a result's first item with the metadata that release 0.1.0 gave it."""
    stored = load_output(path)
    metadata = dict(stored.metadata) | changes
    for key in ("image_rules", "weights_fingerprint"):
        metadata.pop(key, None)
    path.write_bytes(serialized(replace(stored.split()[0], identity=None), metadata))


def test_results_of_earlier_rules_are_kept_until_they_are_overwritten(model, capsys):
    pytest.importorskip("av")
    write_video(IN / "v.mp4", clip(8))
    encode(model, IN)
    as_released(OUT / "v.mp4.safetensors", video_rules="2")
    as_released(OUT / "0.bmp.safetensors")
    assert not rewritten(model, IN)
    assert "7 already done (2 by an earlier release's rules" in capsys.readouterr().out
    assert rewritten(model, IN, "--overwrite") == {"v.mp4", "0.bmp"}


def test_an_earlier_result_that_lacks_pages_is_kept_but_does_not_pass_for_done(model):
    first, second = (Image.fromarray(noise(seed)) for seed in range(2))
    for name in ("scan.tif", "moving.gif"):
        first.save(IN / name, save_all=True, append_images=[second])
    (IN / "thumbnail.tif").write_bytes(tiff((noise(0, 8, 8), {254: 1}), noise()))
    encode(model, IN)
    as_released(OUT / "scan.tif.safetensors")
    as_released(OUT / "thumbnail.tif.safetensors")
    shutil.copy(OUT / "0.bmp.safetensors", still := OUT / "moving.gif.safetensors")
    as_released(still, source_sha256=hashlib.sha256((IN / "moving.gif").read_bytes()).hexdigest())
    assert encode(model, IN) == 1  # records the GIF as the source
    because = "holds only the first picture"
    replaced = replaced_only_on_request(model, IN, because=because)
    assert replaced == {"scan.tif", "moving.gif", "thumbnail.tif"}
    assert len(load_output(OUT / "scan.tif.safetensors").grid_thw) == 2


def test_each_processor_setting_that_changes_pixels_is_noticed(model):
    model, picture = Path(shutil.copytree(model, "model")), write_image(Path("a.png"))
    settings, previous = {"min_pixels": 3136, "max_pixels": 1003520}, torch.zeros(1)
    for change in (
        {},
        {"image_std": [0.5] * 3},
        {"rescale_factor": 1 / 128},
        {"resample": 2},
        {"do_normalize": False},
        {"do_rescale": False},
    ):
        settings |= change
        (model / "preprocessor_config.json").write_text(json.dumps(settings))
        assert encode(model, picture, "--overwrite") == 0
        embeddings = load_output("out/a.png.safetensors").embeddings
        assert not embeddings.allclose(previous), change
        previous = embeddings


def test_the_checkpoints_own_size_limit_is_noticed(model):
    model, picture = Path(shutil.copytree(model, "model")), write_image(Path("a.png"), 0, 112, 112)
    for side in (112, 56):
        settings = {"min_pixels": 3136, "max_pixels": side**2}
        (model / "preprocessor_config.json").write_text(json.dumps(settings))
        assert encode(model, picture, "--overwrite") == 0
        assert len(load_output(OUT / "a.png.safetensors").embeddings) == (side // 28) ** 2


def test_the_checkpoints_own_sampling_rate_is_noticed(model):
    pytest.importorskip("av")
    model, video = Path(shutil.copytree(model, "model")), write_video(Path("v.mp4"), clip(20))
    for fps in (2, 5):
        settings = {"do_sample_frames": True, "fps": fps}
        (model / "video_preprocessor_config.json").write_text(json.dumps(settings))
        assert encode(model, video, "--max-pixels=4000", "--overwrite") == 0
        assert len(load_output(OUT / "v.mp4.safetensors").timestamps) == 2 * fps  # two seconds
