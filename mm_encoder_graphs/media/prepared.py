"""What the preprocessor returns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..output import Origin
from ..tower.spec import Grid


@dataclass(frozen=True, eq=False)
class Prepared:
    """One image or video with all of the host's work done."""

    frames: Tensor  # uint8 [grid frames, time, height, width, 3]; an image has a time of 1
    grid: Grid
    origin: Origin

    @property
    def is_video(self) -> bool:
        return self.origin.kind == "video"

    def with_timestamps(self, timestamps: Iterable[float], duration: float) -> Prepared:
        times = torch.tensor(list(timestamps), dtype=torch.float64, device="cpu")
        return replace(self, origin=Origin("video", times, duration))
