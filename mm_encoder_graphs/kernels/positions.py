"""Add a learned position table, resampled at each row's point, to the patch embeddings in place.

`table` is [side, side, width], and `points` holds each row's fp32 (y, x), in cells of the table.
`taps` is 2 for bilinear sampling and 4 for bicubic. Taps beyond an edge repeat it, and all are
mixed in fp32.
"""

from __future__ import annotations

from itertools import product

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


def add_positions_reference(x: Tensor, table: Tensor, points: Tensor, taps: int) -> None:
    cells = points.floor()[..., None] + torch.arange(1 - taps // 2, 1 + taps // 2, device=x.device)
    d = (points[..., None] - cells).abs()
    near, far = (1.25 * d - 2.25) * d * d + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3
    weights = 1 - d if taps == 2 else torch.where(d <= 1, near, far)
    cells, total = cells.long().clamp(0, len(table) - 1), x.to(torch.float32, copy=True)
    for dy, dx in product(range(taps), repeat=2):
        weight = weights[:, 0, dy] * weights[:, 1, dx]
        total.addcmul_(table[cells[:, 0, dy], cells[:, 1, dx]], weight[:, None])
    x.copy_(total)


@jit()
def _tap(point: tl.tensor, index: tl.tensor, SIDE: tl.constexpr, TAPS: tl.constexpr) -> tl.tensor:
    """One tap's cell and weight along an axis. The cubic is torch's, with A = -0.75."""
    cell = tl.floor(point) + (index + 1 - TAPS // 2)
    d = tl.abs(point - cell)
    if TAPS == 2:
        weight = 1.0 - d
    else:
        near, far = (1.25 * d - 2.25) * d * d + 1.0, ((3.75 - 0.75 * d) * d - 6.0) * d + 3.0
        weight = tl.where(d <= 1.0, near, far)
    return tl.minimum(tl.maximum(cell.to(tl.int32), 0), SIDE - 1), weight


@jit(do_not_specialize=["rows"])
def _add_positions_kernel(
    x: tl.tensor,
    table: tl.tensor,
    points: tl.tensor,
    rows: tl.int32,
    SIDE: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    point_y = tl.load(points + 2 * row, row < rows, 0.0)
    point_x = tl.load(points + 2 * row + 1, row < rows, 0.0)

    total = tl.load(x + row * WIDTH + column, mask, 0.0).to(tl.float32)
    for dy in range(TAPS):
        cell_y, weight_y = _tap(point_y, dy, SIDE, TAPS)
        for dx in tl.static_range(TAPS):
            cell_x, weight_x = _tap(point_x, dx, SIDE, TAPS)
            entry = table + (cell_y * SIDE + cell_x).to(tl.int64) * WIDTH
            total += weight_y * weight_x * tl.load(entry + column, mask, 0.0).to(tl.float32)
    tl.store(x + row * WIDTH + column, total.to(x.dtype.element_ty), mask)


def launch_add_positions(
    x: Tensor, table: Tensor, points: Tensor, taps: int, elements: int = PROGRAM_ELEMENTS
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
        TAPS=taps,
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=columns,
        num_warps=8,
        enable_fp_fusion=FP_FUSION,
    )


add_positions = operator("x")(launch_add_positions)
