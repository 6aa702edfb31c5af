"""Write a call's pixels and layout into a graph's buffers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..capture.buffers import Buffers
from ..capture.pixel_slices import PixelSlice
from ..kernels.registry import Kernels
from ..tower.spec import Grid
from .planner import Span, Step
from .transfer import Transfer


class Item(NamedTuple):
    """One image or video. uint8 pixels are not yet normalised.

    `pixels` is either its frames, [frames, time, height, width, channels], or patch rows,
    [rows, features]. It may share them with other items.
    """

    pixels: Tensor
    grid: Grid
    is_video: bool = False  # selects the normalisation table
    first_row: int = 0
    part_of: Span | None = None  # its position in the caller's list, if that was cut or merged


def items_of_patches(pixels: Tensor, grids: Sequence[Grid]) -> list[Item]:
    """Make items that share one tensor of patches, as a transformers processor returns it."""
    rows = pixels.flatten(1)
    starts = accumulate((t * h * w for t, h, w in grids), initial=0)
    return [Item(rows, grid, False, start) for grid, start in zip(grids, starts, strict=False)]


def items_of_frames(frames: Tensor, grids: Sequence[Grid]) -> list[Item]:
    """Make items that share one tensor of frames."""
    starts = accumulate((grid[0] for grid in grids), initial=0)
    return [Item(frames, grid, False, start) for grid, start in zip(grids, starts, strict=False)]


def rows_of(item: Item, span: Span) -> slice:
    """The range that a span covers along the first axis of its item's pixels."""
    frames, height, width = span.grid
    size = height * width if item.pixels.ndim == 2 else 1
    start = item.first_row + span.first_frame * size
    return slice(start, start + frames * size)


def slices_of(
    items: Sequence[Item], step: Step, tables: Sequence[Tensor | None]
) -> list[PixelSlice]:
    """Return a step's pixels. Spans that are adjacent in one tensor share a slice, and one copy."""
    runs: list[tuple[Item, slice]] = []
    for span in step.spans:
        item = items[span.item]
        rows = rows_of(item, span)
        if runs:
            last, last_rows = runs[-1]
            is_same_source = last.pixels is item.pixels and last.is_video == item.is_video
            if is_same_source and last_rows.stop == rows.start:
                runs[-1] = last, slice(last_rows.start, rows.stop)
                continue
        runs.append((item, rows))
    return [
        PixelSlice(pixels[rows], tables[is_video] if pixels.dtype == torch.uint8 else None)
        for (pixels, _, is_video, *_), rows in runs
    ]


def fill_buffers(
    transfer: Transfer,
    buffers: Buffers,
    kernels: Kernels,
    slices: list[PixelSlice],
    grids: list[Grid],
) -> None:
    """Write the pixels and layout, leaving nothing of an earlier call that the graph can read."""
    spec, row = buffers.format.spec, 0
    on_device = transfer.upload([pixel_slice.data for pixel_slice in slices], buffers.pixels.dtype)
    for data, (_, table) in zip(on_device, slices, strict=True):
        is_ready = table is None and data.ndim == 2
        patches = data if is_ready else PixelSlice(data, table).as_patches(spec)
        rows = patches.numel() // spec.patch_features
        if table is None:
            buffers.pixels[row : row + rows].view(patches.shape).copy_(patches)
        else:
            kernels.write_pixels(patches, table, buffers.pixels[row : row + rows])
        row += rows
    if row < len(buffers.pixels):
        buffers.pixels[row:].zero_()

    packed = transfer.layout_array(buffers.format.size)
    buffers.format.write(grids, packed.numpy())
    buffers.layout.copy_(packed, non_blocking=True)
