"""The QKV matmul with rotary positions: q, k, v = x·weightᵀ + bias, then `rope` on q and k.

`parts` is one linear layer, or three. `out` is [rows, 3, heads, head dim]. Without `cos` and `sin`,
nothing is rotated.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .matmul import Linear, MatmulTiling, known_multiple, load_rows, load_tile
from .rope import rope, rope_reference
from .triton_support import ceil_div, jit, operator, tl


def qkv_reference(
    x: Tensor, parts: Sequence[Linear], cos: Tensor | None, sin: Tensor | None, out: Tensor
) -> None:
    for (weight, bias), columns in zip(parts, out.flatten(1).chunk(len(parts), 1), strict=True):
        torch.addmm(bias, x, weight.T, out=columns)
    if cos is not None and sin is not None:
        rope_reference(out, cos, sin, [], 0.0)


def qkv_cublas(
    x: Tensor, parts: Sequence[Linear], cos: Tensor | None, sin: Tensor | None, out: Tensor
) -> None:
    # Three layers are joined on every run: `addmm` would first copy each bias into every row of a
    # strided output, and a kept copy would miss in-place edits.
    weight, bias = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    torch.addmm(bias, x, weight.T, out=out.flatten(1))
    if cos is not None:
        rope(out, cos, sin, [], 0.0)


@jit(do_not_specialize=["rows", "width"])
def _qkv_kernel(
    x: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    v_weight: tl.tensor,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    v_bias: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    HALF: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    VECTOR: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    width = known_multiple(width, VECTOR)
    column_tiles, tile = tl.cdiv(width, BLOCK_N), tl.program_id(0)
    first_row, part = tile // (3 * column_tiles) * BLOCK_M, tile // column_tiles % 3
    first_pair = tile % column_tiles * (BLOCK_N // 2)
    weight = tl.where(part == 0, q_weight, tl.where(part == 1, k_weight, v_weight))
    bias = tl.where(part == 0, q_bias, tl.where(part == 1, k_bias, v_bias))

    # Weight rows are gathered so that rotary partners, half a head apart, land side by side.
    # Neighbouring columns of an accumulator lie in one thread, so `split` moves no data.
    slot = tl.arange(0, BLOCK_N)
    slot_pair = tl.minimum(first_pair + slot // 2, width // 2 - 1)
    weight_rows = weight + (slot_pair + (slot_pair // HALF + slot % 2) * HALF) * width
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, width, BLOCK_K):
        x_tile = load_tile(x, first_row, rows, width, start, width, BLOCK_M, BLOCK_K, RAGGED, TMA)
        weight_tile = load_rows(weight_rows, start, width, BLOCK_K, RAGGED)
        acc = tl.dot(x_tile, tl.trans(weight_tile), acc, input_precision="ieee")
    a, b = tl.split(tl.reshape(acc, BLOCK_M, BLOCK_N // 2, 2))

    row = first_row.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
    pair = first_pair + tl.arange(0, BLOCK_N // 2)[None, :]
    column, is_pair = pair + pair // HALF * HALF, pair < width // (2 * HALF) * HALF
    mask = (row < rows) & is_pair
    a += tl.load(bias + column, is_pair, 0.0).to(tl.float32)
    b += tl.load(bias + column + HALF, is_pair, 0.0).to(tl.float32)
    if cos is not None:
        # v is not rotated. Triton 3.9's interpreter cannot broadcast `part < 2` into a mask.
        has_angle = (row < tl.where(part < 2, rows, 0)) & is_pair
        c = tl.load(cos + row * HALF + pair % HALF, has_angle, 1.0)
        s = tl.load(sin + row * HALF + pair % HALF, has_angle, 0.0)
        a, b = a * c - b * s, b * c + a * s
    pointers = out + (3 * row + part) * width + column
    tl.store(pointers, a.to(out.dtype.element_ty), mask)
    tl.store(pointers + HALF, b.to(out.dtype.element_ty), mask)


@operator("out")
def launch_qkv(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    cos: Tensor | None,
    sin: Tensor | None,
    sizes: list[int],
    out: Tensor,
) -> None:
    rows, width = x.shape
    tiling = MatmulTiling(*sizes)
    _qkv_kernel[(ceil_div(rows, tiling.block_m) * 3 * ceil_div(width, tiling.block_n),)](
        tiling.operand(x, tiling.block_m),
        *(part for weight in weights for part in weight.split(width)),
        *(part for bias in biases for part in bias.split(width)),
        cos,
        sin,
        out,
        rows,
        width,
        HALF=out.shape[-1] // 2,
        **tiling.settings(width),
    )


def qkv_fused(
    tiling: MatmulTiling,
    x: Tensor,
    parts: Sequence[Linear],
    cos: Tensor | None,
    sin: Tensor | None,
    out: Tensor,
) -> None:
    weights, biases = [part.weight for part in parts], [part.bias for part in parts]
    launch_qkv(x, weights, biases, cos, sin, list(tiling), out)
