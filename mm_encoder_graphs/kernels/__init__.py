"""The operations of the tower, as interchangeable sets. Each writes into memory it is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import activation, attention, norm, pixels, positions, rope, varlen
from .segments import Segments


@dataclass(frozen=True)
class Kernels:
    name: str
    write_pixels: Callable[[Tensor, Tensor, Tensor], None]
    add_positions: Callable[[Tensor, Tensor, Tensor], None]
    add_norm: Callable[[Tensor, Tensor | None, Tensor, Tensor | None, float, Tensor], None]
    rope: Callable[[Tensor, Tensor, Tensor], None]
    plan_attention: Callable[[Segments, int, torch.dtype], attention.Attend]
    linear_activate: Callable[[Tensor, Tensor, Tensor, str, bool, Tensor], None]


REFERENCE = Kernels(
    name="torch",
    write_pixels=pixels.write_pixels_reference,
    add_positions=positions.add_positions_reference,
    add_norm=norm.add_norm_reference,
    rope=rope.rope_reference,
    plan_attention=attention.plan_attention_reference,
    linear_activate=activation.linear_activate_reference,
)

TRITON = Kernels(
    name="triton",
    write_pixels=pixels.write_pixels,
    add_positions=positions.add_positions,
    add_norm=norm.add_norm,
    rope=rope.rope,
    plan_attention=attention.plan_attention,
    linear_activate=activation.linear_activate,
)


def torch_kernels(device: torch.device) -> Kernels:
    """The set without Triton that can be recorded on this device."""
    if device.type == "cuda":
        return replace(REFERENCE, plan_attention=varlen.plan_varlen_attention)
    return REFERENCE
