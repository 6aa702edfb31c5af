"""The forms in which a program may pass pictures and videos: bytes, streams, URLs and arrays."""

import base64
import gc
import gzip
import io
import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path
from urllib.parse import quote_from_bytes

import numpy as np
import pytest
import torch
from PIL import Image

from mm_encoder_graphs import VisionEncoder, load_output
from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.media.preprocess import Preprocessor
from tests.support.media_files import clip, noise, write_image, write_video
from tests.support.media_jobs import encode
from tests.support.models import assert_matches, stacked
from tests.support.videos import QWEN2, QWEN3, preprocessor

PREPARE = preprocessor(QWEN2)


class Stream(io.RawIOBase):
    """Behaves like a socket: it cannot seek, and returns a few bytes at a time."""

    def __init__(self, data):
        self._file = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        assert len(buffer), "Werkzeug takes an empty read for a lost connection"
        return self._file.readinto(memoryview(buffer)[:100])


def written(file, data):
    file.write(data)
    return file


HOLDERS = {
    "bytes": bytes,
    "bytearray": bytearray,
    "memoryview": memoryview,
    "BytesIO": io.BytesIO,
    "just written": lambda data: written(io.BytesIO(), data),
    "temporary file": lambda data: written(tempfile.TemporaryFile(), data),  # noqa: SIM115
    "upload": lambda data: written(tempfile.SpooledTemporaryFile(1 << 20), data),  # noqa: SIM115
    "stream": Stream,
    "data URL": lambda data: f"data:image/jpeg;base64,{base64.b64encode(data).decode()}",
    "wrapped data URL": lambda data: f"DATA:;BASE64,{base64.encodebytes(data).decode()}",
    "URL-safe": lambda data: f"data:;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
    "percent-encoded": lambda data: f"data:image/png,{quote_from_bytes(data)}",
}


def assert_same(actual, wanted):
    assert [each.grid for each in actual] == [each.grid for each in wanted]
    for ours, theirs in zip(actual, wanted, strict=True):
        assert torch.equal(ours.frames, theirs.frames)
        times = [each.origin.timestamps for each in (ours, theirs)]
        assert times[1] is None or times[0].tolist() == pytest.approx(times[1].tolist())


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_picture_in_any_holder(tmp_path, holder):
    path = write_image(tmp_path / "a")
    for batch in (lambda item: item, lambda item: [item]):
        given = batch(HOLDERS[holder](path.read_bytes()))
        assert_same(PREPARE.prepare_images(given), PREPARE.prepare_images([path]))


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_video_in_any_holder(path, holder):
    given = HOLDERS[holder](write_video(path, clip(9)).read_bytes())
    assert_same(PREPARE.prepare_videos(given, fps=5), PREPARE.prepare_videos([path], fps=5))


def test_a_file_object_is_left_as_it_was(tmp_path):
    with open(write_image(tmp_path / "a"), "rb") as file:
        file.seek(7)
        assert_same(PREPARE.prepare_images([file, file]), PREPARE.prepare_images([noise()] * 2))
        assert file.tell() == 7


def test_a_decoder_does_not_reach_past_a_gzip_stream(tmp_path):
    Image.fromarray(noise()).save(file := io.BytesIO(), "TIFF", compression="tiff_lzw")
    (tmp_path / "a").write_bytes(gzip.compress(file.getvalue()))
    with gzip.open(tmp_path / "a") as stream:
        assert_same(PREPARE.prepare_images(stream), PREPARE.prepare_images(noise()))


