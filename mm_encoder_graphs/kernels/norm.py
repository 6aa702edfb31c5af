"""Residual add and normalisation in one pass.

    residual += branch                 (skipped without a branch)
    out = LayerNorm(residual)          (RMSNorm without a bias)

The sum is rounded to the model's dtype before it is normalised in fp32, as in transformers.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from .triton_support import (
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    at = row * WIDTH + column

    x = tl.load(residual + at, inside, 0.0)
    if branch is not None:
        x = (x.to(tl.float32) + tl.load(branch + at, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, inside)
    y = x.to(tl.float32)
    if bias is not None:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + EPS)
    y *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + at, y.to(x.dtype), inside)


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
        ROWS=block_rows,
        COLUMNS=columns,
        num_warps=4 if block_rows * columns <= GPU_PROGRAM_ELEMENTS else 8,
    )


add_norm = operator("residual", "out")(launch_add_norm)
