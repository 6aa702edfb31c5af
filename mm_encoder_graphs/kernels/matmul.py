"""What the fused matmuls share: a tiling, and the load of one operand's tile.

Each computes x·weightᵀ in fp32, from weights in the checkpoint's order, and rounds once, after its
epilogue. Sizes are run-time arguments, so one compiled kernel serves every width.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from .target import Target
from .triton_support import FP_FUSION, TensorDescriptor, jit, tl


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor


class MatmulTiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    tma: int = 0  # 1 loads through the tensor memory accelerator; an operator takes only integers

    def __str__(self) -> str:
        return f"{self.block_m}x{self.block_n}{'-tma' if self.tma else ''}"

    def operand(self, matrix: Tensor, tile_rows: int) -> Any:
        """The matrix as `load_tile` takes it. A descriptor is passed by value: graphs copy it."""
        return (
            TensorDescriptor.from_tensor(matrix, [tile_rows, self.block_k]) if self.tma else matrix
        )

    def settings(self, inputs: int) -> dict[str, Any]:
        """The keywords that every fused kernel takes, for an inner dimension of `inputs`."""
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "VECTOR": math.gcd(inputs, 8),
            "RAGGED": inputs % self.block_k != 0,
            "TMA": bool(self.tma),
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "enable_fp_fusion": FP_FUSION,
        }


def matmul_applies(tiling: MatmulTiling, target: Target) -> bool:
    buffers = tiling.num_stages if target.is_at_least(90) else tiling.num_stages - 1
    return (
        target.uses_triton
        and target.has_tensor_cores
        and not target.can_race(tiling.num_warps)
        and target.width % 8 == 0
        and target.fits(buffers * tiling.block_k * (tiling.block_m + tiling.block_n))
        and (not tiling.tma or (target.is_at_least(90) and target.aligned_weights))
    )


@jit()
def known_multiple(size: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """Return `size` in a form that lets the compiler vectorise; it ignores hints on arguments."""
    return size // FACTOR * FACTOR


@jit()
def tile_origin(columns: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """This program's first row and column.

    Neighbouring programs share their rows of x, and the weights fit in the L2 cache whole.
    """
    column_tiles = tl.cdiv(columns, BLOCK_N)
    return tl.program_id(0) // column_tiles * BLOCK_M, tl.program_id(0) % column_tiles * BLOCK_N


@jit()
def load_rows(
    row_starts: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    column = start + tl.arange(0, BLOCK_K)[None, :]
    if RAGGED:
        return tl.load(row_starts[:, None] + column, column < inputs, 0.0)
    else:
        return tl.load(row_starts[:, None] + column)


@jit()
def load_tile(
    matrix: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Load [BLOCK_M, BLOCK_K]. Rows past the end are arbitrary; columns past `inputs` are zeros."""
    if TMA:
        return matrix.load([first_row, start])
    else:
        row = tl.minimum(tl.arange(0, BLOCK_M), rows - 1 - first_row)
        row_starts = matrix + first_row.to(tl.int64) * stride + row * stride
        return load_rows(row_starts, start, inputs, BLOCK_K, RAGGED)
