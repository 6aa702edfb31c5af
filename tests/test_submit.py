"""`encoder.submit`. Holding the runtime's lock makes requests wait together, with no timing."""

import asyncio
import gc
import queue
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from PIL import Image

from mm_encoder_graphs import CaptureConfig, VisionEncoder, accelerate
from mm_encoder_graphs.runtime import request_queue
from tests.support.media_files import clip, noise, write_image
from tests.support.models import FAMILIES, assert_matches, stacked, stock_tower, tiny_model

SECONDS = 120  # only so that a deadlock ends the test


@pytest.fixture
def encoder(make_encoder):
    return make_encoder("qwen2_vl", token_budgets=[8, 32])


def tiny(seed):
    """4 tokens."""
    return noise(seed, 56, 56)


def prepared(encoder, seed):
    return encoder.preprocessor.prepare_images([tiny(seed)])


def video(encoder, rounds):
    """Two frames of 16 tokens fill the largest graph."""
    encoder.preprocessor.min_pixels = encoder.preprocessor.max_pixels = 112 * 112
    (made,) = encoder.preprocessor.prepare_videos([clip(4 * rounds, 112, 112)], frame_rate=2)
    encoder.preprocessor.min_pixels = encoder.preprocessor.max_pixels = None
    assert made.grid == (2 * rounds, 8, 8)
    return [made]


def assert_same(future, wanted):
    out = future.result(SECONDS)
    assert torch.equal(out.grid_thw, wanted.grid_thw)
    assert_matches(out, stacked(wanted))
    return out


def on_each_round(encoder, monkeypatch, action=lambda number: None):
    """Calls `action(round's number)` before each round. Returns the list of the rounds' grids."""
    rounds, encode = [], encoder.runtime.encode_stacked

    def watched(items, *rest):
        if threading.current_thread() is not threading.main_thread():
            rounds.append([item.grid for item in items])
            action(len(rounds))
        return encode(items, *rest)

    monkeypatch.setattr(encoder.runtime, "encode_stacked", watched)
    return rounds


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
    with encoder.runtime.lock:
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
        with encoder.runtime.lock:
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
    with encoder.runtime.lock:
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
        "No such file.*absent.png": tmp_path / "absent.png",
        "Is a directory|not a regular file": tmp_path,
        "item 1: .*not float64": np.zeros((9, 9, 3)),
        "item 1: .*not NoneType": None,
        "item 1 was prepared for a model with other": prepared(other, 0)[0],
    }
    with encoder.runtime.lock:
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
    with encoder.runtime.lock:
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
    with encoder.runtime.lock:
        wide, good = (
            encoder.submit(encoder.prepare_images([noise(0, 56, width)])) for width in (84, 56)
        )
    assert isinstance(wide.exception(SECONDS), torch.OutOfMemoryError)
    assert_same(good, encoder.encode_images([tiny(0)]))


def test_inputs_may_be_reused_or_closed_at_once(encoder, monkeypatch, tmp_path):
    array, path, go = tiny(0), write_image(tmp_path / "a.png", 1, 56, 56), threading.Event()
    wanted, prepare = encoder.encode_images([array, path]), encoder.preprocessor.prepare_images
    monkeypatch.setattr(
        encoder.preprocessor, "prepare_images", lambda items: go.wait(SECONDS) and prepare(items)
    )
    with Image.open(path) as image:
        items = [array, image]
        future = encoder.submit(items)
    array[:], items[:] = 0, []
    go.set()
    assert_same(future, wanted)


