"""Packed attention on torch's own operators: the reference, and a version that can be captured."""

from __future__ import annotations

from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .segments import Attend, Segments
from .triton_support import operator


@operator("out")
def attention_reference(qkv: Tensor, offsets: Tensor, out: Tensor) -> None:
    """Reads the offsets on the host. The tape allows that in an operator; a CUDA graph does not."""
    start = 0
    for length, same_length in groupby(end - begin for begin, end in pairwise(offsets.tolist())):
        if length == 0:
            continue
        end = start + length * len(list(same_length))
        q, k, v = rearrange(qkv[start:end], "(n l) three h d -> three n h l d", l=length)
        attended = F.scaled_dot_product_attention(q, k, v)
        rearrange(out[start:end], "(n l) h d -> n h l d", l=length).copy_(attended)
        start = end
    out[start:].zero_()


def bind_attention_reference(segments: Segments, rows: int, dtype: torch.dtype) -> Attend:
    return lambda qkv, out: attention_reference(qkv, segments.offsets, out)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    """FlashAttention-2 over [rows, heads, head dim]. Padding rows are left unwritten.

    The operator is called directly because `varlen_attn` may pick cuDNN, and older cuDNN
    releases do not support empty segments.
    """
    offsets, longest = segments
    return torch.ops.aten._flash_attention_forward(
        q, k, v, offsets, offsets, longest, longest, 0.0, False, False
    )[0]


def efficient_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    """Memory-efficient attention, in place of `flash_attention` for fp32 and before Ampere."""
    offsets, longest = segments
    # torch 2.11 computes a row's offset within its segment in int32.
    if longest * k.stride(0) >= 2**31:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if longest * k.stride(0) >= 2**31:
        raise ValueError(f"{longest:,} patches in a frame are too many for torch's attention here")
    return torch.ops.aten._efficient_attention_forward(
        q[None], k[None], v[None], None, offsets, offsets, longest, longest, 0.0, 0
    )[0][0]


def cuda_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    has_flash = q.dtype != torch.float32 and torch.cuda.get_device_capability(q.device)[0] >= 8
    return (flash_attention if has_flash else efficient_attention)(q, k, v, segments)


def bind_torch_attention(segments: Segments, rows: int, dtype: torch.dtype) -> Attend:
    if not segments.offsets.is_cuda:
        return bind_attention_reference(segments, rows, dtype)
    is_real = segments.real_rows(rows)[:, None, None]
    zero = torch.zeros((), dtype=dtype, device=is_real.device)

    def attend(qkv: Tensor, out: Tensor) -> None:
        q, k, v = qkv.unbind(1)
        torch.where(is_real, cuda_attention(q, k, v, segments), zero, out=out)

    return attend
