"""With `cache_bytes`, an input that comes again gets the result that it would get anew."""

import base64
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from mm_encoder_graphs import CaptureConfig, VisionEncoder, pages
from mm_encoder_graphs.engine import cache
from mm_encoder_graphs.media.preprocess import Preprocessor
from tests.support.children import in_a_child
from tests.support.media_files import clip, noise, tiff, write_image, write_video
from tests.support.models import OUT_WIDTH, assert_matches, stacked
from tests.support.submitting import SECONDS

PICTURES = [noise(seed, 64, 64) for seed in range(8)]
RESULT_BYTES = 3 * 4 * OUT_WIDTH * 4  # Qwen3-VL's three levels of four tokens, in fp32


@pytest.fixture
def load(checkpoint, target):
    made = []

    def load(cache_bytes=1 << 20, model_type="qwen3_vl"):
        config = CaptureConfig([4, 16], recorder=target[1])
        options = {"min_pixels": 64 * 64} if model_type == "qwen3_vl" else {}
        folder = checkpoint(model_type)
        made.append(
            VisionEncoder.from_pretrained(
                folder, target[0], "float32", capture=config, cache_bytes=cache_bytes, **options
            )
        )
        return made[-1]

    yield load
    for encoder in made:
        encoder.close()


def counts(encoder):
    return encoder.stats().cache_hits, encoder.stats().cache_misses


def change_weights(encoder):
    name, weight = next(item for item in encoder.engine.weights.items() if "fc1.w" in item[0])
    encoder.load_weights([(name, 1.5 * weight)])


def fresh(encoder, method, *given, **options):
    """The result without the cache."""
    limit, encoder.engine.cache.max_bytes = encoder.engine.cache.max_bytes, 0
    out = getattr(encoder, method)(*given, **options)
    encoder.engine.cache.max_bytes = limit
    return out


@pytest.mark.parametrize("cache_bytes", [None, 0])
def test_it_is_off_by_default(load, cache_bytes):
    encoder = load(cache_bytes)
    for _ in range(2):
        encoder.encode_images(PICTURES[0])
    assert (encoder.stats().replays, counts(encoder), encoder.stats().cache_bytes) == (2, (0, 0), 0)


@pytest.mark.parametrize("cache_bytes", [-1, 1.5, "1GB", True])
def test_a_bad_size_is_refused(cache_bytes):
    with pytest.raises(ValueError, match="cache_bytes must be"):
        VisionEncoder.from_pretrained("absent", cache_bytes=cache_bytes)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "idefics3", "siglip"])
def test_a_file_is_found_in_any_form_and_is_not_decoded(load, tmp_path, monkeypatch, model_type):
    encoder, path = load(model_type=model_type), write_image(tmp_path / "a.png", 0, 64, 96)
    first, data = encoder.encode_images(path), path.read_bytes()
    computed = encoder.stats().real_tokens
    monkeypatch.setattr(Preprocessor, "prepare_image", lambda *_, **__: pytest.fail("decoded"))
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    for form in path.rename(tmp_path / "b"), data, bytearray(data), io.BytesIO(data), url:
        for out in encoder.encode_images(form), encoder.submit(form).result(SECONDS):
            assert torch.equal(stacked(out), stacked(first))
            assert torch.equal(out.grid_thw, first.grid_thw)
            assert (out.origins, out.identity) == (first.origins, first.identity)
    assert (counts(encoder), encoder.stats().real_tokens) == ((10, 1), computed)


def test_decoded_pictures_are_found_by_their_pixels(load):
    encoder, picture = load(), PICTURES[0].copy()
    first = encoder.encode_images(picture)
    stream = SimpleNamespace(read=io.BytesIO(tiff(picture)).read)
    forms = [
        Image.fromarray(picture),
        stream,
        *pages(tiff(picture)),
        *encoder.prepare_images(picture),
    ]
    assert torch.equal(stacked(encoder.encode_images(forms)), stacked(first).repeat(1, 4, 1))
    assert torch.equal(stacked(encoder.submit(forms[-1:]).result(SECONDS)), stacked(first))
    picture[-1, -1, -1] ^= 1
    encoder.encode_images(picture)
    encoder.encode_images(PICTURES[0].reshape(32, 128, 3))
    assert counts(encoder) == (5, 3)


