"""A call's pixels, in either of their forms, and how a step's share of them is found."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from einops import rearrange
from torch import Tensor

from ..tower.spec import TowerSpec
from .planner import Step


class Piece(NamedTuple):
    """Patch rows [rows, features], or frames [frames, time, height, width, channels].

    A still picture has a time of 1. uint8 data comes with the table that normalises it.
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


class PixelSource(Protocol):
    def pieces(self, step: Step) -> list[Piece]: ...


class PackedPatches(NamedTuple):
    """All items' patches in one tensor, as a transformers processor returns them."""

    rows: Tensor
    table: Tensor | None
    patches_per_token: int

    def pieces(self, step: Step) -> list[Piece]:
        first, count = (n * self.patches_per_token for n in (step.first_token, step.tokens))
        return [Piece(self.rows[first : first + count].flatten(1), self.table)]


class WholeFrames(NamedTuple):
    """Each item's resized frames, not yet cut into patches."""

    items: Sequence[Piece]

    def pieces(self, step: Step) -> list[Piece]:
        return [
            Piece(self.items[item].data[first : first + grid[0]], self.items[item].table)
            for item, first, grid in step.spans
        ]
