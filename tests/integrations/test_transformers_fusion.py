"""Models whose patch convolution transformers has swapped for a linear layer."""

from copy import deepcopy

import pytest
import torch
import transformers
from transformers import conversion_mapping, monkey_patching

from mm_encoder_graphs import VisionEncoder
from tests.support.accelerated import assert_replays_like, assert_takes_stock_path_like
from tests.support.models import FAMILIES, assert_matches, expected, random_pixels, tiny_model


@pytest.fixture
def load_fused(checkpoint, monkeypatch):
    """transformers 5.17 registers a fusion for the whole process, so this undoes it."""
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", None)
    yield lambda model_type: transformers.AutoModelForImageTextToText.from_pretrained(
        checkpoint(model_type), fusion_config={"patch_embeddings": True}
    )
    monkey_patching.clear_patch_mapping()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_it_replays_and_follows_edits(load_fused, speed_up, model_type):
    model = load_fused(model_type)
    stock = deepcopy(model)
    encoder = speed_up(model, strict=True)
    assert_replays_like(model, encoder, stock)
    with torch.no_grad():
        for each in (model, stock):
            each.model.visual.patch_embed.linear_proj.weight[:8] *= -2
    assert_replays_like(model, encoder, stock)


def test_a_hook_on_the_new_layer_is_noticed(load_fused, speed_up):
    model = load_fused("qwen3_vl")
    encoder = speed_up(model)
    model.model.visual.patch_embed.linear_proj.register_forward_hook(lambda *arguments: None)
    assert_takes_stock_path_like(model, encoder, deepcopy(model))


def test_a_plain_model_in_the_same_process_still_replays(load_fused, speed_up):
    model, stock = tiny_model("qwen3_vl"), tiny_model("qwen3_vl")
    load_fused("qwen3_vl")
    assert_replays_like(model, speed_up(model, strict=True), stock)


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_vl"])
@pytest.mark.parametrize("original", [True, False])
def test_a_checkpoint_saved_from_it_loads(load_fused, tmp_path, model_type, original):
    model, grids = load_fused(model_type), [(1, 6, 10)]
    model.save_pretrained(tmp_path, save_original_format=original)
    pixels = random_pixels(model_type, grids)
    with VisionEncoder.from_pretrained(tmp_path, "cpu") as encoder:
        assert_matches(encoder(pixels, grids), expected(model.model.visual, pixels, grids))
