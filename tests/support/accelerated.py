"""Calls that an accelerated model and its stock twin must answer alike."""

import logging

import pytest
import torch

from tests.support.models import IMAGE_TOKEN, VIDEO_TOKEN, VISION_END, VISION_START, random_pixels

GRID = [(1, 6, 10)]


def with_exhaustive(grid, *core):
    """The parameters of `grid`, of which only `core` run by default."""
    marks = pytest.mark.exhaustive
    return [each if each in core else pytest.param(each, marks=marks) for each in grid]


def prompt(model):
    """Model inputs with an image, and then a video of two frames."""
    model_type = model.config.model_type
    frame = [VISION_START, *[VIDEO_TOKEN] * 6, VISION_END]
    video = [VISION_START, *[VIDEO_TOKEN] * 12, VISION_END]
    if model_type.startswith("qwen3"):
        video = [7, *frame, 8, *frame]
    ids = torch.tensor([[1, VISION_START, *[IMAGE_TOKEN] * 15, VISION_END, *video, 5]])
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == IMAGE_TOKEN) + 2 * (ids == VIDEO_TOKEN),
        "pixel_values": random_pixels(model_type, GRID),
        "image_grid_thw": torch.tensor(GRID),
        "pixel_values_videos": random_pixels(model_type, [(2, 4, 6)], seed=1),
        "video_grid_thw": torch.tensor([(2, 4, 6)]),
    }
    return {name: value.to(model.device) for name, value in inputs.items()}


@torch.no_grad()
def logits(model, **options):
    return model(**prompt(model), **options).logits


def assert_replays_like(model, encoder, stock):
    before = encoder.stats().replays
    torch.testing.assert_close(logits(model), logits(stock.to(model.device)), rtol=0, atol=2e-5)
    assert encoder.stats().replays == before + 2


def assert_takes_stock_path_like(model, encoder, stock):
    before = encoder.stats()
    torch.testing.assert_close(logits(model), logits(stock), rtol=0, atol=0)
    assert encoder.stats().replays == before.replays
    assert encoder.stats().stock_calls == before.stock_calls + 2


def our_warnings(caplog):
    ours = (record for record in caplog.records if record.name.startswith("mm_encoder_graphs"))
    return [record.message for record in ours if record.levelno >= logging.WARNING]


def tower_arguments(model, grids=GRID):
    pixels = random_pixels(model.config.model_type, grids)
    return pixels.to(model.device), torch.tensor(grids, device=model.device)


def assert_same_output(ours, theirs):
    """The same structure, shapes and dtypes, and values within fp32's rounding."""
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours, theirs, rtol=5e-5, atol=5e-5)
