import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from mm_encoder_graphs.bench import graph_baseline
from mm_encoder_graphs.bench.graph_baseline import GraphBaseline
from mm_encoder_graphs.bench.reference import transformers_tower
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.engine.recorders import CudaRecorder
from mm_encoder_graphs.engine.tape import CaptureError, TapeRecorder
from mm_encoder_graphs.kernels.segments import Segments
from mm_encoder_graphs.kernels.torch_attention import cuda_attention
from tests.support.models import FAMILIES, MODEL_TYPES, errors, expected, random_pixels

GRIDS = (1, 10, 14), (2, 4, 2)


def make_baseline(folder, recorder, device="cpu", dtype=torch.float32):
    opened = open_checkpoint(folder)
    tower = transformers_tower(opened.adapter, opened.weights(), torch.device(device), dtype)
    return GraphBaseline(tower, opened.adapter.spec, recorder, compiled=False)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_replays_match_stock_transformers_and_are_the_callers_own(checkpoint, device, model_type):
    recorder = CudaRecorder(torch.device(device)) if device == "cuda" else TapeRecorder()
    encode = make_baseline(checkpoint(model_type), recorder, device).for_shape(GRIDS)
    inputs = [random_pixels(model_type, GRIDS, seed) for seed in range(2)]
    results = [encode(pixels.to(device)) for pixels in inputs]
    for pixels, result in zip(inputs, results, strict=True):
        assert errors(torch.stack(result), expected(model_type, pixels, GRIDS)).max() <= 5e-5
    recorder.release()


def test_an_encode_function_keeps_the_weights_alive(checkpoint):
    """The recorder is a stub because the tape, unlike a real graph, keeps its tensors alive."""
    baseline = make_baseline(checkpoint("qwen2_vl"), SimpleNamespace(record=lambda _: lambda: None))
    weight = weakref.ref(baseline._tower.patch_embed.weight)
    encode = baseline.for_shape(GRIDS)
    del baseline
    gc.collect()
    assert weight() is not None
    del encode


@pytest.mark.parametrize("key", ["position_ids", "max_seqlen", "window_index", "max_window_seqlen"])
def test_the_tape_would_notice_an_input_that_is_not_precomputed(checkpoint, monkeypatch, key):
    whole = graph_baseline.precomputed_inputs
    monkeypatch.setattr(graph_baseline, "precomputed_inputs", lambda *x: whole(*x) | {key: None})
    with pytest.raises(CaptureError):
        make_baseline(checkpoint("qwen2_5_vl"), TapeRecorder()).for_shape(GRIDS)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_no_convolution_runs_and_each_shape_is_recorded_once(checkpoint, monkeypatch, model_type):
    recorder, recorded = TapeRecorder(), []
    record = recorder.record
    monkeypatch.setattr(recorder, "record", lambda run: recorded.append(run) or record(run))
    monkeypatch.setattr(torch.nn.Conv3d, "forward", lambda *_: pytest.fail("a convolution ran"))
    baseline = make_baseline(checkpoint(model_type), recorder)
    for grids in (GRIDS[1:], ((1, 2, 2),), GRIDS[1:]):
        baseline.for_shape(grids)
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
