"""Models whose patch convolution transformers has swapped for a linear layer."""

from copy import deepcopy

import pytest
import torch
import transformers
from transformers import conversion_mapping, monkey_patching

from mm_encoder_graphs import VisionEncoder
from tests.support.accelerated import (
    assert_replays_like,
    assert_takes_stock_path_like,
    with_exhaustive,
)
from tests.support.models import FAMILIES, assert_matches, expected, random_pixels, tiny_model


@pytest.fixture
def load_fused(checkpoint, monkeypatch):
    """transformers 5.17 registers a fusion for the whole process, so this undoes it."""
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", None)
    yield lambda model_type: transformers.AutoModelForImageTextToText.from_pretrained(
        checkpoint(model_type), fusion_config={"patch_embeddings": True}
    )
    monkey_patching.clear_patch_mapping()


@pytest.mark.parametrize("model_type", with_exhaustive(FAMILIES, "qwen2_5_vl"))
def test_it_replays_and_follows_edits_and_hooks(load_fused, speed_up, model_type):
    plain, model = tiny_model(model_type), load_fused(model_type)
    stock = deepcopy(model)
    encoder = speed_up(model)
    assert_replays_like(model, encoder, stock)
    with torch.no_grad():
        for each in (model, stock):
            each.model.visual.patch_embed.linear_proj.weight[:8] *= -2
    assert_replays_like(model, encoder, stock)
    model.model.visual.patch_embed.linear_proj.register_forward_hook(lambda *arguments: None)
    assert_takes_stock_path_like(model, encoder, stock)

    stock = deepcopy(plain)  # a plain model in the same process still replays
    assert_replays_like(plain, speed_up(plain, strict=True), stock)


@pytest.mark.parametrize("model_type", with_exhaustive(["qwen2_vl", "qwen3_vl"], "qwen3_vl"))
def test_a_checkpoint_saved_from_it_loads(load_fused, tmp_path, model_type):
    model, grids = load_fused(model_type), [(1, 6, 10)]
    pixels = random_pixels(model_type, grids)
    for original in (True, False):
        model.save_pretrained(folder := tmp_path / str(original), save_original_format=original)
        with VisionEncoder.from_pretrained(folder, "cpu") as encoder:
            assert_matches(encoder(pixels, grids), expected(model.model.visual, pixels, grids))