def test_a_slow_decode_holds_nobody_up(encoder, monkeypatch):
    go, prepare = threading.Event(), encoder.preprocessor.prepare_image

    def slow_if_wide(image):
        assert image.shape[1] == 56 or go.wait(SECONDS)
        return prepare(image)

    monkeypatch.setattr(encoder.preprocessor, "prepare_image", slow_if_wide)
    slow = encoder.submit([noise(0, 56, 84)])
    encoder.submit([tiny(0)]).result(SECONDS)
    assert not slow.done()
    go.set()
    assert len(slow.result(SECONDS).embeddings) == 6


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [("MAX_REQUESTS", 3, "3 requests"), ("MAX_PIXEL_BYTES", 3 * 56 * 56 * 3, "GiB of pixels")],
)
def test_a_full_queue_refuses_until_there_is_room(encoder, monkeypatch, limit, value, cause):
    monkeypatch.setattr(request_queue, limit, value)
    with encoder.runtime.lock:
        futures = [encoder.submit([tiny(seed)]) for seed in range(3)]
        with pytest.raises(queue.Full, match=cause):
            encoder.submit([tiny(3)])
        assert futures[0].cancel()
        futures[0] = encoder.submit([tiny(3)])
    assert all(len(future.result(SECONDS).embeddings) == 4 for future in futures)
    assert len(encoder.submit([tiny(0)] * 9).result(SECONDS).embeddings) == 36


def test_files_are_not_decoded_beyond_the_limit(encoder, monkeypatch, tmp_path):
    monkeypatch.setattr(request_queue, "MAX_PIXEL_BYTES", 56 * 56 * 3)
    path, decoded, go = write_image(tmp_path / "a.png", 1, 56, 56), [], threading.Event()
    threads, prepare = request_queue.PREPARING_THREADS, encoder.preprocessor.prepare_image

    def counted(image):
        decoded.append(go.wait(SECONDS))
        return prepare(image)

    monkeypatch.setattr(encoder.preprocessor, "prepare_image", counted)
    with encoder.runtime.lock:
        futures = [encoder.submit([path]) for _ in range(4 * threads)]
        go.set()
        assert not wait(futures, 0.3).done
        assert len(decoded) <= threads
    assert all(len(future.result(SECONDS).embeddings) == 4 for future in futures)


def test_a_cancelled_request_takes_no_more_replays(encoder, monkeypatch):
    rounds = on_each_round(encoder, monkeypatch, lambda number: number == 2 and long.cancel())
    with encoder.runtime.lock:
        waiting, long = encoder.submit(prepared(encoder, 0)), encoder.submit(video(encoder, 9))
        assert waiting.cancel()
    assert wait([waiting, long], SECONDS).done == {waiting, long}
    assert long.cancelled()
    assert_same(encoder.submit([tiny(1)]), encoder.encode_images([tiny(1)]))
    assert rounds == [[(2, 8, 8)], [(2, 8, 8)], [(1, 4, 4)]]


def test_close_finishes_every_request_and_ends_the_threads(encoder):
    wanted, before = encoder.encode_images([tiny(0)]), set(threading.enumerate())
    futures = [encoder.submit(video(encoder, 5)), *(encoder.submit([tiny(0)]) for _ in range(20))]
    encoder.close()
    assert all(future.done() and not future.exception() for future in futures)
    assert_same(futures[-1], wanted)
    assert set(threading.enumerate()) <= before
    with pytest.raises(RuntimeError, match="closed"):
        encoder.submit([tiny(0)])


def test_a_callback_may_submit_and_close(encoder):
    later, closed = [], threading.Event()

    def callback(_):
        later.extend(encoder.submit(items) for items in ([None], [tiny(1)]))
        encoder.close()
        closed.set()

    with encoder.runtime.lock:
        encoder.submit([tiny(0)]).add_done_callback(callback)
        long = encoder.submit(video(encoder, 4))
    assert closed.wait(SECONDS)
    assert [len(future.result(SECONDS).embeddings) for future in (long, later[1])] == [128, 4]


def test_new_weights_never_give_half_a_video(encoder, monkeypatch):
    weights = tiny_model("qwen2_vl", seed=1).model.visual.state_dict().items()
    on_each_round(encoder, monkeypatch, lambda n: n == 3 and encoder.load_weights(weights))
    (future := encoder.submit(long := video(encoder, 4))).result(SECONDS)
    assert_same(future, encoder.encode_videos(long))


