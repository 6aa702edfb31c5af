"""Reasons to fall back to the server's stock tower that apply to both vLLM and SGLang."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from ...kernels.target import has_bfloat16
from ...tower.spec import TowerSpec


def tower_fallback_reasons(stock: Any, device: torch.device) -> Iterator[str]:
    """Reasons why the stock tower cannot be replaced. Each ends with what the user can change."""
    for name, module in stock.named_modules():
        method = getattr(module, "quant_method", None)
        if method is not None and not type(method).__name__.startswith("Unquantized"):
            yield (
                f"the tower is quantised ({name} uses {type(method).__name__}); "
                "quantise the language model alone"
            )
    if device.type not in ("cuda", "cpu"):
        yield f"{device.type} devices are not supported; use a CUDA device"
    if stock.dtype == torch.float16 and not has_bfloat16(device):
        yield "float16 can overflow in the tower, and this GPU has no bfloat16; use --dtype float32"


def interface_differences(stock: Any, spec: TowerSpec) -> Iterator[str]:
    """How the stock tower's call signature and attributes differ from ours."""
    parameters = inspect.signature(stock.forward).parameters.values()
    required = [each.name for each in parameters if each.default is inspect.Parameter.empty]
    if required[1:] != ["grid_thw"]:
        yield f"its tower takes {', '.join(required)}"
    ours = {"spatial_merge_size": spec.merge, "out_hidden_size": spec.out_width * spec.outputs}
    for name, value in ours.items():
        if getattr(stock, name, value) != value:
            yield f"its tower's {name} is {getattr(stock, name)}, not {value}"
