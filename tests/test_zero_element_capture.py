"""The zero-element regression: a graph with more item slots than tokens.

`prepare_capture_inputs` gives each dummy item ceil(budget / max_items) tokens. With a floor, a
budget of 64 and 128 items makes pixels of zero elements, and the patch embedding's
`view(L, -1, T, P, P)` raises "cannot reshape tensor of 0 elements" during capture.
"""

import pytest
import torch

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.engine.graphs import graph_size
from tests.support.models import (
    FAMILIES,
    MODEL_TYPES,
    assert_matches,
    expected,
    stock_tower,
)
from tests.support.tiled_models import TILE_TOKENS, TILED, random_tiles
from tests.support.tiled_models import expected as expected_of_tiles


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("budget", "max_items"), [(1, 2), (64, 65), (64, 128)])
def test_every_dummy_item_has_a_token(family, budget, max_items):
    adapter = adapter_for(family, {})
    pixels, grid_thw, capacity = adapter.prepare_capture_inputs(budget, max_items)
    channels, time, patch, _ = adapter.spec.patch_shape
    patches = pixels.view(len(pixels), -1, time, patch, patch)
    assert patches.shape == (4 * max_items, channels, time, patch, patch)
    assert grid_thw.tolist() == [[1, 2, 2]] * max_items
    assert capacity == max_items


@pytest.fixture
def with_one_graph(make_encoder, monkeypatch):
    """An encoder with exactly this graph. No config gives it more items than tokens."""

    def make(model_type, budget, max_items):
        monkeypatch.setattr(
            "mm_encoder_graphs.engine.engine.graph_sizes",
            lambda adapter, config: [graph_size(adapter, budget, max_items)],
        )
        return make_encoder(model_type, token_budgets=[budget])

    return make


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_more_items_than_tokens_record_and_replay(with_one_graph, model_type):
    encoder = with_one_graph(model_type, 64, 128)
    dummy = encoder.adapter.prepare_capture_inputs(64, 128)
    assert encoder.engine.graphs[0].buffers.pixels.numel() == dummy.pixel_values.numel()
    noise = torch.randn(dummy.pixel_values.shape, generator=torch.Generator().manual_seed(0))
    for pixels in (dummy.pixel_values, noise):
        out = encoder(pixels, dummy.grid_thw)
        assert_matches(out, expected(stock_tower(model_type), pixels, dummy.grid_thw))
    assert (encoder.stats().replays, encoder.stats().padded_tokens) == (2, 0)


@pytest.mark.parametrize("model_type", TILED)
@pytest.mark.parametrize(("budget", "max_items"), [(1, 2), (3, 4)])
def test_every_dummy_item_has_a_tile(with_one_graph, model_type, budget, max_items):
    encoder = with_one_graph(model_type, budget, max_items)
    spec = encoder.adapter.spec
    pixels, grid_thw, capacity = encoder.adapter.prepare_capture_inputs(budget, max_items)
    assert pixels.shape == (max_items * spec.tile**2, 3, 1, spec.patch, spec.patch)
    assert grid_thw.tolist() == [[1, spec.tile, spec.tile]] * max_items
    assert capacity == max_items * TILE_TOKENS[model_type]

    black = torch.zeros_like(tiles := random_tiles(model_type, max_items))
    assert_matches(encoder(tiles), expected_of_tiles(model_type, tiles))
    assert torch.equal(encoder(pixels, grid_thw).embeddings, encoder(black).embeddings)
    assert (encoder.stats().replays, encoder.stats().padded_tokens) == (3, 0)
