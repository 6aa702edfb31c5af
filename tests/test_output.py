import errno
import io
import os
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mm_encoder_graphs import VisionEncoder, load_output, save_output
from mm_encoder_graphs.output import EncoderOutput, Origin, read_metadata
from tests.support.media_files import noise

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1.safetensors"


def sample(levels=2, dtype=torch.float32):
    embeddings, *deepstack = torch.arange((levels + 1) * 32).reshape(-1, 4, 8).to(dtype)
    return EncoderOutput(embeddings, tuple(deepstack), torch.tensor([[2, 2, 4]]))


def assert_same(actual, wanted):
    for name in ("embeddings", "deepstack", "grid_thw"):
        torch.testing.assert_close(getattr(actual, name), getattr(wanted, name), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("levels", [0, 2])
def test_round_trip(tmp_path, levels, dtype):
    path, output = tmp_path / "a.safetensors", sample(levels, dtype)
    save_output(path, output, {"source": "é.png"})
    loaded = load_output(path)
    assert isinstance(loaded, EncoderOutput)
    assert_same(loaded, output)
    assert loaded.timestamps is None
    assert loaded.metadata == {"source": "é.png", "format_version": "1"}
    shapes = {name: list(tensor.shape) for name, tensor in load_file(path).items()}
    assert shapes.pop("deepstack", None) == ([2, 4, 8] if levels else None)
    assert shapes == {"embeddings": [4, 8], "grid_thw": [1, 3]}
    assert os.listdir(tmp_path) == [path.name]


def test_a_video_keeps_its_times_and_its_model_type(tmp_path):
    origin = Origin("video", torch.tensor([0, 0.1, 0.3], dtype=torch.float64), 1 / 3)
    video = replace(sample(), model_type="qwen3_vl", origins=(origin,))
    save_output(tmp_path / "a", video)
    (loaded,) = load_output(tmp_path / "a").split()
    assert (loaded.model_type, loaded.timestamps.tolist()) == ("qwen3_vl", [0, 0.1, 0.3])
    assert (loaded.origins[0].kind, loaded.origins[0].duration) == ("video", 1 / 3)

    two = replace(video, grid_thw=torch.tensor([[2, 2, 2]] * 2), origins=(origin, origin))
    with pytest.raises(ValueError, match="save each result of split"):
        save_output(tmp_path / "b", two)


def test_a_version_1_file_stays_readable():
    """The fixture is never regenerated: users have files like it."""
    loaded = load_output(VERSION_1)
    assert_same(loaded, sample(dtype=torch.bfloat16))
    assert loaded.timestamps.tolist() == [0, 0.5, 1, 1.5]
    assert (loaded.metadata["format_version"], loaded.metadata["kind"]) == ("1", "video")


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, io.BytesIO])
@pytest.mark.filterwarnings("error")
def test_a_result_is_saved_to_a_file_object_and_loaded_from_memory(form):
    save_output(file := io.BytesIO(), sample(), {"label": "cat"})
    data = form(file.getvalue())
    load_output(data).embeddings.zero_()
    assert_same(load_output(data), sample())
    assert load_output(data).metadata == {"label": "cat", "format_version": "1"}


def test_a_result_is_loaded_from_a_pipe():
    reader, writer = os.pipe()
    with open(writer, "wb") as file:
        save_output(file, sample())
    with open(reader, "rb") as file:
        assert_same(load_output(file), sample())


def test_a_result_of_no_items_is_stored():
    empty = EncoderOutput(torch.zeros(0, 8), (torch.zeros(0, 8),), torch.zeros(0, 3).long())
    save_output(file := io.BytesIO(), empty)
    assert_same(load_output(file), empty)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "a row that failed has a reason in `error`"),
        (io.StringIO(), "binary file object, not StringIO"),
        (b"", "the data is cut short"),
        (b"\xff\xd8\xff" * 99, "not safetensors"),
        (b"\2\0\0\0\0\0\0\0[]", "not safetensors"),
        (VERSION_1.read_bytes()[:-1], "the data is cut short"),
        (VERSION_1.read_bytes().replace(b"BF16", b"XY16"), "the data is damaged"),
    ],
    ids=range(7),
)
def test_what_is_no_result_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        load_output(given)


def test_a_folder_name_that_is_not_utf8(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    save_output(folder / "a", sample())
    assert_same(load_output(folder / "a"), sample())


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, fault):
    save_output(tmp_path / "a", sample(0))

    def fail(descriptor):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(fault)):
        save_output(tmp_path / "a", sample(2))
    assert os.listdir(tmp_path) == ["a"]
    assert_same(load_output(tmp_path / "a"), sample(0))


