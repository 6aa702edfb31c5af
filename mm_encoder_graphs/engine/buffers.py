"""All the memory that one run of the tower reads and writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from ..kernels.registry import Kernels
from ..tower.layers import Scratch, Tower
from ..tower.layout import LayoutFormat
from ..tower.spec import TowerSpec
from .items import Item
from .transfer import Transfer


@dataclass(frozen=True)
class Buffers:
    format: LayoutFormat
    pixels: Tensor  # [patches, patch features]
    layout: Tensor  # int32, flat
    scratch: Scratch
    out: Tensor  # [outputs, tokens, out width]

    @classmethod
    def allocate(
        cls,
        format: LayoutFormat,
        device: torch.device,
        dtype: torch.dtype,
        out: Tensor | None = None,
    ) -> Buffers:
        spec, rows = format.spec, format.rows

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        residual, normed, branch = (empty(rows, spec.width) for _ in range(3))
        return cls(
            format,
            empty(format.patches, spec.patch_features),
            torch.empty(format.size, device=device, dtype=torch.int32),
            Scratch(residual, normed, branch, empty(rows * _wide_columns(spec))),
            empty(spec.outputs, format.tokens, spec.out_width) if out is None else out,
        )

    def prefix(self, format: LayoutFormat) -> Buffers:
        """Views of the same memory for a smaller graph."""
        rows = format.rows
        residual, normed, branch, wide = self.scratch
        return Buffers(
            format,
            self.pixels[: format.patches],
            self.layout[: format.size],
            Scratch(residual[:rows], normed[:rows], branch[:rows], wide),
            self.out[:, : format.tokens],
        )

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.pixels, self.layout, *self.scratch, self.out))

    def poison(self) -> None:
        """Fill everything that a run must write with NaN, so that a skipped write is detected."""
        residual, normed, branch, _ = self.scratch
        wide = self.scratch.wide_as(len(residual), _wide_columns(self.format.spec))
        for part in (residual, normed, branch, wide, self.out):
            part.fill_(torch.nan)

    def fill(
        self,
        items: Sequence[Item],
        tables: Sequence[Tensor | None],
        kernels: Kernels,
        transfer: Transfer,
    ) -> None:
        """Write the pixels and layout, leaving nothing of an earlier call that the graph can read.

        `tables` normalise uint8 pixels: the first is for images, and the second for videos.
        """
        spec, row = self.format.spec, 0
        copies = _joined_where_adjacent(items, spec.raster_patches)
        sources = [item.pixels[extent] for item, extent in copies]
        uploaded = transfer.upload(sources, self.pixels.dtype)
        for (item, _), pixels in zip(copies, uploaded, strict=True):
            table = tables[item.is_video] if pixels.dtype == torch.uint8 else None
            is_ready = table is None and pixels.ndim == 2 and not spec.raster_patches
            patches = pixels if is_ready else as_patches(pixels, spec, item.grid[2])
            end = row + patches.numel() // spec.patch_features
            if table is None:
                self.pixels[row:end].view(patches.shape).copy_(patches)
            else:
                kernels.write_pixels(patches, table, self.pixels[row:end])
            row = end
        if row < len(self.pixels):
            self.pixels[row:].zero_()

        packed = transfer.layout_array(self.format.size)
        self.format.write([item.grid for item in items], packed.numpy())
        self.layout.copy_(packed, non_blocking=True)

    def run(self, tower: Tower, kernels: Kernels) -> None:
        tower.forward(kernels, self.pixels, self.format.view(self.layout), self.scratch, self.out)


def as_patches(pixels: Tensor, spec: TowerSpec, width: int = 0) -> Tensor:
    """View an item's pixels as `write_pixels` takes them. Nothing is copied.

    Patches in raster order need their frame's `width`.
    """
    merge, patch = spec.merge, spec.patch
    if pixels.ndim == 2:
        across = width // merge if spec.raster_patches else 1
        pattern = "(h mh w mw) (c t y x) -> 1 h w mh mw c t y x"
        sizes = {"w": across, "mh": merge, "mw": merge, "c": spec.channels, "y": patch, "x": patch}
        return rearrange(pixels, pattern, **sizes)
    frames = pixels.expand(-1, spec.temporal_patch, -1, -1, -1)  # a still picture has a time of 1
    pattern = "f t (h mh y) (w mw x) c -> f h w mh mw c t y x"
    return rearrange(frames, pattern, mh=merge, mw=merge, y=patch, x=patch)


def _joined_where_adjacent(items: Sequence[Item], by_width: bool) -> list[tuple[Item, slice]]:
    """Items that follow each other in one tensor become the first of them, and their extent."""
    copies: list[tuple[Item, slice]] = []
    for item in items:
        extent = item.extent
        if copies:
            first, so_far = copies[-1]
            is_same_source = first.pixels is item.pixels and first.is_video == item.is_video
            is_alike = not by_width or first.grid[2] == item.grid[2]
            if is_same_source and is_alike and so_far.stop == extent.start:
                copies[-1] = first, slice(so_far.start, extent.stop)
                continue
        copies.append((item, extent))
    return copies


def _wide_columns(spec: TowerSpec) -> int:
    # A head's MLP is gated only where the blocks' is.
    of_head = -(-(1 + spec.gated) * spec.head_width // spec.merge**2)
    return max(3 * spec.width, spec.up_width, of_head)