def test_a_name_a_size_and_a_date_are_no_key(load, tmp_path):
    encoder, path = load(), write_image(tmp_path / "a.bmp", 0, 64, 64, "BMP")
    encoder.encode_images(path)
    before = path.stat()
    os.utime(write_image(path, 1, 64, 64, "BMP"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_matches(encoder.encode_images(path), stacked(fresh(encoder, "encode_images", path)))
    assert counts(encoder) == (0, 2)


def test_a_file_that_changes_while_it_is_read_is_not_kept(load, tmp_path, monkeypatch):
    encoder, path, prepare = load(), write_image(tmp_path / "a.png"), Preprocessor.prepare_image

    def overwrite_first(*given, **options):
        write_image(path, seed=1)
        return prepare(*given, **options)

    monkeypatch.setattr(Preprocessor, "prepare_image", overwrite_first)
    encoder.encode_images(path)
    assert encoder.stats().cache_bytes == 0


def test_every_setting_is_in_a_files_key(load, tmp_path):
    pytest.importorskip("av")
    encoder, picture = load(), write_image(tmp_path / "a.png", 0, 128, 128)
    video = write_video(tmp_path / "a.mp4", clip(30, 96, 96))
    sizes = [{}, {"max_pixels": 64 * 64}, {"min_pixels": 160 * 160}]
    samplings = [{"fps": 3}, {"max_frames": 2}, {"start": 1}, {"end": 1}]
    calls = [("encode_images", picture, options) for options in sizes]
    calls += [("encode_videos", video, options) for options in sizes + samplings]
    for method, given, options in calls * 2:
        out, wanted = (
            getattr(encoder, method)(given, **options),
            fresh(encoder, method, given, **options),
        )
        assert_matches(out, stacked(wanted))
        assert out.origins[0].duration == wanted.origins[0].duration
        assert str(out.timestamps) == str(wanted.timestamps)
    assert counts(encoder) == (len(calls), len(calls))
    with pytest.raises(ValueError, match="this is a video"):
        encoder.encode_images(video)
    with pytest.raises(ValueError, match="its own frame_rate"):
        encoder.encode_videos(video, frame_rate=5)


def test_decoded_frames_get_this_calls_times(load):
    encoder = load()
    outs = [encoder.encode_videos(clip(2, 64, 64), frame_rate=rate) for rate in (1, 4)]
    assert [out.timestamps.tolist() for out in outs] == [[0, 1], [0, 0.25]]
    assert counts(encoder) == (1, 1)


@pytest.mark.parametrize("threads", [1, 3])
def test_hits_and_misses_mix_in_order_and_keep_their_numbers(load, set_threads, threads):
    set_threads(threads)
    encoder, given = load(), [noise(seed, 64, 64 + 32 * (seed % 3)) for seed in range(9)]
    encoder._scheduler._direct_round_tokens = 10
    wanted = stacked(fresh(encoder, "encode_images", given))
    encoder.encode_images(given[1::4])
    assert_matches(encoder.encode_images(given), wanted)
    assert counts(encoder) == (2, 9)
    with pytest.raises(ValueError, match=r"^item 2: not a supported"):
        encoder.encode_images([*given[:2], b"junk"])
    change_weights(encoder)
    wanted = stacked(fresh(encoder, "encode_images", given))
    encoder.encode_images(given[::4])
    assert_matches(encoder.submit(given).result(SECONDS), wanted)


@pytest.mark.parametrize("inference_mode", [False, True])
def test_changing_a_result_changes_no_later_hit(load, tmp_path, inference_mode):
    pytest.importorskip("av")
    encoder, video = load(), write_video(tmp_path / "a.mp4", clip(4, 64, 64))
    wanted = fresh(encoder, "encode_videos", video)
    for mode in inference_mode, False, False:
        with torch.inference_mode(mode):
            out = encoder.encode_videos(video)
            assert_matches(out, stacked(wanted))
            assert torch.equal(out.timestamps, wanted.timestamps)
            for tensor in out.embeddings, *out.deepstack, out.grid_thw, out.origins[0].timestamps:
                tensor.zero_()
    assert counts(encoder) == (2, 1)


def test_it_keeps_the_most_recently_used_within_its_size(load):
    encoder = load(3 * RESULT_BYTES + 1)
    for number in 0, 1, 2, 0, 3:
        encoder.encode_images(PICTURES[number])
    encoder.encode_images(noise(0, 128, 128))  # too large to keep, so it evicts nothing
    assert (counts(encoder), encoder.stats().cache_bytes) == ((1, 5), 3 * RESULT_BYTES)
    encoder.encode_images([PICTURES[number] for number in (0, 2, 3)])
    assert counts(encoder) == (4, 5)
    encoder.encode_images(PICTURES)
    held = [hit.result.untyped_storage().nbytes() for hit in encoder.engine.cache._entries.values()]
    assert held == [RESULT_BYTES] * 3
    encoder.close()
    assert encoder.stats().cache_bytes == 0


def test_a_lack_of_memory_for_the_copy_costs_only_the_copy(load, monkeypatch):
    def out_of_memory(device):
        raise torch.OutOfMemoryError

    encoder = load()
    monkeypatch.setattr(cache, "StreamMark", out_of_memory)
    assert len(encoder.encode_images(PICTURES[0]).embeddings) == 4
    assert encoder.stats().cache_bytes == 0


def test_hits_are_joined_through_the_host_if_the_result_fits_only_once(load, monkeypatch):
    encoder, empty, failed = load(), torch.empty, []
    wanted = stacked(fresh(encoder, "encode_images", PICTURES))
    encoder.encode_images(PICTURES[3])

    def fails_once(*shape, **options):
        if shape == wanted.shape and not failed:
            failed.append(shape)
            raise torch.OutOfMemoryError
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", fails_once)
    assert_matches(encoder.encode_images(PICTURES), wanted)
    assert failed


def test_new_weights_empty_it(load):
    encoder = load()
    old = encoder.encode_images(PICTURES[0])
    change_weights(encoder)
    assert encoder.stats().cache_bytes == 0
    new = encoder.encode_images(PICTURES[0])
    assert not torch.allclose(stacked(new), stacked(old))
    assert torch.equal(stacked(encoder.encode_images(PICTURES[0])), stacked(new))
    assert counts(encoder) == (1, 2)


@pytest.mark.parametrize("way", ["list", "iterator", "submit"])
def test_a_hit_that_a_load_overtakes_is_not_returned(load, monkeypatch, set_threads, way):
    set_threads(1)
    encoder, get = load(), cache.ResultCache._get
    encoder.encode_images(PICTURES[0])

    def load_after_a_hit(self, key):
        if hit := get(self, key):
            change_weights(encoder)
        return hit

    monkeypatch.setattr(cache.ResultCache, "_get", load_after_a_hit)
    given = PICTURES[:2]
    if way == "iterator":
        with pytest.raises(RuntimeError, match="the weights changed during the call"):
            encoder.encode_images(iter(given))
    else:
        out = (
            encoder.encode_images(given) if way == "list" else encoder.submit(given).result(SECONDS)
        )
        assert_matches(out, stacked(fresh(encoder, "encode_images", given)))


def test_a_result_that_a_load_overtakes_is_not_kept(load, monkeypatch):
    encoder, keep = load(), cache.ResultCache.keep
    monkeypatch.setattr(cache.ResultCache, "keep", lambda *x: change_weights(encoder) or keep(*x))
    encoder.encode_images(PICTURES[0])
    assert encoder.stats().cache_bytes == 0


def test_many_threads_share_a_cache_that_is_too_small(load):
    encoder, start = load(5 * RESULT_BYTES), threading.Barrier(4, timeout=SECONDS)
    wanted = stacked(fresh(encoder, "encode_images", PICTURES)).unflatten(1, (8, 4))

    def chat(seed):
        start.wait()
        for turn in range(15):
            numbers = [(seed + turn * step) % 8 for step in (0, 1, 3)]
            given = [PICTURES[number] for number in numbers]
            out = (
                encoder.submit(given).result(SECONDS) if seed % 2 else encoder.encode_images(given)
            )
            assert_matches(out, wanted[:, numbers].flatten(1, 2))
            assert encoder.stats().cache_bytes <= 5 * RESULT_BYTES

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(chat, range(4)))
    assert sum(counts(encoder)) == 4 * 15 * 3
    assert counts(encoder)[0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_does_not_wait_for_its_parents_use_of_the_cache(cpu_encoder):
    cpu_encoder.engine.cache.max_bytes = 1 << 20
    wanted = stacked(cpu_encoder.encode_images(PICTURES[0]))
    with cpu_encoder.engine.cache._lock:
        in_a_child(lambda: assert_matches(cpu_encoder.encode_images(PICTURES[0]), wanted))


@pytest.mark.gpu
def test_a_hit_is_ready_on_another_stream_than_the_one_that_made_it(checkpoint, monkeypatch):
    def keep_late(*given, keep=cache.ResultCache.keep):
        torch.cuda._sleep(500_000_000)  # after the round, for which any later one waits anyway
        keep(*given)

    config, side = CaptureConfig([16], recorder="cuda"), torch.cuda.Stream()
    folder = checkpoint("qwen2_vl")
    with VisionEncoder.from_pretrained(
        folder, "cuda", capture=config, cache_bytes=1 << 20
    ) as encoder:
        wanted = fresh(encoder, "encode_images", PICTURES[0]).embeddings
        with torch.cuda.stream(side):
            encoder.encode_images(PICTURES[1])  # a stream's first allocations may wait
            monkeypatch.setattr(cache.ResultCache, "keep", keep_late)
            encoder.encode_images(PICTURES[0])
        assert torch.equal(encoder.encode_images(PICTURES[0]).embeddings, wanted)
        assert counts(encoder) == (1, 2)
