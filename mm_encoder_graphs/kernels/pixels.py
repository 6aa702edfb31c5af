"""Normalise uint8 pixels and write them as patch rows.

`source` is any strided view with the axes

    [frame, token row, token column, patch row, patch column, channel, time, y, x]

so the same pass cuts patches from a picture and, with a time stride of 0, repeats a still frame.
`table` is [channels, 256] in the model's dtype. Looking values up, not computing them, makes the
result equal the processor's to the bit.
"""

from __future__ import annotations

import torch
from einops import rearrange
from torch import Tensor

from .triton_support import FP_FUSION, PROGRAM_ELEMENTS, ceil_div, jit, rows_per_program, tl


def write_pixels_reference(source: Tensor, table: Tensor, out: Tensor) -> None:
    values = rearrange(source, "f h w mh mw c t y x -> (f h w mh mw) c (t y x)")
    channel_starts = torch.arange(0, table.numel(), 256, dtype=torch.int32, device=out.device)
    index = values + channel_starts[:, None]
    torch.index_select(table.view(-1), 0, index.reshape(-1), out=out.view(-1))


_STRIDES = [f"{axis}_stride" for axis in ("frame", "h", "w", "mh", "mw", "c", "t", "y", "x")]


# Nothing that varies between pictures is specialised: a request must never wait for a compiler.
@jit(do_not_specialize=["source", "first_row", "rows", "height", "width", *_STRIDES])
def _write_pixels_kernel(
    source: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    first_row: tl.int32,
    rows: tl.int32,
    height: tl.int32,
    width: tl.int32,
    frame_stride: tl.int64,
    h_stride: tl.int64,
    w_stride: tl.int64,
    mh_stride: tl.int64,
    mw_stride: tl.int64,
    c_stride: tl.int64,
    t_stride: tl.int64,
    y_stride: tl.int64,
    x_stride: tl.int64,
    MERGE: tl.constexpr,
    TIME: tl.constexpr,
    PATCH: tl.constexpr,
    FEATURES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    mask = (row < rows) & (column < FEATURES)

    token = row // (MERGE * MERGE)
    patch_start = (
        (token // (height * width)).to(tl.int64) * frame_stride
        + (token // width % height).to(tl.int64) * h_stride
        + (token % width).to(tl.int64) * w_stride
        + (row // MERGE % MERGE).to(tl.int64) * mh_stride
        + (row % MERGE).to(tl.int64) * mw_stride
    )
    channel = column // (TIME * PATCH * PATCH)
    within_patch = (
        channel.to(tl.int64) * c_stride
        + (column // (PATCH * PATCH) % TIME).to(tl.int64) * t_stride
        + (column // PATCH % PATCH).to(tl.int64) * y_stride
        + (column % PATCH).to(tl.int64) * x_stride
    )
    value = tl.load(source + patch_start + within_patch, mask, 0).to(tl.int32)
    normalised = tl.load(table + channel * 256 + value, mask, 0.0)
    tl.store(out + (first_row + row).to(tl.int64) * FEATURES + column, normalised, mask)


def write_pixels(
    source: Tensor, table: Tensor, out: Tensor, elements: int = PROGRAM_ELEMENTS
) -> None:
    """This runs while staging, never inside a graph, so it need not be a torch operator."""
    _, height, width, merge, _, _, time, patch, _ = source.shape
    rows, features = out.shape
    # Triton compiles anew for a pointer that is not aligned, as an odd row of 588 features is not.
    # So the kernel gets the start of the buffer that `out` is a slice of.
    first_row, offset = divmod(int(out.storage_offset()), features)
    buffer = out.as_strided((first_row + rows, features), (features, 1), offset)
    columns = 256
    block_rows = rows_per_program(rows, columns, elements)
    _write_pixels_kernel[(ceil_div(rows, block_rows), ceil_div(features, columns))](
        source,
        table,
        buffer,
        first_row,
        rows,
        height,
        width,
        *source.stride(),
        MERGE=merge,
        TIME=time,
        PATCH=patch,
        FEATURES=features,
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=columns,
        num_warps=8,
        enable_fp_fusion=FP_FUSION,
    )