@pytest.mark.parametrize("read", [load_output, read_metadata])
@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(tmp_path, read, kept):
    (tmp_path / "a").write_bytes(VERSION_1.read_bytes()[:kept])
    with pytest.raises(ValueError, match="/a is cut short"):
        read(tmp_path / "a")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not an output"),
        ({"format_version": "2"}, "version 2.*upgrade"),
        ({"format_version": "1"}, "no embeddings or grid_thw"),
    ],
)
def test_other_safetensors_files_are_refused(tmp_path, metadata, message):
    save_file({"weight": torch.ones(1)}, tmp_path / "a", metadata)
    with pytest.raises(ValueError, match=message):
        load_output(tmp_path / "a")


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("a", {"page": 3}, "strings only, and 'page' is 3"),
        ("a", {"kind": "cat"}, "'kind' describes the result"),
        ("a", {"format_version": "2"}, "'format_version' describes the result"),
        ("", None, "not a regular file"),
        ("gone/a", None, "No such file or directory: '.*gone/a'$"),
    ],
)
def test_saving_names_the_mistake(tmp_path, name, metadata, message):
    with pytest.raises((ValueError, OSError), match=message):
        save_output(tmp_path / name, sample(), metadata)
    assert not os.listdir(tmp_path)


def test_a_stored_result_is_converted_and_saved_again(tmp_path):
    stored = load_output(VERSION_1)
    wide = stored.to("cpu", torch.float32)
    assert_same(wide, sample())
    assert (wide.metadata, wide.timestamps.dtype) == (stored.metadata, torch.float64)
    save_output(tmp_path / "a", wide, wide.metadata)
    assert_same(load_output(tmp_path / "a"), sample())
    assert load_output(tmp_path / "a").timestamps.tolist() == stored.timestamps.tolist()


def test_to_moves_only_the_embeddings_and_loses_no_value():
    moved = sample().to("meta")
    assert [t.is_meta for t in (moved.embeddings, *moved.deepstack, moved.grid_thw)] == [1, 1, 1, 0]
    assert_same(sample().to(dtype=torch.float16), sample(dtype=torch.float16))
    large = sample()
    large.deepstack[1][0, 0] = -70_000
    for dtype, message in [(torch.float16, "70000 overflows"), (torch.int8, "floating-point")]:
        with pytest.raises(ValueError, match=message):
            large.to(dtype)


def test_to_converts_from_float8_too():
    narrow = sample().to(torch.float8_e5m2)
    assert torch.equal(narrow.to(torch.float16).embeddings.float(), narrow.embeddings.float())
    narrow.embeddings[0, 0] = 1024
    with pytest.raises(ValueError, match="1024 overflows"):
        narrow.to(torch.float8_e4m3fn)


def test_a_loaded_result_keeps_its_values_when_its_file_is_overwritten(tmp_path):
    for name, value in (("a", 1.0), ("b", 2.0)):
        output = EncoderOutput(torch.full((4, 8), value), (), torch.tensor([[1, 4, 4]]))
        save_output(tmp_path / name, output)
    loaded = load_output(tmp_path / "a")
    with (tmp_path / "a").open("r+b") as file:
        file.write((tmp_path / "b").read_bytes())
    assert torch.equal(loaded.embeddings, torch.ones(4, 8))


@pytest.mark.parametrize(
    ("kinds", "stored"),
    [(["image", "image"], "image"), (["video", "video"], "video"), (["image", "video"], None)],
)
def test_several_items_keep_their_kind_only_if_they_share_it(tmp_path, kinds, stored):
    grids, origins = torch.tensor([[1, 2, 4]] * 2), tuple(map(Origin, kinds))
    save_output(tmp_path / "a", EncoderOutput(torch.ones(4, 8), (), grids, origins=origins))
    assert [item.origins[0].kind for item in load_output(tmp_path / "a").split()] == [stored] * 2


@pytest.mark.parametrize("first", [0, torch.nan, torch.inf])
def test_to_finds_an_overflow_in_the_last_row_whatever_the_first_holds(first):
    embeddings = torch.zeros(10_000, 2)
    embeddings[0], embeddings[-1] = first, 70_000
    with pytest.raises(ValueError, match="70000 overflows"):
        EncoderOutput(embeddings, (), torch.tensor([[1, 200, 200]])).to(torch.float16)


def test_what_one_caller_is_handed_holds_only_its_own_rows(checkpoint):
    pictures = [noise(seed, 64, 64) for seed in range(16)]
    with VisionEncoder.from_pretrained(checkpoint("qwen3_vl"), "cpu") as encoder:
        batch = encoder.encode_images(pictures)
        futures = [encoder.submit([picture]) for picture in pictures]
        submitted = [future.result() for future in futures]
    item = batch.split()[0]
    for tensor in (item.embeddings, *item.deepstack, item.grid_thw):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    for result in (item, batch, *submitted):
        own = sum(level.nbytes for level in (result.embeddings, *result.deepstack))
        assert result.embeddings.untyped_storage().nbytes() <= own
        assert len(pickled := pickle.dumps(result)) < own + 3000
        assert torch.equal(pickle.loads(pickled).deepstack[1], result.deepstack[1])
