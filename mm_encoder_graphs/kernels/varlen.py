"""Packed attention on torch's own CUDA operators, which a graph can hold without Triton."""

from __future__ import annotations

import torch
from torch import Tensor

from .attention import Attend
from .segments import Segments


def flash_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    """FlashAttention-2 over [rows, heads, head size]. Padding rows are left unwritten.

    The operator is called directly because `varlen_attn` may pick cuDNN, and older cuDNN
    releases do not support empty segments.
    """
    offsets, longest = segments
    return torch.ops.aten._flash_attention_forward(
        q, k, v, offsets, offsets, longest, longest, 0.0, False, False
    )[0]


def efficient_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    """The same for fp32, and for GPUs before Ampere."""
    offsets, longest = segments
    return torch.ops.aten._efficient_attention_forward(
        q[None], k[None], v[None], None, offsets, offsets, longest, longest, 0.0, 0
    )[0][0]


def plan_varlen_attention(segments: Segments, rows: int, dtype: torch.dtype) -> Attend:
    device = segments.offsets.device
    has_flash = dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8
    attention = flash_attention if has_flash else efficient_attention
    is_real = (torch.arange(rows, device=device) < segments.offsets[-1:])[:, None, None]
    zero = torch.zeros((), dtype=dtype, device=device)

    def attend(qkv: Tensor, out: Tensor) -> None:
        q, k, v = qkv.unbind(1)
        torch.where(is_real, attention(q, k, v, segments), zero, out=out)

    return attend
