"""Segments of rows that attend to each other, and their tiles for the attention kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .triton_support import FP_FUSION, ceil_div, jit, operator, tl


class Segments(NamedTuple):
    """Segment i is rows offsets[i] to offsets[i + 1]; rows past the last offset are padding."""

    offsets: Tensor  # int32 [slots + 1], on the device; a spare slot is an empty segment
    longest: int  # bounds the segments' lengths in every replay, since a graph freezes it

    def real_rows(self, rows: int) -> Tensor:
        """bool [rows], false for padding."""
        return torch.arange(rows, device=self.offsets.device) < self.offsets[-1:]


Attend = Callable[[Tensor, Tensor], None]  # (qkv, out), bound to one set of segments


@jit(do_not_specialize=["slots", "rows"])
def _cut_tiles_kernel(
    offsets: tl.tensor,
    table: tl.tensor,
    slots: tl.int32,
    rows: tl.int32,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    written = tl.zeros([], tl.int32)
    for first in range(0, slots + 1, BLOCK):
        slot = first + tl.arange(0, BLOCK)  # the slot after the last is the padding
        start = tl.load(offsets + slot, slot <= slots, rows)
        end = tl.load(offsets + slot + 1, slot < slots, rows)
        key_end = tl.where(slot < slots, end, start)
        tiles = (end - start + TILE_ROWS - 1) // TILE_ROWS
        first_tile = written + tl.cumsum(tiles, 0) - tiles
        for tile in range(0, tl.max(tiles, 0)):
            entry = table + 4 * (1 + first_tile + tile)
            tl.store(entry, start + tile * TILE_ROWS, tile < tiles)
            tl.store(entry + 1, end, tile < tiles)
            tl.store(entry + 2, start, tile < tiles)
            tl.store(entry + 3, key_end, tile < tiles)
        written += tl.sum(tiles, 0)
    tl.store(table, written)


@operator("table")
def fill_tile_table(offsets: Tensor, rows: int, tile_rows: int, table: Tensor) -> None:
    _cut_tiles_kernel[(1,)](
        offsets,
        table,
        len(offsets) - 1,
        rows,
        TILE_ROWS=tile_rows,
        BLOCK=128,
        num_warps=4,
        enable_fp_fusion=FP_FUSION,
    )


def cut_tiles(offsets: Tensor, rows: int, tile_rows: int) -> Tensor:
    """Return an int32 table whose first number is the tile count, and whose later rows are tiles.

    A tile is (first query, end of queries, first key, end of keys). Padding's tiles have no keys.
    """
    max_tiles = ceil_div(rows, tile_rows) + len(offsets)
    table = torch.empty(1 + max_tiles, 4, dtype=torch.int32, device=offsets.device)
    fill_tile_table(offsets, rows, tile_rows, table)
    return table
