import pytest
import torch

from mm_encoder_graphs.bench.workloads import make_calls, workload_grids
from mm_encoder_graphs.checkpoint import open_checkpoint
from tests.support.bench import CPU, shrink


def parts(name):
    opened = open_checkpoint(f"random:{name}")
    return opened.adapter.spec, opened.preprocessor()


@pytest.mark.parametrize(
    ("model", "image", "video"),
    [("qwen2.5-vl-7b", (1, 24, 24), (16, 26, 46)), ("qwen3-vl-8b", (1, 20, 20), (16, 22, 40))],
)
def test_sizes_follow_the_familys_rule(model, image, video):
    spec, preprocessor = parts(model)
    assert workload_grids("batch", spec, preprocessor) == [(image,) * 20]
    assert workload_grids("video", spec, preprocessor) == [(video,)]
    for tokens in (64, 256, 1024, 4096):
        [(grid,)] = workload_grids(f"image-{tokens}", spec, preprocessor)
        assert spec.tokens(grid) == tokens


def test_the_stream_is_mixed_and_the_same_in_every_run():
    spec, preprocessor = parts("qwen2-vl-7b")
    calls = workload_grids("stream", spec, preprocessor)
    assert calls == workload_grids("stream", spec, preprocessor)
    tokens = [spec.tokens(grid) for grids in calls for grid in grids]
    assert len(set(calls)) == 16
    assert {len(grids) for grids in calls} == {1, 2, 3}
    assert 56 <= min(tokens) < 128
    assert 1024 < max(tokens) <= 2100


@pytest.mark.parametrize("name", ["stream", "jpeg"])
def test_pixels_are_seeded_and_in_the_models_dtype(monkeypatch, tmp_path, name):
    shrink(monkeypatch)
    opened = open_checkpoint("random:qwen2-vl-7b")
    given = name, opened.adapter, opened.preprocessor(), CPU, torch.bfloat16, tmp_path
    pairs = list(zip(make_calls(*given), make_calls(*given), strict=True))
    assert len(pairs) == 2
    for first, second in pairs:
        assert torch.equal(first.pixels, second.pixels)
        assert first.pixels.dtype == torch.bfloat16
        assert (first.path is not None) == (name == "jpeg")