def test_paths_in_a_column_and_a_path_that_looks_like_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [str(write_image(Path(name))) for name in ("data:a,b.png", "http:/a.png")]
    for column in (np.array(names), np.array(names, object)):
        assert_same(PREPARE.prepare_images(column), PREPARE.prepare_images([noise()] * 2))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_arrays_give_what_their_file_gives(tmp_path, channels):
    array = np.dstack([noise(0), noise(1)])[..., :channels]
    Image.fromarray(array.squeeze()).save(tmp_path / "a.png")
    forms = [array, array.squeeze(), array.transpose(2, 0, 1).copy()]
    forms += [torch.from_numpy(form) for form in forms]
    wanted = PREPARE.prepare_images(tmp_path / "a.png")
    for form in forms:
        assert_same(PREPARE.prepare_images(form), wanted)
    assert_same(PREPARE.prepare_images(torch.stack([forms[-1]] * 2)), wanted * 2)
    pictures = [Image.open(tmp_path / "a.png")] * 3
    videos = [pictures, np.stack([array] * 3), torch.stack([forms[-1]] * 3), [forms[-1]] * 3]
    assert_same(PREPARE.prepare_videos([array] * 3), PREPARE.prepare_videos(pictures))
    assert_same(PREPARE.prepare_videos(videos), PREPARE.prepare_videos(pictures) * 4)


def test_a_last_axis_of_three_is_the_channels():
    array = noise(0, 3, 40)
    assert_same(PREPARE.prepare_images(array), PREPARE.prepare_images(Image.fromarray(array)))


class Upload:
    async def read(self, size=-1):
        return b""


def closed(file):
    file.close()
    return file


def base64_of(format):
    Image.fromarray(noise()).save(file := io.BytesIO(), format)
    return base64.b64encode(file.getvalue())


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("https://127.0.0.1:1/a.png?key=secret", "URLs are never fetched"),
        (Path("https://127.0.0.1:1/a.png?key=secret"), "URLs are never fetched"),
        ("s3://bucket/a.png", "URLs are never fetched"),
        (base64_of("PNG").decode(), "this is base64 text"),
        (base64_of("JPEG").decode(), "this is base64 text"),
        (base64_of("JPEG"), "this is base64 text"),
        ("a\0b", "neither a path nor a data URL"),
        ("data:;base64,AAAAA", "base64 is damaged"),
        ("data:text/html,secret", "not a supported image"),
        (b"", "empty"),
        (io.StringIO("a"), "open it with 'rb'"),
        (closed(io.BytesIO()), "file object is closed"),
        (Upload(), "asynchronous"),
        ({"bytes": b""}, "not dict"),
        (np.zeros((3, 40, 4), np.uint8), "ambiguous: it may have 3 channels first or 4 last"),
        (np.zeros((1, 40, 1), np.uint8), "ambiguous"),
        (np.zeros((9, 40, 40), np.uint8), "no axis of 1 to 4 channels"),
        (torch.zeros(3, 40, 40), "float32 .* scale is not known"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else type(value).__name__,
)
def test_refusals_are_short_and_name_the_cause(item, message):
    with pytest.raises(ValueError, match=f"^item 1: .*{message}") as raised:
        PREPARE.prepare_images([noise(), item])
    assert len(str(raised.value)) < 200
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(("model_type", "flags"), [("qwen2_vl", {}), ("qwen3_vl", {"fps": 3})])
def test_a_path_gives_what_the_command_line_gives(
    make_encoder, checkpoint, path, model_type, flags
):
    options = flags | {"max_frames": 8, "max_pixels": 5000}
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    write_video(path, clip(21))
    assert encode(checkpoint(model_type), path, *arguments, out=path.parent) == 0
    stored = load_output(f"{path}.safetensors")
    out = make_encoder(model_type, recorder="none").encode_videos([path], **options).to("cpu")
    assert_matches(out, stacked(stored))
    assert torch.equal(out.timestamps, stored.timestamps)
    assert out.origins[0].duration == stored.origins[0].duration


