"""The engine's input, made from a caller's arguments and checked before any buffer is touched."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ..media.limits import check_frame_tokens
from ..media.prepared import Prepared, is_tile_shape, tiles_as_frames
from ..tower.spec import Grid, TowerSpec

GridInput = Tensor | np.ndarray | Sequence[Sequence[int]]


class Item(NamedTuple):
    """One image or video, or consecutive frames of one. uint8 pixels are not yet normalised.

    `pixels` is either frames, [frames, time, height, width, channels], or patch rows,
    [rows, features]. Items may share one such tensor, and are then uploaded in one copy.
    """

    pixels: Tensor
    grid: Grid
    number: int = 0  # its index in the caller's list
    is_video: bool = False  # selects the normalisation table
    offset: int = 0  # where the whole image or video starts in `pixels`
    first_frame: int = 0

    @property
    def extent(self) -> slice:
        """The item's part of `pixels`."""
        frames, height, width = self.grid
        size = height * width if self.pixels.ndim == 2 else 1
        start = self.offset + self.first_frame * size
        return slice(start, start + frames * size)

    def frames(self, first: int, count: int) -> Item:
        if count == self.grid[0]:
            return self
        return self._replace(grid=(count, *self.grid[1:]), first_frame=self.first_frame + first)


def items_sharing(pixels: Tensor, grids: Sequence[Grid]) -> list[Item]:
    """Items that follow each other in one tensor, as a transformers processor returns them."""
    items = list[Item]()
    for number, grid in enumerate(grids):
        items.append(Item(pixels, grid, number, offset=items[-1].extent.stop if items else 0))
    return items


def checked_grids(
    grid_thw: GridInput, spec: TowerSpec, first: int = 0, any_size: bool = False
) -> tuple[Grid, ...]:
    """Return the grids as Python integers, which cannot overflow. A GPU tensor is read once."""
    rows = _as_list(grid_thw)
    if not isinstance(rows, list | tuple):
        raise ValueError(f"grid_thw must have one (t, h, w) for each item, not {rows!r}")
    grids = []
    for item, given in enumerate(rows, first):
        row = _as_list(given)
        if not (isinstance(row, list | tuple) and len(row) == 3 and all(map(_is_integer, row))):
            raise ValueError(
                f"item {item}: grid_thw needs three integers (t, h, w), not {row!r:.80}"
            )
        frames, height, width = grid = int(row[0]), int(row[1]), int(row[2])
        try:
            if min(grid) < 1:
                raise ValueError("each number must be positive")
            if spec.tile and not height == width == spec.tile:
                raise ValueError(f"h and w must be {spec.tile}, the side of this model's tiles")
            if height % spec.merge or width % spec.merge:
                raise ValueError(f"h and w must be multiples of {spec.merge}")
            if not any_size:
                check_frame_tokens(spec.tokens((1, height, width)))
        except ValueError as error:
            raise type(error)(f"item {item} has grid {grid}: {error}") from None
        grids.append((frames, height, width))
    return tuple(grids)


def items_of_call(
    pixel_values: Tensor | np.ndarray,
    grid_thw: GridInput | None,
    spec: TowerSpec,
    any_size: bool = False,
) -> list[Item]:
    """Check what a transformers processor returned: patches or pictures with grids, or tiles."""
    if spec.raster_patches and grid_thw is not None:
        grid_thw = _sizes_as_grids(grid_thw, spec.patch)
    grids = None if grid_thw is None else checked_grids(grid_thw, spec, any_size=any_size)
    if isinstance(pixel_values, np.ndarray):
        pixel_values = torch.from_numpy(np.require(pixel_values, requirements=["C", "W"]))
    if not isinstance(pixel_values, Tensor):
        raise ValueError(f"pixel_values must be a tensor, not {type(pixel_values).__name__}")
    if not grids and pixel_values.numel() == 0:
        return []
    if not (pixel_values.is_floating_point() or pixel_values.dtype == torch.uint8):
        raise ValueError(
            f"pixel_values must be normalised floats or raw uint8, not {pixel_values.dtype}"
        )
    if spec.tile and (grids is None or is_tile_shape(pixel_values.shape[-3:], spec)):
        return _items_of_tiles(pixel_values, grids, spec)
    if grids is None:
        raise ValueError("this model's patches need their grid_thw, or pictures their image_sizes")
    if spec.raster_patches and pixel_values.ndim == 4 and max(pixel_values.shape[2:]) > spec.patch:
        pixel_values = patches_of_pictures(pixel_values, grids, spec)
    _check_patches(pixel_values, grids, spec)
    return items_sharing(pixel_values.flatten(1), grids)


