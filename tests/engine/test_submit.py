"""`encoder.submit`. Holding the engine's lock makes requests wait together, with no timing."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import wait

import numpy as np
import pytest
import torch
from PIL import Image

from mm_encoder_graphs.engine import requests
from tests.support.media_files import clip, noise, write_image
from tests.support.models import FAMILIES, assert_matches, stacked, stock_tower
from tests.support.submitting import SECONDS, assert_same, on_each_round, prepared, tiny, video


@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_gives_what_a_call_gives(make_encoder, family, tmp_path):
    encoder = make_encoder(family, token_budgets=[8, 32])
    encoder.preprocessor.max_pixels = 200 * 200
    videos = encoder.preprocessor.prepare_videos([clip(14, 64, 96)], frame_rate=2)
    items = [
        write_image(tmp_path / "a.png", 1, 60, 90),
        Image.fromarray(noise(2, 200, 200)).convert("P"),  # more than the largest graph holds
        *videos,
        noise(3, 90, 60),
        *prepared(encoder, 4),
    ]
    out = assert_same(encoder.submit(iter(items)), encoder.encode_images(items))
    assert out.model_type == family
    assert out.split()[2].timestamps.tolist() == [frame / 2 for frame in range(14)]
    assert not out.embeddings.is_inference()


def test_one_item_and_none(encoder):
    assert_same(encoder.submit(tiny(0)), encoder.encode_images([tiny(0)]))
    assert encoder.submit([]).result(SECONDS).embeddings.shape == (0, 64)


def test_asyncio_needs_only_wrap_future(encoder):
    async def encode_all():
        return await asyncio.gather(
            *(asyncio.wrap_future(encoder.submit([tiny(s)])) for s in (0, 1))
        )

    for seed, out in enumerate(asyncio.run(encode_all())):
        assert_matches(out, stacked(encoder.encode_images([tiny(seed)])))


def test_requests_that_wait_together_share_replays_but_no_memory(encoder):
    with encoder.engine.lock:
        futures = [encoder.submit(prepared(encoder, seed)) for seed in range(32)]
        assert not any(future.done() for future in futures)
    wait(futures, SECONDS)
    assert encoder.stats().replays == 32 * 4 // 32
    for seed, future in enumerate(futures):
        out = assert_same(future, encoder.encode_images([tiny(seed)]))
        assert out.embeddings.untyped_storage().nbytes() == out.embeddings.nbytes


def test_a_dropped_result_is_freed_without_a_garbage_collection(encoder):
    gc.disable()
    try:
        with encoder.engine.lock:
            kept, dropped = (encoder.submit(prepared(encoder, seed)) for seed in (0, 1))
        memory = weakref.ref(dropped.result(SECONDS).embeddings)
        encoder.close()  # so that the threads have left their frames
        del dropped
        assert memory() is None
        assert kept.done()
    finally:
        gc.enable()


def test_small_requests_and_a_long_video_take_turns(encoder, monkeypatch):
    long, small, order = video(encoder, 4), prepared(encoder, 0), []

    def submit(name, items):
        (future := encoder.submit(items)).add_done_callback(lambda _: order.append(name))
        return future

    # Enough small ones to fill every round, for as long as the video lasts.
    def flood(number):
        if number < 8:
            for _ in range(8 if number % 2 else 0):
                submit("small", small)

    rounds = on_each_round(encoder, monkeypatch, flood)
    with encoder.engine.lock:
        future = submit("video", long)
    assert_same(future, encoder.encode_videos(long))
    encoder.close()
    assert rounds == [[(2, 8, 8)], [(1, 4, 4)] * 8] * 4
    assert order == ["small"] * 24 + ["video"] + ["small"] * 8


def test_a_video_without_graphs_is_one_eager_item(make_encoder, monkeypatch):
    encoder = make_encoder("qwen2_vl", max_tokens=32, recorder="none")
    rounds = on_each_round(encoder, monkeypatch)
    encoder.submit(video(encoder, 3)).result(SECONDS)
    assert (len(rounds), encoder.stats().eager_items) == (3, 1)


def test_a_bad_item_fails_its_own_request(encoder, make_encoder, tmp_path):
    (text := tmp_path / "text.png").write_text("words")
    other = make_encoder("qwen3_vl", recorder="none")
    bad = {
        "item 1: .*not a supported image": text,
        "item 1 cannot be read: .*No such file.*absent.png": tmp_path / "absent.png",
        "Is a directory|not a regular file": tmp_path,
        "item 1: .*not float64": np.zeros((9, 9, 3)),
        "item 1: .*not NoneType": None,
        "item 1: .*sparse or meta": torch.empty(9, 9, 3, dtype=torch.uint8, device="meta"),
        "^item 1: .{,100} neither a path nor a data URL$": "QUJD" * 25_000,
        "item 1 was prepared for a model with other": prepared(other, 0)[0],
    }
    with encoder.engine.lock:
        pairs = [
            (encoder.submit([tiny(0), item]), encoder.submit([tiny(0)])) for item in bad.values()
        ]
    for cause, (failed, good) in zip(bad, pairs, strict=True):
        with pytest.raises(ValueError, match=cause):
            failed.result(SECONDS)
        assert_same(good, encoder.encode_images([tiny(0)]))


def test_an_overflow_in_a_shared_replay_fails_its_own_request(make_encoder):
    encoder = make_encoder("qwen2_vl", dtype=torch.float16, token_budgets=[32])
    weight = stock_tower("qwen2_vl").patch_embed.proj.weight.detach().clone()
    weight[0] = 40  # a white patch sums to more than float16 holds, and a grey one does not
    encoder.load_weights([("patch_embed.proj.weight", weight)])
    grey, white = (
        encoder.prepare_images([np.full((56, 56, 3), value, np.uint8)]) for value in (120, 255)
    )
    with encoder.engine.lock:
        before, failed, after = map(encoder.submit, (grey * 2, grey + white, grey))
        late = encoder.submit(grey * 10 + white)
    for future, index in ((failed, 1), (late, 10)):
        with pytest.raises(ValueError, match=f"^item {index} overflows float16") as caught:
            future.result(SECONDS)
        assert caught.value.__context__ is None
    assert [len(future.result(SECONDS).embeddings) for future in (before, after)] == [8, 4]


def test_a_lack_of_memory_fails_the_request_that_needs_it(encoder, monkeypatch):
    def refuse_the_wide_one(number):
        if (1, 4, 6) in rounds[-1]:
            raise torch.OutOfMemoryError("out of memory")

    rounds = on_each_round(encoder, monkeypatch, refuse_the_wide_one)
    with encoder.engine.lock:
        wide, good = (
            encoder.submit(encoder.prepare_images([noise(0, 56, width)])) for width in (84, 56)
        )
    assert isinstance(wide.exception(SECONDS), torch.OutOfMemoryError)
    assert_same(good, encoder.encode_images([tiny(0)]))


def test_a_result_that_cannot_be_joined_fails_its_own_request(make_encoder, monkeypatch):
    encoder, join = make_encoder("qwen2_vl", token_budgets=[40]), requests._join

    def join_only_one(results):
        if len(results) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return join(results)

    def submit_beside_the_last_round(number):
        if number == 2:
            small.append(encoder.submit(prepared(encoder, 0)))

    monkeypatch.setattr(requests, "_join", join_only_one)
    small, rounds = [], on_each_round(encoder, monkeypatch, submit_beside_the_last_round)
    assert isinstance(encoder.submit(video(encoder, 3)).exception(SECONDS), torch.OutOfMemoryError)
    assert_same(small[0], encoder.encode_images([tiny(0)]))
    assert len(rounds[2]) == 2


def test_a_kept_error_keeps_no_pixels(encoder, monkeypatch):
    def refuse(number):
        raise torch.OutOfMemoryError("out of memory")

    on_each_round(encoder, monkeypatch, refuse)
    items = prepared(encoder, 0)
    pixels, future = weakref.ref(items[0].frames), encoder.submit(items)
    encoder.close()
    del items
    gc.collect()
    assert pixels() is None
    assert "in refuse" in future.exception().__notes__[0]


def test_a_refused_request_keeps_no_pixels(encoder):
    array = tiny(0)
    pixels, future = weakref.ref(array), encoder.submit([array, None])
    del array
    gc.collect()
    assert isinstance(future.exception(SECONDS), ValueError)
    assert pixels() is None


def test_inputs_may_be_reused_or_closed_at_once(encoder, monkeypatch, tmp_path):
    array, path, go = tiny(0), write_image(tmp_path / "a.png", 1, 56, 56), threading.Event()
    wanted, prepare = (
        encoder.encode_images([array, path, path]),
        encoder.preprocessor.each_image,
    )
    monkeypatch.setattr(
        encoder.preprocessor,
        "each_image",
        lambda *given, **sizes: go.wait(SECONDS) and prepare(*given, **sizes),
    )
    monkeypatch.chdir(tmp_path)
    with Image.open(path) as image:
        items = [array, image, path.name]
        future = encoder.submit(items)
    monkeypatch.chdir(write_image(tmp_path / "other" / path.name, 2, 56, 56).parent)
    array[:], items[:] = 0, []
    go.set()
    assert_same(future, wanted)


@pytest.mark.parametrize(("count", "length"), [(1, 1), (10, 5)])
def test_slow_decodes_do_not_block_other_requests(encoder, monkeypatch, count, length):
    go, prepare = threading.Event(), encoder.preprocessor.prepare_image

    def slow_if_wide(image, warn, pixels):
        assert image.shape[1] == 56 or go.wait(SECONDS)
        return prepare(image)

    monkeypatch.setattr(encoder.preprocessor, "prepare_image", slow_if_wide)
    *_, slow = (encoder.submit([noise(0, 56, 84)] * length) for _ in range(count))
    encoder.submit([tiny(0)]).result(SECONDS)
    assert not slow.done()
    go.set()
    assert len(slow.result(SECONDS).embeddings) == 6 * length