def test_submitters_and_direct_callers_on_their_own_streams(encoder, device):
    wanted = [stacked(encoder.encode_images([tiny(seed)])) for seed in range(6)]

    def call(index):
        seed, stream = index % 6, torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream), torch.inference_mode():
            if index % 4:
                out = encoder.submit([tiny(seed)]).result(SECONDS)
            else:
                out = encoder.encode_images([tiny(seed)])
            assert_matches(out, wanted[seed])

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(call, range(48)))) == 48


def test_a_direct_call_runs_before_the_next_round(encoder, monkeypatch):
    small, lock = prepared(encoder, 0), encoder.runtime.lock

    def start_a_caller(number):
        if rounds[-1] != [small[0].grid] and number < 20:
            threading.Thread(target=encoder.encode_images, args=[small]).start()
            while not lock._turnstile.locked():  # until it waits for its turn
                time.sleep(0.001)

    rounds = on_each_round(encoder, monkeypatch, start_a_caller)
    encoder.submit(video(encoder, 12)).result(SECONDS)
    assert [grids[0] for grids in rounds[:20]] == [(2, 8, 8), (1, 4, 4)] * 10


def test_an_accelerated_models_encoder_takes_requests(target):
    model = tiny_model("qwen2_vl").to(target[0])
    encoder = accelerate(model, CaptureConfig(token_budgets=[32], recorder=target[1]))
    with torch.no_grad():
        model.model.visual.merger.ln_q.weight.mul_(2)
    wanted = encoder.encode_videos(long := video(encoder, 6))
    future = encoder.submit(long)
    encoder.close()
    assert future.done()
    assert_same(future, wanted)


def test_a_moved_models_encoder_knows_where_it_is(target):
    model = tiny_model("qwen2_vl")
    with accelerate(model, CaptureConfig(recorder="none")) as encoder:
        model.to(target[0], torch.bfloat16)
        assert (encoder.device, encoder.dtype) == (model.device, torch.bfloat16)
        assert encoder.submit([tiny(0)]).result(SECONDS).embeddings.dtype == torch.bfloat16


def test_a_callback_may_close_while_a_second_accelerate_waits():
    model, config = tiny_model("qwen2_vl"), CaptureConfig(max_tokens=32)
    first = accelerate(model, config)

    def close_once_refused(_):
        while not first._requests._is_closed:
            time.sleep(0.001)
        first.close()

    with first.runtime.lock:
        first.submit(prepared(first, 0)).add_done_callback(close_once_refused)
        long = first.submit(video(first, 3))
    threading.Thread(target=lambda: accelerate(model, config).close(), daemon=True).start()
    assert len(long.result(SECONDS).embeddings) == 96


def test_a_dropped_encoder_is_freed(checkpoint):
    encoder = VisionEncoder.from_pretrained(checkpoint("qwen2_vl"), "cpu")
    before = set(threading.enumerate())
    (kept := encoder.submit([tiny(0)])).result(SECONDS)
    threads, runtime = set(threading.enumerate()) - before, weakref.ref(encoder.runtime)
    del encoder
    for thread in threads:
        thread.join(SECONDS)
    assert threads
    assert kept.done()
    assert runtime() is None


def test_requests_finish_after_the_main_thread_has_ended(checkpoint):
    program = """
import sys, threading, numpy
from mm_encoder_graphs import VisionEncoder
encoder = VisionEncoder.from_pretrained(sys.argv[1], "cpu")
images = [numpy.zeros((56, 56, 3), "uint8")]
encoder.encode_images(images)
def serve():
    threading.main_thread().join()
    print(len(first.result().embeddings), len(encoder.submit(images).result().embeddings))
first = encoder.submit(images * 50)
threading.Thread(target=serve).start()
"""
    command = [sys.executable, "-c", program, checkpoint("qwen2_vl")]
    assert subprocess.check_output(command, timeout=SECONDS).split() == [b"200", b"4"]
