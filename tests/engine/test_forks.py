"""A forked child gets a result or an error that says why, and can exit."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from mm_encoder_graphs import CaptureConfig, accelerate
from tests.support.children import SECONDS, in_a_child
from tests.support.media_files import noise, write_image
from tests.support.models import assert_matches, random_pixels, stacked, tiny_model
from tests.support.submitting import assert_same, prepared, tiny

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
GRIDS = [(1, 4, 4)]
PIXELS = random_pixels("qwen2_vl", GRIDS)
WHY = "forked while another thread was using the encoder"


@contextmanager
def in_mid_call(encoder, call):
    """Another thread is inside the tower for as long as the block lasts."""
    transfer, entered, go = encoder.engine.transfer, threading.Event(), threading.Event()

    def wait_and_upload(*arguments):
        del transfer.upload
        entered.set()
        assert go.wait(SECONDS)
        return transfer.upload(*arguments)

    transfer.upload = wait_and_upload
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        assert entered.wait(SECONDS)
        try:
            yield future
        finally:
            go.set()


@pytest.mark.parametrize("submits", [False, True])
def test_a_child_of_a_busy_encoder_is_told_why(cpu_encoder, submits):
    encoder, wanted = cpu_encoder, cpu_encoder.encode_images([tiny(0)])
    (pixels,) = prepared(encoder, 0)

    def encode():
        return encoder.submit([tiny(0)]).result() if submits else encoder.encode_images([tiny(0)])

    def child():
        for call in (
            lambda: encoder(PIXELS, GRIDS),
            lambda: encoder.encode_images([tiny(0)]),
            lambda: encoder.submit([tiny(0)]),
            lambda: encoder.load_weights([]),
            encoder.capture,
            encoder.close,
        ):
            with pytest.raises(RuntimeError, match=WHY):
                call()
        assert torch.equal(prepared(encoder, 0)[0].frames, pixels.frames)

    with in_mid_call(encoder, encode) as parents:
        in_a_child(child)
    assert_same(parents, wanted)


def test_an_accelerated_model_in_a_child():
    model, grids = tiny_model("qwen2_vl"), torch.tensor(GRIDS)
    forward = torch.no_grad()(lambda: model.model.visual(PIXELS, grids).pooler_output)

    def replays():
        assert torch.equal(forward(), wanted)
        assert encoder.stats().replays == 2

    def is_told_why():
        with pytest.raises(RuntimeError, match=WHY):
            forward()

    with accelerate(model, CaptureConfig([8], recorder="tape")) as encoder:
        wanted = forward()
        in_a_child(replays)
        with in_mid_call(encoder, forward):
            in_a_child(is_told_why)


def test_a_child_of_an_idle_encoder_keeps_working(cpu_encoder):
    encoder, weights = cpu_encoder, tiny_model("qwen2_vl", seed=1).model.visual.state_dict()
    wanted = encoder.submit([tiny(0)]).result(SECONDS)

    def child():
        assert_matches(encoder.encode_images([tiny(0)]), stacked(wanted))
        assert_same(encoder.submit([tiny(0)]), wanted)
        encoder.load_weights(weights.items())
        assert not torch.allclose(stacked(encoder.encode_images([tiny(0)])), stacked(wanted))
        encoder.close()

    in_a_child(child)
    assert_same(encoder.submit([tiny(0)]), wanted)


def test_the_encoder_is_idle_once_its_last_result_is_out(cpu_encoder, monkeypatch):
    resolver, held = cpu_encoder._scheduler._resolver, []

    def note_and_run(job, run=resolver.run):
        held.append(cpu_encoder.engine.lock._lock._is_owned())
        run(job)

    monkeypatch.setattr(resolver, "run", note_and_run)
    cpu_encoder.submit([tiny(0)]).result(SECONDS)
    assert held == [False]


def test_requests_stay_with_the_parent_and_a_childs_own_finish_on_exit(cpu_encoder, tmp_path):
    encoder, go, ran_in = cpu_encoder, threading.Event(), tmp_path / "callbacks"
    wanted, prepare = encoder.encode_images([tiny(0)]), encoder.preprocessor.each_image
    encoder.preprocessor.each_image = lambda *args, **sizes: (
        go.wait(SECONDS) and prepare(*args, **sizes)
    )

    def note(future):
        with ran_in.open("a") as file:
            print(len(future.result().embeddings), file=file)

    def child():
        with pytest.raises(RuntimeError, match="stayed with the process that forked"):
            waiting.result()
        del encoder.preprocessor.each_image
        encoder.submit([tiny(0)] * 20).add_done_callback(note)

    (waiting := encoder.submit([tiny(0)])).add_done_callback(note)
    try:
        in_a_child(child)
    finally:
        go.set()
    assert_same(waiting, wanted)
    encoder.close()
    assert ran_in.read_text().split() == ["80", "4"]


def test_the_first_picture_imports_nothing_and_needs_no_triton(checkpoint, tmp_path):
    """A child would wait for ever for a module that another thread was importing at the fork."""
    program = """
import sys
sys.modules["triton"] = None
from mm_encoder_graphs import VisionEncoder
encoder = VisionEncoder.from_pretrained(sys.argv[1], "cpu")
before = set(sys.modules)
prepared = encoder.preprocessor.prepare_images([sys.argv[2]])
print(sorted(sys.modules.keys() - before), len(encoder.encode_images(prepared).embeddings))
"""
    picture = write_image(tmp_path / "a.png", 1, 56, 56)
    command = [sys.executable, "-c", program, checkpoint("qwen2_vl"), picture]
    assert subprocess.check_output(command, timeout=SECONDS) == b"[] 4\n"


def test_a_child_does_not_wait_for_its_parents_openmp_threads(cpu_encoder):
    def encode():
        return cpu_encoder.encode_images([noise(0, 600, 600)], max_pixels=280 * 280)

    def child():
        assert_matches(encode(), wanted)
        assert torch.get_num_threads() == 2

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        wanted = stacked(encode())
        in_a_child(child)
        child()
    finally:
        torch.set_num_threads(threads)