def _sizes_as_grids(given: Any, patch: int) -> Any:
    """Turn a processor's `image_sizes`, in pixels, into grids. Anything else stays as it is."""
    rows = _as_list(given)
    if not isinstance(rows, list | tuple):
        return rows
    sizes: list[Any] = [_as_list(row) for row in rows]
    if not all(isinstance(size, list | tuple) and len(size) == 2 for size in sizes):
        return sizes
    return grids_of_pictures(sizes, patch)


def grids_of_pictures(sizes: Iterable[Sequence[int]], patch: int) -> list[Grid]:
    """`sizes` are heights and widths in pixels. The rest of a patch is dropped."""
    return [(1, int(height) // patch, int(width) // patch) for height, width in sizes]


def patches_of_pictures(
    pictures: Tensor | Sequence[Tensor], grids: Sequence[Grid], spec: TowerSpec
) -> Tensor:
    """Cut [C, H, W] pictures, which may be padded below and to the right, into raster patches."""
    if len(pictures) != (count := sum(grid[0] for grid in grids)):
        raise ValueError(f"pixel_values has {len(pictures)} pictures, but there are {count} sizes")
    sizes = [(height, width) for frames, height, width in grids for _ in range(frames)]
    patch, patches = spec.patch, []
    for index, (picture, (height, width)) in enumerate(zip(pictures, sizes, strict=True)):
        shape = spec.channels, height * patch, width * patch
        if (cropped := picture[:, : shape[1], : shape[2]]).shape != shape:
            raise ValueError(f"picture {index} is {list(picture.shape)}, but needs {list(shape)}")
        patches.append(rearrange(cropped, "c (h y) (w x) -> (h w) (c y x)", y=patch, x=patch))
    return torch.cat(patches)


def _items_of_tiles(tiles: Tensor, grids: Sequence[Grid] | None, spec: TowerSpec) -> list[Item]:
    """Without grids, each tile is an item, or each prompt's tiles where they come by prompt."""
    if tiles.ndim not in (4, 5):
        raise ValueError(
            f"pixel_values has shape {list(tiles.shape)}, but without grid_thw it must be "
            "[tiles, C, H, W] or [prompts, tiles, C, H, W]"
        )
    counts = [1] * len(tiles)
    if tiles.ndim == 5:
        if tiles.dtype == torch.uint8:
            raise ValueError(
                "in uint8, a prompt's padding tiles cannot be told from black ones; "
                "pass only the real tiles, as [tiles, C, H, W]"
            )
        is_real = tiles.flatten(2).any(2)  # the processor pads with zeros, after normalising
        tiles, counts = tiles[is_real], [count for count in is_real.sum(1).tolist() if count]
    if grids is None:
        grids = [(count, spec.tile, spec.tile) for count in counts]
    elif len(tiles) != (needed := sum(grid[0] for grid in grids)):
        raise ValueError(f"pixel_values has {len(tiles)} tiles, but grid_thw describes {needed}")
    return items_sharing(tiles_as_frames(tiles, spec), grids)


def _check_patches(pixel_values: Tensor, grids: tuple[Grid, ...], spec: TowerSpec) -> None:
    flat_time = spec.channels * spec.temporal_patch, spec.patch, spec.patch
    shapes = (spec.patch_features,), spec.patch_shape, *[flat_time] * spec.raster_patches
    if pixel_values.shape[1:] not in shapes:
        raise ValueError(
            f"pixel_values has shape {list(pixel_values.shape)}, but this model's patches need "
            f"[rows, {spec.patch_features}] or [rows, {', '.join(map(str, spec.patch_shape))}]"
        )
    rows, ends = len(pixel_values), list(accumulate(t * h * w for t, h, w in grids))
    needed = ends[-1] if ends else 0
    if rows != needed:
        message = f"pixel_values has {rows} rows, but grid_thw describes {needed}"
        if grids:
            item = min(bisect_right(ends, rows), len(grids) - 1)
            message += f": item {item}, with grid {grids[item]}, ends at row {ends[item]}"
        raise ValueError(message)


def item_of_prepared(prepared: Prepared, spec: TowerSpec, index: int) -> Item:
    """`index` is its place in the caller's list, for error messages."""
    [grid] = checked_grids([prepared.grid], spec, index)
    frames, height, width = grid
    time = spec.temporal_patch if prepared.is_video else 1
    if prepared.frames.shape != (frames, time, height * spec.patch, width * spec.patch, 3):
        raise ValueError(f"item {index} was prepared for a model with other patches")
    return Item(prepared.frames, grid, index, prepared.is_video)


def _as_list(value: object) -> object:
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


def _is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
