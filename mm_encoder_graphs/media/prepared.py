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
    """One image or video that has been decoded, sampled and resized, and is ready to encode.

    `prepare_images` and `prepare_videos` return these. Pass them to `encode_images`,
    `encode_videos` or `submit` in place of the raw inputs. They are on the CPU and can be pickled,
    so another thread or process can make them.
    """

    # uint8 [t, frames per temporal group, height, width, 3], not yet normalised. An image is one
    # group of one frame, or one such group for each tile.
    frames: Tensor
    grid: Grid  # (t, h, w), in patches
    origin: Origin  # "image" or "video", with a video's timestamps and duration if they are known

    @property
    def is_video(self) -> bool:
        return self.origin.kind == "video"

    def with_timestamps(self, timestamps: Iterable[float], duration: float) -> Prepared:
        """A copy with the time of each sampled frame and the video's duration, in seconds."""
        times = torch.tensor(list(timestamps), dtype=torch.float64, device="cpu")
        return replace(self, origin=Origin("video", times, duration))
