"""Add a learned position table, sampled bilinearly, to the patch embeddings in place.

`table` is [side, side, width], and `points` holds each row's fp32 (y, x) within [0, side − 1].
The four neighbours are mixed in fp32.
"""

from __future__ import annotations

import torch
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


def add_positions_reference(x: Tensor, table: Tensor, points: Tensor) -> None:
    low = points.long()
    frac_y, frac_x = (points - low).split(1, dim=1)
    top, left = low.unbind(1)
    bottom, right = (low + 1).clamp(max=len(table) - 1).unbind(1)
    upper = torch.lerp(table[top, left].float(), table[top, right].float(), frac_x)
    lower = torch.lerp(table[bottom, left].float(), table[bottom, right].float(), frac_x)
    x.add_(upper.lerp_(lower, frac_y))


@jit(do_not_specialize=["rows"])
def _add_positions_kernel(
    x: tl.tensor,
    table: tl.tensor,
    points: tl.tensor,
    rows: tl.int32,
    SIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    point_y = tl.load(points + 2 * row, row < rows, 0.0)
    point_x = tl.load(points + 2 * row + 1, row < rows, 0.0)
    top, left = point_y.to(tl.int32), point_x.to(tl.int32)
    frac_y, frac_x = point_y - top, point_x - left

    total = tl.load(x + row * WIDTH + column, mask, 0.0).to(tl.float32)
    for dy in tl.static_range(2):
        for dx in tl.static_range(2):
            cell = tl.minimum(top + dy, SIDE - 1) * SIDE + tl.minimum(left + dx, SIDE - 1)
            weight = (frac_y if dy == 1 else 1.0 - frac_y) * (frac_x if dx == 1 else 1.0 - frac_x)
            total += weight * tl.load(table + cell * WIDTH + column, mask, 0.0).to(tl.float32)
    tl.store(x + row * WIDTH + column, total.to(x.dtype.element_ty), mask)


def launch_add_positions(
    x: Tensor, table: Tensor, points: Tensor, elements: int = PROGRAM_ELEMENTS
) -> None:
    rows, width = x.shape
    columns = min(128, next_power_of_two(width))
    block_rows = rows_per_program(rows, columns, elements)
    _add_positions_kernel[(ceil_div(rows, block_rows), ceil_div(width, columns))](
        x,
        table,
        points,
        rows,
        SIDE=len(table),
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=columns,
        num_warps=8,
        enable_fp_fusion=FP_FUSION,
    )


add_positions = operator("x")(launch_add_positions)
