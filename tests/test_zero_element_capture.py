"""The zero-element regression: a graph with more item slots than tokens.

`prepare_capture_inputs` gives each dummy item ceil(budget / max_items) tokens. With a floor, a
budget of 64 and 128 items makes pixels of zero elements, and the patch embedding's
`view(L, -1, T, P, P)` raises "cannot reshape tensor of 0 elements" during capture.
"""

import pytest
import torch
import transformers

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from mm_encoder_graphs.adapters import MODEL_TYPES, adapter_for
from mm_encoder_graphs.bench.reference import pixel_shape, run_transformers, transformers_tower
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.engine.graphs import graph_size
from tests.support.families import each_family
from tests.support.models import assert_matches

# transformers' default configs of these types describe no possible tower.
SIZES = {
    "gemma3": {"mm_tokens_per_image": 49},
    "idefics3": {"scale_factor": 1},
    "smolvlm": {"scale_factor": 1},
}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize(("budget", "max_items"), [(1, 2), (64, 65), (64, 128)])
def test_every_dummy_item_has_a_frame(model_type, budget, max_items):
    if MODEL_TYPES[model_type].tower_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    adapter = adapter_for(model_type, SIZES.get(model_type, {}))
    pixels, grid_thw, capacity = adapter.prepare_capture_inputs(budget, max_items)
    spec, side = adapter.spec, adapter.spec.tile or adapter.spec.merge
    channels, time, patch, _ = spec.patch_shape
    patches = pixels.view(len(pixels), -1, time, patch, patch)
    assert patches.shape == (side**2 * max_items, channels, time, patch, patch)
    assert grid_thw.tolist() == [[1, side, side]] * max_items
    assert capacity == max_items * spec.tokens((1, side, side)) >= budget


@each_family
@pytest.mark.parametrize(("budget", "max_items"), [(1, 2), (64, 128)])
def test_more_items_than_tokens_record_and_replay(
    family, target, monkeypatch, model_type, budget, max_items
):
    # No config gives a graph more items than tokens.
    monkeypatch.setattr(
        "mm_encoder_graphs.engine.engine.graph_sizes",
        lambda adapter, config: [graph_size(adapter, budget, max_items)],
    )
    checkpoint = open_checkpoint(family(model_type).folder)
    config = CaptureConfig([budget], recorder=target[1])
    adapter = checkpoint.adapter
    stock = transformers_tower(adapter, checkpoint.weights(), torch.device("cpu"), torch.float32)
    dummy = adapter.prepare_capture_inputs(budget, max_items)
    grids = dummy.grid_thw
    noise = torch.randn(
        pixel_shape(adapter, grids.tolist()), generator=torch.Generator().manual_seed(0)
    )
    with VisionEncoder.from_pretrained(
        checkpoint.name, target[0], "fp32", capture=config
    ) as encoder:
        assert encoder.engine.graphs[0].buffers.pixels.numel() == dummy.pixel_values.numel()
        # A tower without biases turns zeros into zeros, which have no relative error.
        ones = torch.ones_like(noise)
        assert_matches(encoder(dummy.pixel_values + 1, grids), run_transformers(stock, ones, grids))
        assert_matches(encoder(noise, grids), run_transformers(stock, noise, grids))
        assert (encoder.stats().replays, encoder.stats().padded_tokens) == (2, 0)
