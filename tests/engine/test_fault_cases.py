"""Faults that encoder graphs are known for.

Each test is named after the fault that it rules out. Grids are (t, h, w) in patches.
"""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from tests.support.models import (
    FAMILIES,
    assert_matches,
    encode_and_check,
    expected,
    random_pixels,
    stacked,
)
from tests.support.operators import OperatorLog

pytestmark = pytest.mark.usefixtures("no_start_up_check")
each_family = pytest.mark.parametrize("family", FAMILIES)


def counts(encoder):
    stats = encoder.stats()
    return stats.replays, stats.eager_items


@each_family
@pytest.mark.parametrize("max_items", [65, 128])
def test_item_slots_beyond_the_budget_add_no_padding(make_encoder, family, max_items):
    encoder = make_encoder(family, token_budgets=[64], max_items=max_items)
    encode_and_check(encoder, [(1, 16, 16)])
    assert counts(encoder) == (1, 0)
    assert encoder.stats().padded_tokens == 0


@each_family
@pytest.mark.parametrize(("budget", "side", "padding"), [(81, 18, 7), (324, 36, 4)])
def test_capacity_rounded_down(make_encoder, family, budget, side, padding):
    encoder = make_encoder(family, token_budgets=[budget], max_items=8)
    encode_and_check(encoder, [(1, side, side)])
    assert counts(encoder) == (1, 0)
    assert (encoder.budgets, encoder.stats().padded_tokens) == ([budget], padding)


@each_family
def test_longest_segment_frozen_at_capture(make_encoder, family):
    encoder = make_encoder(family, token_budgets=[256], max_items=8)
    encode_and_check(encoder, [(1, 32, 32)])
    assert counts(encoder) == (1, 0)


@each_family
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_nan_from_unwritten_padding(make_encoder, family, kernels):
    encoder = make_encoder(family, kernels, token_budgets=[64])
    buffers = encoder.engine.graphs[0].buffers
    for tensor in (buffers.pixels, *buffers.scratch, buffers.out):
        tensor.fill_(torch.nan)
    buffers.layout.fill_(2**30)
    encode_and_check(encoder, [(1, 10, 10)])
    assert counts(encoder) == (1, 0)
    assert buffers.out.isfinite().all()


@each_family
def test_stale_segment_slots(make_encoder, family):
    encoder = make_encoder(family, token_budgets=[64])
    encode_and_check(encoder, [(16, 2, 2)])
    encode_and_check(encoder, [(1, 4, 4)])
    assert counts(encoder) == (2, 0)


@each_family
def test_more_frames_or_windows_than_slots(make_encoder, family):
    encoder = make_encoder(family, token_budgets=[64])
    for grid in [(64, 2, 2), (1, 2, 128), (1, 16, 16)]:
        encode_and_check(encoder, [grid])
    assert counts(encoder) == (3, 0)

    encoder = make_encoder(family, token_budgets=[128])
    encode_and_check(encoder, [(100, 2, 2)])
    assert counts(encoder) == (2, 0)


@each_family
def test_frames_merged_into_one_segment(make_encoder, family):
    encoder = make_encoder(family, token_budgets=[64])
    out = encode_and_check(encoder, [(2, 4, 4)])
    assert_matches(out, expected(family, random_pixels(family, [(2, 4, 4)]), [(1, 4, 4)] * 2))
    buffers = encoder.engine.graphs[0].buffers
    assert buffers.format.view(buffers.layout).frames.offsets.unique().tolist() == [0, 16, 32]


@each_family
def test_result_overwritten_by_the_next_replay(make_encoder, family):
    encoder = make_encoder(family, token_budgets=[64])
    first = encode_and_check(encoder, [(1, 16, 16)], seed=1)
    kept = stacked(first)
    second = encode_and_check(encoder, [(1, 16, 16)], seed=2)
    assert torch.equal(stacked(first), kept)
    assert not torch.equal(stacked(second), kept)


