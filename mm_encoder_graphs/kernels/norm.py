"""Residual add and normalisation in one pass.

    residual += branch                 (skipped without a branch)
    out = LayerNorm(residual)          (RMSNorm without a bias)

The sum is rounded to the model's dtype before it is normalised in fp32, as in transformers.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from .triton_support import (
    FP_FUSION,
    GPU_PROGRAM_ELEMENTS,
    PROGRAM_ELEMENTS,
    ceil_div,
    jit,
    next_power_of_two,
    operator,
    rows_per_program,
    tl,
)


def add_norm_reference(
    residual: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    out: Tensor,
) -> None:
    if branch is not None:
        residual.add_(branch)
    if bias is None:
        out.copy_(F.rms_norm(residual, weight.shape, weight, eps))
    else:
        out.copy_(F.layer_norm(residual, weight.shape, weight, bias, eps))


@jit(do_not_specialize=["rows"])
def _add_norm_kernel(
    residual: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_COLS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    offsets = row * WIDTH + column

    x = tl.load(residual + offsets, mask, 0.0)
    if branch is not None:
        x = (x.to(tl.float32) + tl.load(branch + offsets, mask, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + offsets, x, mask)
    y = x.to(tl.float32)
    if bias is not None:
        y = tl.where(mask, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + EPS)
    y *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + offsets, y.to(x.dtype), mask)


def launch_add_norm(
    residual: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    out: Tensor,
    elements: int = PROGRAM_ELEMENTS,
) -> None:
    rows, width = residual.shape
    columns = next_power_of_two(width)
    block_rows = rows_per_program(rows, columns, elements)
    _add_norm_kernel[(ceil_div(rows, block_rows),)](
        residual,
        branch,
        weight,
        bias,
        out,
        rows,
        EPS=eps,
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=columns,
        num_warps=4 if block_rows * columns <= GPU_PROGRAM_ELEMENTS else 8,
        enable_fp_fusion=FP_FUSION,
    )


add_norm = operator("residual", "out")(launch_add_norm)
