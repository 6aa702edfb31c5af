"""Ctrl-C, at each point in turn where Python can raise it, leaves the encoder usable."""

import dis
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mm_encoder_graphs import CaptureConfig, accelerate
from mm_encoder_graphs.engine.scheduler import Scheduler
from mm_encoder_graphs.engine.threads import FairLock
from tests.support.children import SECONDS, in_a_child
from tests.support.models import random_pixels, tiny_model
from tests.support.submitting import assert_same, prepared, tiny

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
# The code that takes locks or hands work over.
WATCHED = ("mm_encoder_graphs/engine/", "encoder.py", "threading.py", "contextlib.py", "futures/")


def interruptions(call):
    """Yield the error of each run of `call`, interrupted at a new point each time.

    Python runs signal handlers as a function starts or resumes, and after a call of a C function.
    The error keeps its frames alive, as it does in the caller's `except` or `finally`.
    """
    seen = set()

    def interrupt(frame, event, _):
        resumes = event == "call" and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RESUME"
        if (resumes or event == "c_return") and any(n in frame.f_code.co_filename for n in WATCHED):
            place = [event]
            while frame.f_code is not interruptions.__code__:
                place.append((frame.f_code, frame.f_lasti))
                frame = frame.f_back
            if (place := tuple(place)) not in seen:
                seen.add(place)
                raise KeyboardInterrupt

    gc.disable()  # a finaliser would swallow the error
    while True:
        count = len(seen)
        try:
            sys.setprofile(interrupt)
            call()
        except BaseException as error:
            # `threading.Condition.wait` can raise a RuntimeError on top of it.
            if KeyboardInterrupt not in (type(error), type(error.__context__)):
                raise
            yield error
        else:
            assert len(seen) == count, "Ctrl-C was swallowed"
            return
        finally:
            sys.setprofile(None)


def on_another_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def test_the_lock_is_held_as_often_as_before():
    lock = FairLock()

    def enter_and_leave():
        with lock:
            pass

    def child():
        for _ in interruptions(enter_and_leave):
            on_another_thread(enter_and_leave)
        with lock:
            assert len(list(interruptions(enter_and_leave))) > 2
            assert lock._lock._is_owned()
        on_another_thread(enter_and_leave)

    in_a_child(child)


@pytest.mark.parametrize("kind", ["picture", "prepared", "refused"])
def test_submit_and_then_close(cpu_encoder, kind):
    encoder, good = cpu_encoder, prepared(cpu_encoder, 0)
    items = {"picture": [tiny(0)], "prepared": good, "refused": [None]}[kind]
    wanted = encoder.encode_images(good)

    def child():
        points = 0
        for error in interruptions(lambda: encoder.submit(items)):
            assert isinstance(error, KeyboardInterrupt)
            later = on_another_thread(lambda: encoder.submit([tiny(0)]))
            encoder._scheduler.close()
            assert later.done()
            assert_same(later, wanted)
            encoder._scheduler = Scheduler(encoder.engine)  # so that threads start again
            points += 1
        assert points > 30

    in_a_child(child)


@pytest.mark.parametrize("kind", ["encode_images", "load_weights", "accelerate"])
def test_a_direct_call_leaves_the_encoder_usable_from_any_thread(cpu_encoder, kind):
    encoder, model, grids = cpu_encoder, tiny_model("qwen2_vl"), torch.tensor([(1, 4, 4)])
    if kind == "accelerate":
        encoder = accelerate(model, CaptureConfig([8], recorder="tape"))
    items, pixels = prepared(encoder, 0), random_pixels("qwen2_vl", grids.tolist())
    wanted, weights = encoder.encode_images(items), model.model.visual.state_dict()
    call = {
        "encode_images": lambda: encoder.encode_images(items),
        "load_weights": lambda: encoder.load_weights([next(iter(weights.items()))]),
        "accelerate": lambda: model.model.visual(pixels, grids),
    }[kind]

    def child():
        torch.set_grad_enabled(False)
        points = 0
        for _ in interruptions(call):
            assert_same(encoder.submit(items), wanted)
            points += 1
        assert points > 30

    with encoder:
        in_a_child(child)


def test_waiting_for_a_result_and_cancelling(cpu_encoder):
    encoder, items, futures = cpu_encoder, prepared(cpu_encoder, 0), []

    def wait_and_cancel():
        with encoder.engine.lock:
            futures.append(future := encoder.submit(items))
            with pytest.raises(TimeoutError):
                future.result(0)
            future.cancel()

    def child():
        assert len(list(map(type, interruptions(wait_and_cancel)))) > 30
        encoder.close()
        assert on_another_thread(lambda: all(future.done() for future in futures))

    in_a_child(child)


def test_close_can_be_called_again(cpu_encoder):
    encoder, items = cpu_encoder, prepared(cpu_encoder, 0)

    def child():
        before, future = set(threading.enumerate()), encoder.submit(items)
        for _ in interruptions(lambda: encoder._scheduler.close()):
            encoder._scheduler.close()
            assert future.done()
            assert set(threading.enumerate()) <= before
            encoder._scheduler = Scheduler(encoder.engine)
            future = encoder.submit(items)

    in_a_child(child)


@pytest.mark.parametrize(
    "ending",
    [pytest.param("encoder.close()", marks=pytest.mark.exhaustive), "pass"],
    ids=["close", "exit"],
)
def test_ctrl_c_during_the_last_requests_cancels_them(checkpoint, ending):
    """One request would go on for ever, and keeps its thread inside torch."""
    program = f"""
import atexit, signal, sys, threading, traceback
atexit.register(lambda: print(future.cancelled(), presser.join() or threading.active_count()))
import numpy
from mm_encoder_graphs import VisionEncoder
from mm_encoder_graphs.engine.requests import Request
signal.signal(signal.SIGINT, signal.default_int_handler)
encoder = VisionEncoder.from_pretrained(sys.argv[1], "cpu")
Request.advance = lambda *_: None
at = lambda thread: traceback.format_stack(sys._current_frames()[thread], 1)
def press_ctrl_c_when_it_waits():
    main = threading.main_thread().ident
    while "time.sleep" not in at(main)[0]:
        pass
    signal.pthread_kill(main, signal.SIGINT)
future = encoder.submit(encoder.prepare_images([numpy.zeros((448, 448, 3), "uint8")]))
(presser := threading.Thread(target=press_ctrl_c_when_it_waits, daemon=True)).start()
try:
    {ending}
except KeyboardInterrupt:
    sys.exit(130)
"""
    command = [sys.executable, "-c", program, checkpoint("qwen2_vl")]
    ended = subprocess.run(command, capture_output=True, timeout=SECONDS, text=True, check=False)
    assert ended.stdout.split() == ["True", "1"], ended.stderr
    assert ended.returncode == (0 if ending == "pass" else 130)


def test_an_interrupted_capture_leaves_no_graphs_to_the_next(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = tiny_model("qwen2_vl")
    with accelerate(model, CaptureConfig([8, 32], recorder="tape")) as encoder:
        model.to(torch.bfloat16)
        with monkeypatch.context() as patch:
            patch.setattr("mm_encoder_graphs.engine.engine.Planner", interrupt)
            with pytest.raises(KeyboardInterrupt):
                encoder.encode_images([tiny(0)])
        assert len(encoder.encode_images([tiny(0)]).embeddings) == 4
        assert encoder.budgets == [8, 32]
