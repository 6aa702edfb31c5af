"""From the arguments of a transformers tower's `forward` to the engine's items."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...adapters.base import Adapter
from ...engine.items import Item, grids_of_pictures, items_of_call
from ...media.limits import FrameTooLarge
from ...media.prepared import is_tile_shape
from ...tower.spec import TowerSpec
from .stock_causes import NeedsStockPath


def items_of_arguments(adapter: Adapter, pixels: Any, options: Mapping[str, Any]) -> list[Item]:
    """Raises NeedsStockPath for what the stock tower takes and the engine does not."""
    if isinstance(pixels, Tensor) and not pixels.is_floating_point():
        pixels = pixels.float()  # the stock tower does not normalise integers
    read = _tiles if adapter.takes_tiles else _pictures if adapter.takes_pictures else _patches
    try:
        return read(adapter.spec, pixels, options)
    except FrameTooLarge:
        raise NeedsStockPath("a frame has more tokens than our limit") from None


def _patches(spec: TowerSpec, pixels: Any, options: Mapping[str, Any]) -> list[Item]:
    grid_thw = options.get("grid_thw")
    if isinstance(grid_thw, Tensor) and grid_thw.ndim == 2:
        # A collator may pad the grids with rows of zeros.
        grid_thw = [grid for grid in grid_thw.tolist() if all(grid)]
        if spec.raster_patches:
            _require_whole_tokens(spec, grid_thw)
    if isinstance(pixels, Tensor) and pixels.numel() % spec.patch_features == 0:
        pixels = pixels.reshape(-1, spec.patch_features)  # the stock tower takes any shape
    return items_of_call(pixels, grid_thw, spec)


def _pictures(spec: TowerSpec, pixels: Any, options: Mapping[str, Any]) -> list[Item]:
    if not (isinstance(pixels, Tensor) and pixels.ndim == 4 and len(pixels)):
        raise NeedsStockPath("the pixels are not a batch of pictures")
    sizes = options.get("image_sizes")
    sizes = [pixels.shape[2:]] * len(pixels) if sizes is None else sizes
    sizes = sizes.tolist() if isinstance(sizes, Tensor) else sizes
    grids = grids_of_pictures(sizes, spec.patch)
    _require_whole_tokens(spec, grids)
    return items_of_call(pixels, grids, spec)


def _require_whole_tokens(spec: TowerSpec, grids: Any) -> None:
    """A tower that keeps its patches by row takes any grid. Only its head merges them."""
    if any(side % spec.merge for grid in grids for side in grid[1:]):
        raise NeedsStockPath("a picture's sides are not whole tokens")


def _tiles(spec: TowerSpec, pixels: Any, options: Mapping[str, Any]) -> list[Item]:
    if not (isinstance(pixels, Tensor) and is_tile_shape(pixels.shape[1:], spec) and len(pixels)):
        raise NeedsStockPath("the pixels are not tiles of the config's image_size")
    # SigLIP resamples its positions for a tile that is not square, even by a pixel.
    if options.get("interpolate_pos_encoding") and pixels.shape[2] != pixels.shape[3]:
        raise NeedsStockPath("the call sets interpolate_pos_encoding")
    if (mask := options.get("patch_attention_mask")) is not None and not mask.all():
        raise NeedsStockPath("the call's patch_attention_mask hides some patches")
    return items_of_call(pixels, None, spec)
