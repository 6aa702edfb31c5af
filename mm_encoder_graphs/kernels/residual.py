"""The two matmuls that end in the residual stream: residual += x·weightᵀ + bias.

`x` may have more columns than the weight; the extra ones are zeros. A candidate either adds to
`residual` and returns None, or writes `branch` and returns it for the next norm to add.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .matmul import Linear, MatmulTiling, known_multiple, load_tile, tile_origin
from .triton_support import ceil_div, jit, operator, tl


def residual_reference(x: Tensor, linear: Linear, residual: Tensor, branch: Tensor) -> Tensor:
    weight, bias = linear
    return torch.addmm(bias, x[:, : weight.shape[1]], weight.T, out=branch)


def residual_padded(x: Tensor, linear: Linear, residual: Tensor, branch: Tensor) -> Tensor:
    """cuBLAS on a zero-padded copy of the weight, whose own rows are not aligned to 16 bytes.

    The copy is made on every run, since a cached one would miss in-place edits to the weight. Each
    block's copy is freed before the next is made, so a graph holds only one.
    """
    weight = F.pad(linear.weight, (0, x.shape[1] - linear.weight.shape[1]))
    return torch.addmm(linear.bias, x, weight.T, out=branch)


@jit(do_not_specialize=["rows", "inputs", "x_stride", "outputs"])
def _residual_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    rows: tl.int32,
    inputs: tl.int32,
    x_stride: tl.int32,
    outputs: tl.int32,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    VECTOR: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    inputs = known_multiple(inputs, VECTOR)
    x_stride, outputs = known_multiple(x_stride, 8), known_multiple(outputs, 8)
    first_row, first_column = tile_origin(outputs, BLOCK_M, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, inputs, BLOCK_K):
        x_tile = load_tile(
            x, first_row, rows, x_stride, start, x_stride, BLOCK_M, BLOCK_K, RAGGED, TMA
        )
        tile = load_tile(
            weight, first_column, outputs, inputs, start, inputs, BLOCK_N, BLOCK_K, RAGGED, TMA
        )
        acc = tl.dot(x_tile, tl.trans(tile), acc, input_precision="ieee")

    row = first_row.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
    column = first_column + tl.arange(0, BLOCK_N)[None, :]
    pointers, mask = residual + row * outputs + column, (row < rows) & (column < outputs)
    acc += tl.load(bias + column, column < outputs, 0.0).to(tl.float32)
    acc += tl.load(pointers, mask, 0.0).to(tl.float32)
    tl.store(pointers, acc.to(residual.dtype.element_ty), mask)


@operator("residual")
def launch_residual(
    x: Tensor, weight: Tensor, bias: Tensor, sizes: list[int], residual: Tensor
) -> None:
    rows, x_stride = x.shape
    outputs, inputs = weight.shape
    tiling = MatmulTiling(*sizes)
    _residual_kernel[(ceil_div(rows, tiling.block_m) * ceil_div(outputs, tiling.block_n),)](
        tiling.operand(x, tiling.block_m),
        tiling.operand(weight, tiling.block_n),
        bias,
        residual,
        rows,
        inputs,
        x_stride,
        outputs,
        **tiling.settings(inputs),
    )


def residual_fused(
    tiling: MatmulTiling, x: Tensor, linear: Linear, residual: Tensor, branch: Tensor
) -> None:
    launch_residual(x, linear.weight, linear.bias, list(tiling), residual)
