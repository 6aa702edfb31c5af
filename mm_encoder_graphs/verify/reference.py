"""transformers' own tower on the same weights: what `check` and `bench` compare us with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..adapters.base import Adapter


def transformers_tower(
    adapter: Adapter,
    weights: Iterable[tuple[str, Tensor]],
    device: torch.device,
    dtype: torch.dtype,
) -> Any:
    model_type = adapter.record.tower_type
    modeling = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    tower_class = getattr(modeling, adapter.record.transformers_tower)
    config = deepcopy(adapter.vision_config)
    with torch.device("meta"):
        tower = tower_class._from_config(config, attn_implementation="sdpa")
    tower.load_state_dict({name: w.to(device, dtype) for name, w in weights}, assign=True)
    # The rotary frequencies are in no checkpoint, and stay in fp32 as `from_pretrained` keeps them.
    for name, module in list(tower.named_children()):
        if hasattr(module, "inv_freq"):
            setattr(tower, name, type(module)(config).to(device))
    return tower.eval().requires_grad_(False)


def run_transformers(tower: Any, pixel_values: Tensor, grid_thw: Tensor) -> Tensor:
    """Returns [1 + deepstack levels, tokens, width], computed with no TF32 in the convolution."""
    with torch.no_grad(), exact_float32():
        result = tower(pixel_values.to(tower.device, tower.dtype), grid_thw.to(tower.device))
    return torch.stack([result.pooler_output, *(result.get("deepstack_features") or ())])


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn off TF32, in which cuDNN would otherwise run the patch convolution."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