@pytest.mark.gpu
def test_compilation_inside_a_capture(checkpoint, tmp_path):
    program = (
        "import sys; from mm_encoder_graphs import CaptureConfig, VisionEncoder;"
        "config = CaptureConfig(token_budgets=[8, 324], recorder='cuda');"
        "encoder = VisionEncoder.from_pretrained(sys.argv[1], 'cuda', 'bf16', 'triton', config);"
        "print(encoder.stats().graphs)"
    )
    caches = {
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
        "CUDA_CACHE_PATH": str(tmp_path / "jit"),
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", program, checkpoint("qwen2_5_vl")],
        cwd=Path(__file__).parents[2],
        env=os.environ | caches,
        text=True,
    )
    assert printed.split()[-1] == "2"
    assert any((tmp_path / "triton").iterdir())


@pytest.mark.gpu
def test_another_thread_invalidates_a_capture(checkpoint):
    folder, stop, copies = checkpoint("qwen3_vl"), threading.Event(), []

    def copy_until_stopped():
        while not stop.is_set():
            with torch.cuda.stream(torch.cuda.Stream()):  # in turn, every stream of torch's pool
                copies.append(torch.ones(1 << 16).to("cuda").cpu().sum().item())

    thread = threading.Thread(target=copy_until_stopped)
    thread.start()
    try:
        config = CaptureConfig(max_tokens=256, recorder="cuda")
        encoder = VisionEncoder.from_pretrained(folder, "cuda", torch.float32, "triton", config)
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    with encoder:
        encode_and_check(encoder, [(1, 10, 14)])
    assert set(copies) == {1 << 16}


def test_padding_slower_than_no_graph(make_encoder):
    encoder = make_encoder("qwen2_vl", token_budgets=[4096])
    encode_and_check(encoder, [(1, 16, 16)])
    assert counts(encoder) == (0, 1)


def test_a_batch_just_over_a_size(make_encoder):
    encoder = make_encoder("qwen2_vl", item_tokens=256, max_items=16)
    grids = ((1, 32, 32),) * 9
    encode_and_check(encoder, grids)
    assert encoder.budgets == [256, 512, 1024, 2048, 4096]
    assert counts(encoder) == (2, 0)
    assert encoder.stats().padded_tokens == 0


@each_family
def test_slow_3d_convolution(make_encoder, family):
    """On CUDA only an eager run's operators can be observed, but a graph records the same ones."""
    encoder = make_encoder(family, token_budgets=[4])
    with OperatorLog() as log:
        encoder(random_pixels(family, [(1, 4, 4), (1, 4, 6)]), [(1, 4, 4), (1, 4, 6)])
    assert counts(encoder) == (1, 1)
    assert "addmm" in log.names
    assert not [name for name in log.names if "conv" in name]


@each_family
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_normalisation_skipped_on_the_graph_path(checkpoint, target, tmp_path, family, kernels):
    patch = 16 if family == "qwen3_vl" else 14
    mean, std = [0.1, 0.4, 0.7], [0.2, 0.3, 0.5]
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    processor = transformers.Qwen2VLImageProcessor(patch_size=patch, image_mean=mean, image_std=std)
    processor.save_pretrained(folder)
    generator = torch.Generator().manual_seed(0)
    raw = torch.randint(256, (16, 3, 2, patch, patch), generator=generator, dtype=torch.uint8)
    normalised = (raw.flatten(2) / 255 - torch.tensor(mean)[:, None]) / torch.tensor(std)[:, None]

    config = CaptureConfig(token_budgets=[8], recorder=target[1])
    with VisionEncoder.from_pretrained(folder, target[0], "fp32", kernels, config) as encoder:
        for pixels in (raw, raw.flatten(1).to(target[0])):
            assert_matches(encoder(pixels, [(1, 4, 4)]), expected(family, normalised, [(1, 4, 4)]))
        assert counts(encoder) == (2, 0)
