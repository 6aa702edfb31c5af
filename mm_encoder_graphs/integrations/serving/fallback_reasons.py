"""Why any server has to keep its own tower, whatever its settings."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from ...kernels.target import has_bfloat16
from ...tower.spec import TowerSpec


def tower_fallback_reasons(stock: Any, device: torch.device) -> Iterator[str]:
    """Each reason ends in what to change."""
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
    """Where the stock tower is not called or read as ours would be."""
    parameters = inspect.signature(stock.forward).parameters.values()
    required = [each.name for each in parameters if each.default is inspect.Parameter.empty]
    if required[1:] != ["grid_thw"]:
        yield f"its tower takes {', '.join(required)}"
    ours = {"spatial_merge_size": spec.merge, "out_hidden_size": spec.out_width * spec.outputs}
    for name, value in ours.items():
        if getattr(stock, name, value) != value:
            yield f"its tower's {name} is {getattr(stock, name)}, not {value}"