@pytest.mark.parametrize("model", [QWEN2, QWEN3])
def test_given_frames_are_sampled_only_when_asked(path, model):
    prepare, frames = preprocessor(model).prepare_videos, clip(31)
    assert len(prepare(frames, frame_rate=10)[0].origin.timestamps) == 31
    assert prepare(clip(1, 28, 28).repeat(800, 0))[0].grid[0] == 400
    assert prepare(frames, max_frames=12)[0].grid[0] == 6
    write_video(path, frames)
    mixed = prepare([path, frames], fps=3, frame_rate=[None, 10])
    assert_same(mixed[1:], mixed[:1])
    assert mixed[0].origin.duration == mixed[1].origin.duration
    for videos, options, message in [
        ([frames], {"fps": 3}, "fps needs the rate of the given frames"),
        ([path], {"frame_rate": 3}, "a file has its own frame_rate"),
        ([write_image(path.with_name("a"))], {}, r"this is an image \(PNG\)"),
        ([[noise(), None]], {}, "item 0: frame 1: .*not NoneType"),
        ([iter(frames)], {}, "a list of pictures or a uint8 array, not"),
        (mixed, {"max_frames": 3}, "already prepared, so max_frames cannot apply"),
    ]:
        with pytest.raises(ValueError, match=message):
            prepare(videos, **options)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    ("own", "call", "in_force"),
    [
        ((None, None), (None, 5000), (None, 5000)),
        ((9000, 20_000), (None, 90_000), (9000, 90_000)),
        ((9000, 20_000), (None, 5000), (5000, 5000)),
        ((9000, 20_000), (np.int64(90_000), None), (90_000, 90_000)),
    ],
)
def test_pixel_bounds_for_one_call(family, own, call, in_force):
    ours, wanted = (Preprocessor(adapter_for(family, {}), None, None, *b) for b in (own, in_force))
    image, video, bounds = noise(0, 200, 260), clip(2, 200, 260), ("min_pixels", "max_pixels")
    options, before = dict(zip(bounds, call, strict=True)), ours.prepare_images(image)
    assert_same(ours.prepare_images(image, **options), wanted.prepare_images(image))
    assert_same(ours.prepare_videos(video, **options), wanted.prepare_videos(video))
    assert_same(ours.prepare_images(image), before)


def test_every_call_takes_the_forms_and_the_bounds(make_encoder, tmp_path):
    encoder = make_encoder("qwen2_vl", token_budgets=[8])
    data = bytearray(write_image(tmp_path / "a", 0, 200, 200).read_bytes())
    wanted = encoder.encode_images(encoder.prepare_images(data, max_pixels=4000))
    assert wanted.grid_thw.tolist() == [[1, 4, 4]]
    assert torch.equal(encoder.encode_images(data, max_pixels=4000).embeddings, wanted.embeddings)
    with encoder.engine.lock, io.BytesIO(data) as file:
        items = data, file, HOLDERS["data URL"](data)
        futures = [encoder.submit([item], max_pixels=4000) for item in items]
        data.clear()
    for future in futures:
        assert_matches(future.result(60), stacked(wanted))
    with pytest.raises(ValueError, match="already prepared, so max_pixels"):
        encoder.submit(encoder.prepare_images(noise()), max_pixels=4000).result(60)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)])
def test_the_preprocessor_works_in_dataloader_workers(checkpoint, tmp_path, start):
    encoder = VisionEncoder.from_pretrained(checkpoint("qwen3_vl"), "cpu")
    pickled = pickle.dumps(encoder.preprocessor)
    assert len(pickled) < 10_000
    paths = [write_image(tmp_path / str(seed), seed) for seed in range(4)]
    loader = torch.utils.data.DataLoader(
        paths,
        batch_size=2,
        num_workers=1,
        collate_fn=pickle.loads(pickled).prepare_images,
        multiprocessing_context=start,
    )
    assert_same([item for batch in loader for item in batch], encoder.prepare_images(paths))


def test_a_forked_worker_decodes_after_its_parent_has(path):
    def work():
        gc.collect()  # frees whatever decoder the parent has left behind
        torch.set_num_threads(1)
        assert_same(PREPARE.prepare_videos(path), wanted)

    wanted = PREPARE.prepare_videos(write_video(path, clip(4, 256, 256), codec="libx264"))
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 0


def test_a_row_of_datasets_and_a_file_for_writing_are_named():
    with pytest.raises(ValueError, match="not dict"):
        PREPARE.prepare_images({"bytes": b"", "path": None})
    with open(os.devnull, "wb") as file, pytest.raises(ValueError, match="cannot be read"):
        PREPARE.prepare_images(file)
