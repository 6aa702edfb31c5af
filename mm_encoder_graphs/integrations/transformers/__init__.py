"""Run the tower of a transformers model under graphs, and leave the model as it was."""

from __future__ import annotations

from typing import Any

from ...adapters import adapter_for
from ...encoder import VisionEncoder
from ...engine.config import CaptureConfig
from .discovery import choose_preprocessor, find_tower
from .model_encoder import ModelEncoder


def accelerate(
    model: Any,
    capture: CaptureConfig | None = None,
    *,
    kernels: str = "auto",
    processor: Any = None,
    strict: bool = False,
) -> VisionEncoder:
    """Make `model` encode images and videos under graphs. Closing the result undoes it.

    `model` is a transformers model, its tower, a pipeline, or anything else that holds one tower.
    `processor` gives the result's `encode_images` and `encode_videos` their settings. With
    `strict`, whatever would be left to transformers' own tower raises RuntimeError instead.
    """
    model_type, stock = find_tower(model)
    adapter = adapter_for(model_type, stock.config)
    preprocessor, notice = choose_preprocessor(model, processor, adapter)
    preprocessor.notice = notice
    capture = capture or CaptureConfig.from_environment()
    encoder = ModelEncoder(stock, adapter, preprocessor, kernels, capture, strict)
    encoder.engine.checkpoint_name = getattr(model, "name_or_path", "")
    encoder.start()
    return encoder
