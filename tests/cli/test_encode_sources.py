"""Inputs that are rewritten, touched or copied."""

import errno
import hashlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mm_encoder_graphs.batch import sources
from mm_encoder_graphs.batch.decoders import Decoders
from mm_encoder_graphs.output import read_metadata
from tests.support.media_files import clip, read_report, write_image, write_video
from tests.support.media_jobs import assert_outputs, encode

IN, OUT = Path("in"), Path("out")
PICTURE, RESULT = IN / "a.bmp", OUT / "a.bmp.safetensors"


@pytest.fixture(autouse=True)
def picture(model):
    write_picture(0)


def write_picture(seed, path=PICTURE):
    write_image(path, seed, format="BMP")


def rewrite_while_decoding(monkeypatch, times):
    """The file holds another picture while it is decoded, and is restored afterwards."""
    decode, original, rewrites = Decoders.decode, PICTURE.read_bytes(), []

    def rewriting(*arguments):
        if len(rewrites) == times:
            return decode(*arguments)
        rewrites.append(write_picture(1))
        prepared = decode(*arguments)
        PICTURE.write_bytes(original)
        return prepared

    monkeypatch.setattr(Decoders, "decode", rewriting)
    return rewrites


@pytest.mark.parametrize("case", ["small", "large", "small, and the stamp stays"])
def test_a_file_that_is_rewritten_and_restored_gets_its_own_result(model, monkeypatch, case):
    with monkeypatch.context() as patch:
        if case == "large":
            patch.setattr(sources, "IN_MEMORY_BYTES", 0)
        elif case != "small":
            patch.setattr(sources, "_stamp", lambda stat: "the same")
        rewrites = rewrite_while_decoding(patch, times=1)
        assert encode(model, IN) == 0
    assert len(rewrites) == 1
    assert_outputs(OUT, {"a.bmp": 0})
    sha256 = hashlib.sha256(PICTURE.read_bytes()).hexdigest()
    assert read_metadata(RESULT)["source_sha256"] == sha256


def test_a_file_that_keeps_changing_fails(model, monkeypatch):
    rewrite_while_decoding(monkeypatch, times=99)
    assert encode(model, IN) == 1
    assert os.listdir(OUT) == ["failures.jsonl"]
    [reason] = read_report(OUT / "failures.jsonl").values()
    assert reason == "the file changed while it was read, 3 times in a row"


def test_a_video_gives_one_result_from_memory_and_from_disk(model, monkeypatch):
    pytest.importorskip("av")
    video = write_video(IN / "v.mp4", clip(8))
    assert encode(model, video, "--max-pixels=4000", out="memory") == 0
    monkeypatch.setattr(sources, "IN_MEMORY_BYTES", 0)
    assert encode(model, video, "--max-pixels=4000", out="disk") == 0
    memory, disk = (f"{out}/v.mp4.safetensors" for out in ("memory", "disk"))
    torch.testing.assert_close(load_file(memory), load_file(disk), rtol=0, atol=0)
    assert read_metadata(memory) == read_metadata(disk)


def test_one_run_hashes_a_touched_file_and_changes_only_its_stamp(model, monkeypatch, capsys):
    def tensor_bytes():
        data = RESULT.read_bytes()
        return data[8 + int.from_bytes(data[:8], "little") :]

    encode(model, IN)
    tensors = {name: tensor.clone() for name, tensor in load_file(RESULT).items()}
    tensors["later"], metadata = torch.arange(3), read_metadata(RESULT) | {"later": "写真"}
    save_file(tensors, RESULT, metadata)
    RESULT.chmod(0o640)
    before = tensor_bytes()
    PICTURE.chmod(0o444)
    assert encode(model, IN) == 0
    assert "0 encoded into out, 1 already done" in capsys.readouterr().out
    assert (tensor_bytes(), RESULT.stat().st_mode & 0o777) == (before, 0o640)
    torch.testing.assert_close(load_file(RESULT), tensors, rtol=0, atol=0)
    changed = read_metadata(RESULT).items() ^ metadata.items()
    assert {key for key, _ in changed} == {"source_stamp"}

    monkeypatch.setattr(sources.InputFile, "sha256", lambda _: pytest.fail("hashed"))
    assert encode(model, IN) == 0
    assert os.listdir(OUT) == [RESULT.name]


def test_a_read_only_folder_is_checked(model, monkeypatch, capsys):
    def refuse(path, flags, *mode):
        if flags & os.O_CREAT and Path(path).resolve().is_relative_to(OUT.resolve()):
            raise OSError(errno.EROFS, "Read-only file system")
        return os_open(path, flags, *mode)

    encode(model, IN)
    os_open, before = os.open, RESULT.read_bytes()
    PICTURE.touch()
    monkeypatch.setattr(os, "open", refuse)  # not chmod, since root ignores permissions
    assert encode(model, IN) == 0
    assert "1 already done" in capsys.readouterr().out
    write_picture(1)
    assert encode(model, IN) == 2
    assert "error: cannot write to out (Read-only file system)" in capsys.readouterr().err
    assert (os.listdir(OUT), RESULT.read_bytes()) == ([RESULT.name], before)


@pytest.mark.parametrize("resumes", [True, False])
def test_a_copy_is_encoded_again_with_other_settings(model, capsys, resumes):
    encode(model, IN)
    copy = shutil.copytree(IN, Path("copy"))
    if resumes:
        assert encode(model, copy) == 0
    assert encode(model, copy, "--max-pixels=5000", "--overwrite") == 0
    assert "1 replaced an outdated output" in capsys.readouterr().out
    assert read_metadata(RESULT)["source"] == os.path.abspath("copy/a.bmp")


def test_a_copy_that_was_resumed_owns_the_results(model):
    encode(model, IN)
    copy = shutil.copytree(IN, Path("copy"))
    assert encode(model, copy) == 0
    write_picture(1, copy / "a.bmp")
    assert encode(model, copy) == 0
    assert encode(model, IN) == 1
    assert_outputs(OUT, {"a.bmp": 1})
