"""All the memory that one run of the tower reads and writes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.registry import Kernels
from ..tower.layers import Scratch, Tower
from ..tower.layout import LayoutFormat
from ..tower.spec import TowerSpec


@dataclass(frozen=True)
class Buffers:
    format: LayoutFormat
    longest_frame: int  # in rows
    pixels: Tensor  # [patches, patch features]
    layout: Tensor  # int32, flat
    scratch: Scratch
    out: Tensor  # [outputs, tokens, out width]

    @classmethod
    def allocate(
        cls,
        layout: LayoutFormat,
        device: torch.device,
        dtype: torch.dtype,
        longest_frame: int | None = None,
        out: Tensor | None = None,
    ) -> Buffers:
        spec, rows = layout.spec, layout.rows

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        residual, normed, branch = (empty(rows, spec.width) for _ in range(3))
        return cls(
            layout,
            longest_frame or layout.longest_frame,
            empty(layout.patches, spec.patch_features),
            torch.empty(layout.size, device=device, dtype=torch.int32),
            Scratch(residual, normed, branch, empty(rows * _wide_columns(spec))),
            empty(spec.outputs, layout.tokens, spec.out_width) if out is None else out,
        )

    def prefix(self, layout: LayoutFormat) -> Buffers:
        """Views of the same memory for a smaller graph."""
        rows = layout.rows
        residual, normed, branch, wide = self.scratch
        return Buffers(
            layout,
            layout.longest_frame,
            self.pixels[: layout.patches],
            self.layout[: layout.size],
            Scratch(residual[:rows], normed[:rows], branch[:rows], wide),
            self.out[:, : layout.tokens],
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

    def run(self, tower: Tower, kernels: Kernels) -> None:
        layout = self.format.view(self.layout, self.longest_frame)
        tower.forward(kernels, self.pixels, layout, self.scratch, self.out)


def _wide_columns(spec: TowerSpec) -> int:
    return max(3 * spec.width, spec.up_width)
