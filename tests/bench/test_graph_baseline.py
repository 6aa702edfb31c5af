import gc
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode

from mm_encoder_graphs.bench import graph_baseline
from mm_encoder_graphs.bench.graph_baseline import GraphBaseline
from mm_encoder_graphs.bench.reference import transformers_tower
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.engine.tape import CaptureError, TapeRecorder
from mm_encoder_graphs.kernels.segments import Segments
from mm_encoder_graphs.kernels.torch_attention import cuda_attention
from tests.support import tiled_models
from tests.support.models import FAMILIES, MODEL_TYPES, errors, expected, random_pixels
from tests.support.tiled_models import random_tiles

GRIDS = (1, 10, 14), (2, 4, 2)


def make_baseline(folder, device="cpu"):
    opened = open_checkpoint(folder)
    tower = transformers_tower(
        opened.adapter, opened.weights(), torch.device(device), torch.float32
    )
    return GraphBaseline(tower, opened.adapter, compiled=False)


def record(baseline, model_type, grids=GRIDS):
    return baseline.for_shape(random_pixels(model_type, grids).shape, grids)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_replays_match_stock_transformers_and_are_the_callers_own(checkpoint, device, model_type):
    encode = record(make_baseline(checkpoint(model_type), device), model_type)
    inputs = [random_pixels(model_type, GRIDS, seed) for seed in range(2)]
    results = [encode(pixels.to(device)) for pixels in inputs]
    for pixels, result in zip(inputs, results, strict=True):
        assert errors(torch.stack(result), expected(model_type, pixels, GRIDS)).max() <= 5e-5


@pytest.mark.parametrize("model_type", tiled_models.TILED)
def test_tiles_with_a_margin_match_too(checkpoint, device, model_type):
    baseline, tiles = make_baseline(checkpoint(model_type), device), random_tiles(model_type, 3)
    side = open_checkpoint(checkpoint(model_type)).adapter.spec.tile
    result = baseline.for_shape(tiles.shape, ((1, side, side), (2, side, side)))(tiles.to(device))
    assert errors(torch.stack(result), tiled_models.expected(model_type, tiles)).max() <= 5e-5


def test_an_encode_function_keeps_the_weights_alive(checkpoint, monkeypatch):
    """The recorder is a stub because the tape, unlike a real graph, keeps its tensors alive."""
    monkeypatch.setattr(TapeRecorder, "record", lambda self, run: lambda: None)
    baseline = make_baseline(checkpoint("qwen2_vl"))
    weight = weakref.ref(baseline._tower.patch_embed.proj.weight)
    encode = record(baseline, "qwen2_vl")
    del baseline
    gc.collect()
    assert weight() is not None
    del encode


@pytest.mark.parametrize("key", ["position_ids", "max_seqlen", "window_index", "max_window_seqlen"])
def test_the_tape_would_notice_an_input_that_is_not_precomputed(checkpoint, monkeypatch, key):
    whole = graph_baseline.precomputed_inputs
    monkeypatch.setattr(graph_baseline, "precomputed_inputs", lambda *x: whole(*x) | {key: None})
    with pytest.raises(CaptureError):
        record(make_baseline(checkpoint("qwen2_5_vl")), "qwen2_5_vl")


@pytest.mark.parametrize("model_type", FAMILIES)
def test_no_convolution_runs_and_each_shape_is_recorded_once(checkpoint, monkeypatch, model_type):
    recorded = []
    monkeypatch.setattr(TapeRecorder, "record", lambda self, run: recorded.append(run()))
    monkeypatch.setattr(torch.nn.Conv3d, "forward", lambda *_: pytest.fail("a convolution ran"))
    baseline = make_baseline(checkpoint(model_type))
    for grids in (GRIDS[1:], ((1, 2, 2),), GRIDS[1:]):
        record(baseline, model_type, grids)
    assert len(recorded) == 2


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_cuda_operators_return_the_shape_that_the_stand_in_does(monkeypatch, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with FakeTensorMode():
        q = torch.empty(96, 16, 72, device="cuda", dtype=dtype)
        offsets = torch.empty(3, device="cuda", dtype=torch.int32)
        out = cuda_attention(q, q, q, Segments(offsets, 64))
        promised = graph_baseline.baseline_attention(q, q, q, offsets, 64, False)
    assert (out.shape, out.dtype, out.stride()) == (q.shape, dtype, promised.stride())
