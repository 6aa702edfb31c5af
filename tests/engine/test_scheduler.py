"""The queue behind `submit`: its limits, cancelling, closing, and other users of the tower."""

import copyreg
import queue
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from mm_encoder_graphs import CaptureConfig, VisionEncoder, accelerate
from mm_encoder_graphs.engine import scheduler
from tests.support.media_files import write_image
from tests.support.models import assert_matches, errors, stacked, tiny_model
from tests.support.submitting import SECONDS, assert_same, on_each_round, prepared, tiny, video


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [("MAX_REQUESTS", 3, "3 requests"), ("MAX_PIXEL_BYTES", 3 * 56 * 56 * 3, "GiB of pixels")],
)
def test_a_full_queue_refuses_until_there_is_room(encoder, monkeypatch, limit, value, cause):
    monkeypatch.setattr(scheduler, limit, value)
    with encoder.engine.lock:
        futures = [encoder.submit([tiny(seed)]) for seed in range(3)]
        with pytest.raises(queue.Full, match=cause):
            encoder.submit([tiny(3)])
        assert futures[0].cancel()
        futures[0] = encoder.submit([tiny(3)])
    assert all(len(future.result(SECONDS).embeddings) == 4 for future in futures)
    assert len(encoder.submit([tiny(0)] * 9).result(SECONDS).embeddings) == 36


def test_files_are_not_decoded_beyond_the_limit(encoder, monkeypatch, tmp_path):
    monkeypatch.setattr(scheduler, "MAX_PIXEL_BYTES", 56 * 56 * 3)
    path, decoded, go = write_image(tmp_path / "a.png", 1, 56, 56), [], threading.Event()
    threads, prepare = scheduler.PREPARING_THREADS, encoder.preprocessor.prepare_image

    def counted(image, warn, pixels):
        decoded.append(go.wait(SECONDS))
        return prepare(image)

    monkeypatch.setattr(encoder.preprocessor, "prepare_image", counted)
    with encoder.engine.lock:
        futures = [encoder.submit([path]) for _ in range(4 * threads)]
        go.set()
        assert not wait(futures, 0.3).done
        assert len(decoded) <= threads
    assert all(len(future.result(SECONDS).embeddings) == 4 for future in futures)
    assert len(decoded) == 4 * threads


def test_a_cancelled_request_takes_no_more_replays(encoder, monkeypatch):
    rounds = on_each_round(encoder, monkeypatch, lambda number: number == 2 and long.cancel())
    with encoder.engine.lock:
        waiting, long = encoder.submit(prepared(encoder, 0)), encoder.submit(video(encoder, 9))
        assert waiting.cancel()
    assert wait([waiting, long], SECONDS).done == {waiting, long}
    assert long.cancelled()
    assert_same(encoder.submit([tiny(1)]), encoder.encode_images([tiny(1)]))
    assert rounds == [[(2, 8, 8)], [(2, 8, 8)], [(1, 4, 4)]]


def test_a_cancelled_list_is_decoded_no_further(encoder, monkeypatch, set_threads):
    set_threads(1)
    decoded, submitted, prepare = [], threading.Event(), encoder.preprocessor.prepare_image

    def cancel_at_the_second(image, warn, pixels):
        decoded.append(submitted.wait(SECONDS))
        if len(decoded) == 2:
            future.cancel()
        return prepare(image)

    monkeypatch.setattr(encoder.preprocessor, "prepare_image", cancel_at_the_second)
    future = encoder.submit([tiny(0)] * 9)
    submitted.set()
    encoder.close()
    assert (len(decoded), future.cancelled(), encoder.stats().replays) == (2, True, 0)


def test_close_waits_for_a_submit_that_is_still_reading_its_items(encoder):
    closer = threading.Thread(target=encoder.close)

    def items():
        closer.start()
        closer.join(0.3)
        yield tiny(0)

    assert len(encoder.submit(items()).result(SECONDS).embeddings) == 4
    closer.join(SECONDS)
    assert encoder.engine.closed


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

    with encoder.engine.lock:
        encoder.submit([tiny(0)]).add_done_callback(callback)
        long = encoder.submit(video(encoder, 4))
    assert closed.wait(SECONDS)
    assert [len(future.result(SECONDS).embeddings) for future in (long, later[1])] == [128, 4]
    with pytest.raises(ValueError, match="not NoneType"):
        later[0].result(SECONDS)


def test_a_callback_that_exits_leaves_no_request_unfinished(encoder, caplog):
    with encoder.engine.lock:
        futures = [encoder.submit(prepared(encoder, seed)) for seed in range(3)]
        futures[0].add_done_callback(sys.exit)
    assert not wait(futures, SECONDS).not_done
    assert "a callback of a submitted request failed" in caplog.text


