"""Pixels on their way into a graph's buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from einops import rearrange
from torch import Tensor

from ..kernels.registry import Kernels
from ..tower.spec import Grid, TowerSpec
from .buffers import Buffers


class PixelSlice(NamedTuple):
    """Patch rows [rows, features], or frames [frames, time, height, width, channels].

    A still picture, or a tile, has a time of 1. uint8 data comes with the table that normalises it.
    """

    data: Tensor
    table: Tensor | None

    def as_patches(self, spec: TowerSpec) -> Tensor:
        """The view that `write_pixels` takes. Nothing is copied."""
        merge, patch = spec.merge, spec.patch
        if self.data.ndim == 2:
            pattern = "(w mh mw) (c t y x) -> 1 1 w mh mw c t y x"
            return rearrange(
                self.data, pattern, mh=merge, mw=merge, c=spec.channels, y=patch, x=patch
            )
        frames = self.data.expand(-1, spec.temporal_patch, -1, -1, -1)
        pattern = "f t (h mh y) (w mw x) c -> f h w mh mw c t y x"
        return rearrange(frames, pattern, mh=merge, mw=merge, y=patch, x=patch)


# Writes slices and their grids' layout. Start-up uses the same function as calls, and so checks it.
FillBuffers = Callable[[Buffers, Kernels, list[PixelSlice], list[Grid]], None]
