"""Each token's position, and which rows attend to each other, packed into one int32 array.

This is all that a replay is told about its images. The array's format depends only on its numbers
of token and frame slots, so one graph serves every mix of sizes that fits.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ..kernels.segments import Segments
from .spec import Grid, TowerSpec


class Layout(NamedTuple):
    """Views of the packed array on the device. Tokens are in window order."""

    # Tiles are all alike, so these two are empty in a tower that takes tiles.
    cells: Tensor  # [tokens, 2]: row and column in the frame, in tokens
    sizes: Tensor  # [tokens, 2]: the frame's height and width, in patches
    frames: Segments
    windows: Segments  # these three are empty in a tower without windows
    to_window_order: Tensor
    to_caller_order: Tensor


class _Frame(NamedTuple):
    places: np.ndarray  # [tokens, 4]: `Layout.cells`, then `Layout.sizes`
    to_window_order: np.ndarray
    to_caller_order: np.ndarray
    window_ends: np.ndarray  # in tokens


@lru_cache(maxsize=256)
def _frame_layout(height: int, width: int, merge: int, window: int) -> _Frame:
    rows, columns = height // merge, width // merge
    order = restore = np.arange(rows * columns, dtype=np.int32)
    window_ends = order[:0]
    if window:
        padded = np.full((rows + -rows % window, columns + -columns % window), -1, np.int32)
        padded[:rows, :columns] = order.reshape(rows, columns)
        windows = rearrange(padded, "(h y) (w x) -> (h w) (y x)", y=window, x=window)
        order, restore = windows[windows >= 0], np.empty_like(order)
        restore[order] = np.arange(len(order), dtype=np.int32)
        window_ends = (windows >= 0).sum(1).cumsum(dtype=np.int32)
    places = np.empty((len(order), 4), np.int32)
    places[:, 0], places[:, 1] = np.divmod(order, columns)
    places[:, 2:] = height, width
    return _Frame(places, order, restore, window_ends)


def to_raster_order(rows: Tensor, grids: Sequence[Grid], merge: int) -> Tensor:
    """A copy of [rows, width], with each frame's patches by row, and no longer by token."""
    out, sizes = torch.empty_like(rows), list(map(math.prod, grids))
    for source, target, grid in zip(rows.split(sizes), out.split(sizes), grids, strict=True):
        by_token = source.view(-1, grid[2] // merge, merge, merge, rows.shape[1]).transpose(1, 2)
        target.view(by_token.shape).copy_(by_token)
    return out


class LayoutFormat:
    """The format of the packed array for `tokens` token slots and `frames` frame slots.

    With `grids` it fits only those, as an eager run needs: torch's attention takes at most 65,535
    window slots, and its work grows with the longest frame allowed for.
    """

    def __init__(
        self, spec: TowerSpec, tokens: int, frames: int, grids: Sequence[Grid] | None = None
    ) -> None:
        self.spec, self.tokens, self.frames = spec, tokens, frames
        filled = spec.grid_for(tokens)
        self.patches, self.rows = math.prod(filled), spec.rows(filled)
        # Without grids, the longest frame is one tile, or else all the rows.
        self._longest_frame = max(spec.rows((1, h, w)) for _, h, w in grids or [filled])
        lengths = [0 if spec.tile else 4 * tokens, frames + 1, 0, 0, 0]
        if spec.window:
            # A frame of n tokens has at most ceil(n / side) windows; a thin strip has that many.
            # So any input that fits the token and frame slots also fits the window slots.
            window_slots = min(tokens, tokens // spec.window + frames)
            if grids is not None:
                side = spec.window * spec.merge
                window_slots = sum(t * -(-h // side) * -(-w // side) for t, h, w in grids)
            lengths[2:] = window_slots + 1, tokens, tokens
        # Sections are aligned to 16 bytes, since Triton recompiles for a pointer that is not.
        *starts, self.size = accumulate((n + -n % 4 for n in lengths), initial=0)
        self._sections = [slice(s, s + n) for s, n in zip(starts, lengths, strict=True)]

    def view(self, packed: Tensor) -> Layout:
        places, frames, windows, order, restore = (packed[part] for part in self._sections)
        cells, sizes = places.view(-1, 2, 2).unbind(1)
        return Layout(
            cells,
            sizes,
            Segments(frames, self._longest_frame),
            Segments(windows, self.spec.window_rows),
            order,
            restore,
        )

    def write(self, grids: Iterable[Grid], packed: np.ndarray) -> None:
        """Write the grids' layout. Every slot is written, so nothing of an earlier call is left."""
        spec = self.spec
        places, frames, windows, order, restore = (packed[part] for part in self._sections)
        if spec.tile:
            tiles = sum(grid[0] for grid in grids)
            frames[:] = np.arange(len(frames)).clip(max=tiles) * spec.rows(spec.smallest_frame)
            return
        places, rows = places.reshape(-1, 4), spec.merge**2
        frames[0] = windows[:1] = 0
        token, frame_slot, window_slot = 0, 1, 1
        for (height, width), same_size in groupby(grids, key=lambda grid: grid[1:]):
            count = sum(grid[0] for grid in same_size)
            frame = _frame_layout(height, width, spec.merge, spec.window)
            size = len(frame.places)
            end = token + count * size
            starts = np.arange(token, end, size, dtype=np.int32)
            places[token:end].reshape(count, size, 4)[:] = frame.places
            frames[frame_slot : frame_slot + count] = (starts + size) * rows
            if spec.window:
                order[token:end] = (starts[:, None] + frame.to_window_order).ravel()
                restore[token:end] = (starts[:, None] + frame.to_caller_order).ravel()
                ends = (starts[:, None] + frame.window_ends).ravel()
                windows[window_slot : window_slot + len(ends)] = ends * rows
                window_slot += len(ends)
            token, frame_slot = end, frame_slot + count

        places[token:] = 0, 0, spec.merge, spec.merge
        frames[frame_slot:] = windows[window_slot:] = token * rows
        if spec.window:
            order[token:] = restore[token:] = np.arange(token, self.tokens, dtype=np.int32)