def test_a_video_never_mixes_old_and_new_weights(encoder, monkeypatch):
    tower, long = tiny_model("qwen2_vl", seed=1).model.visual, video(encoder, 4)
    weights, old = tower.state_dict().items(), encoder.encode_videos(long)
    on_each_round(encoder, monkeypatch, lambda n: n == 3 and encoder.load_weights(weights))
    (future := encoder.submit(long)).result(SECONDS)
    out = assert_same(future, encoder.encode_videos(long))
    assert errors(stacked(out), stacked(old)).min() > 0.1  # every token has the new weights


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
    small, lock = prepared(encoder, 0), encoder.engine.lock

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


def test_a_moved_models_encoder_follows_its_device_and_dtype(target):
    model = tiny_model("qwen2_vl")
    with accelerate(model, CaptureConfig(recorder="none")) as encoder:
        model.to(target[0], torch.bfloat16)
        assert (encoder.device, encoder.dtype) == (model.device, torch.bfloat16)
        assert encoder.submit([tiny(0)]).result(SECONDS).embeddings.dtype == torch.bfloat16


def test_a_callback_may_close_while_a_second_accelerate_waits():
    model, config = tiny_model("qwen2_vl"), CaptureConfig(max_tokens=32)
    first = accelerate(model, config)

    def close_once_refused(_):
        while not first._scheduler._is_closed:
            time.sleep(0.001)
        first.close()

    with first.engine.lock:
        first.submit(prepared(first, 0)).add_done_callback(close_once_refused)
        long = first.submit(video(first, 3))
    threading.Thread(target=lambda: accelerate(model, config).close(), daemon=True).start()
    assert len(long.result(SECONDS).embeddings) == 96


def test_a_dropped_encoder_is_freed(checkpoint):
    encoder = VisionEncoder.from_pretrained(checkpoint("qwen2_vl"), "cpu")
    before = set(threading.enumerate())
    (kept := encoder.submit([tiny(0)])).result(SECONDS)
    threads, engine = set(threading.enumerate()) - before, weakref.ref(encoder.engine)
    del encoder
    for thread in threads:
        thread.join(SECONDS)
    assert threads
    assert kept.done()
    assert engine() is None


def test_requests_finish_after_the_main_thread_and_before_any_exit_handler(checkpoint):
    """torch's own handlers take away the operators that the requests need."""
    program = """
import atexit, sys, threading, numpy
from mm_encoder_graphs import VisionEncoder
late, busy = (VisionEncoder.from_pretrained(sys.argv[1], "cpu") for _ in range(2))
images = [numpy.zeros((56, 56, 3), "uint8")]
def serve():
    threading.main_thread().join()
    print(len(first.result().embeddings), len(late.submit(images).result().embeddings))
first, unawaited = late.submit(images * 5), busy.submit(images * 300)
atexit.register(lambda: print(len(unawaited.result(0).embeddings)))
threading.Thread(target=serve).start()
"""
    command = [sys.executable, "-c", program, checkpoint("qwen2_vl")]
    assert subprocess.check_output(command, timeout=SECONDS).split() == [b"20", b"4", b"1200"]


def test_a_video_starts_again_after_an_in_place_edit_of_borrowed_weights(target, monkeypatch):
    model, new = tiny_model("qwen2_vl").to(target[0]), tiny_model("qwen2_vl", seed=1).state_dict()
    with accelerate(model, CaptureConfig([16], recorder=target[1])) as encoder:
        long = video(encoder, 4)
        rounds = on_each_round(
            encoder, monkeypatch, lambda n: n == 3 and model.load_state_dict(new)
        )
        (future := encoder.submit(long)).result(SECONDS)
        assert len(rounds) > 3
        assert_same(future, encoder.encode_videos(long))


def test_a_device_error_after_the_launch_fails_the_request(encoder, monkeypatch):
    def fail(mark):
        raise RuntimeError("an illegal memory access was encountered")

    def with_its_traceback(error):  # as Dask makes every error copy itself
        return RuntimeError(*error.args).with_traceback, (error.__traceback__,)

    monkeypatch.setitem(copyreg.dispatch_table, RuntimeError, with_its_traceback)
    monkeypatch.setattr(scheduler.StreamMark, "wait_on_host", fail)
    with encoder.engine.lock:
        futures = [encoder.submit(prepared(encoder, seed)) for seed in range(2)]
    first, second = (future.exception(SECONDS) for future in futures)
    assert str(first) == str(second) == "an illegal memory access was encountered"
    # A traceback would hold the round's results, and a shared error the other caller's frames.
    assert first is not second
    assert first.__traceback__ is first.__context__ is None


def test_the_host_stays_two_rounds_ahead_after_requests_ran_again_one_by_one(encoder, monkeypatch):
    def fail_once(number):
        in_flight.append(len(encoder._scheduler._in_flight))
        if number == 1:
            raise torch.OutOfMemoryError("out of memory")

    in_flight = []
    on_each_round(encoder, monkeypatch, fail_once)
    with encoder.engine.lock:
        futures = [encoder.submit(prepared(encoder, seed)) for seed in range(8)]
    wait(futures, SECONDS)
    encoder.submit([tiny(0)]).result(SECONDS)
    assert in_flight[-1] == scheduler.ROUNDS_IN_FLIGHT - 1
