"""Rotary positions, applied in place to the queries and keys of a packed QKV tensor.

With a head's two halves called a and b: (a, b) = (a·cos − b·sin, b·cos + a·sin), in fp32.
`qkv` is [rows, 3, heads, head dim]; `cos` and `sin` are fp32 [rows, head dim / 2]. With
`norms`, the weights for queries and for keys, each head first goes through an RMSNorm.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from .triton_support import (
    FP_FUSION,
    PROGRAM_ELEMENTS,
    ceil_div,
    jit,
    next_power_of_two,
    operator,
    rows_per_program,
    tl,
)


def rope_reference(qkv: Tensor, cos: Tensor, sin: Tensor, norms: list[Tensor], eps: float) -> None:
    first, second = qkv[:, :2].chunk(2, dim=-1)
    heads = qkv[:, :2].float()
    for each, weight in zip(heads.unbind(1), norms, strict=False):
        each.copy_(F.rms_norm(each, weight.shape, weight.float(), eps))
    a, b = heads.chunk(2, dim=-1)
    cos, sin = cos[:, None, None], sin[:, None, None]
    rotated_a = (a * cos).addcmul_(b, sin, value=-1)
    rotated_b = (b * cos).addcmul_(a, sin)
    first.copy_(rotated_a)
    second.copy_(rotated_b)


@jit()
def _norm_weights(
    of_queries: tl.tensor, of_keys: tl.tensor, mask: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    weights = tl.where(is_query, tl.load(of_queries, mask, 0.0), tl.load(of_keys, mask, 0.0))
    return weights.to(tl.float32)


@jit(do_not_specialize=["rows"])
def _rope_kernel(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rows: tl.int32,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None, None]
    head = tl.arange(0, HEAD_BLOCK)[None, :, None]  # the keys' heads follow the queries'
    pair = tl.arange(0, HALF_BLOCK)[None, None, :]
    has_angle = (row < rows) & (pair < HALF)
    mask = has_angle & (head < 2 * HEADS)

    c = tl.load(cos + row * HALF + pair, has_angle, 0.0)
    s = tl.load(sin + row * HALF + pair, has_angle, 0.0)
    first = qkv + row * (6 * HEADS * HALF) + head * (2 * HALF) + pair
    a = tl.load(first, mask, 0.0).to(tl.float32)
    b = tl.load(first + HALF, mask, 0.0).to(tl.float32)
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 2)[:, :, None] / (2 * HALF) + EPS)
        a *= scale * _norm_weights(q_norm + pair, k_norm + pair, pair < HALF, head < HEADS)
        second = HALF + pair
        b *= scale * _norm_weights(q_norm + second, k_norm + second, pair < HALF, head < HEADS)
    tl.store(first, (a * c - b * s).to(qkv.dtype.element_ty), mask)
    tl.store(first + HALF, (b * c + a * s).to(qkv.dtype.element_ty), mask)


def launch_rope(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    norms: list[Tensor],
    eps: float,
    elements: int = PROGRAM_ELEMENTS,
) -> None:
    rows, _, heads, head_dim = qkv.shape
    head_block, half_block = next_power_of_two(2 * heads), next_power_of_two(head_dim // 2)
    block_rows = rows_per_program(rows, 2 * head_block * half_block, elements)
    _rope_kernel[(ceil_div(rows, block_rows),)](
        qkv,
        cos,
        sin,
        *(norms or (None, None)),
        rows,
        EPS=eps,
        HEADS=heads,
        HALF=head_dim // 2,
        BLOCK_ROWS=block_rows,
        HEAD_BLOCK=head_block,
        HALF_BLOCK=half_block,
        num_warps=4,
        enable_fp_fusion=FP_FUSION,
    )


rope = operator("qkv")(launch_rope)
