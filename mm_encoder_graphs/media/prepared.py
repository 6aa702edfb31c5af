"""Pixels that are ready to encode: the one record between a file and the engine."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..output import Origin
from ..tower.spec import Grid, TowerSpec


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


def timed_video(timestamps: list[float], duration: float) -> Origin:
    return Origin("video", torch.tensor(timestamps, dtype=torch.float64, device="cpu"), duration)


def is_tile_shape(shape: tuple[int, ...], spec: TowerSpec) -> bool:
    """Whether this is the [channels, height, width] of one of the tower's tiles."""
    patches = [side // spec.patch for side in shape[1:]]
    return (*shape[:1], *patches) == (spec.channels, spec.tile, spec.tile)


def tiles_as_frames(tiles: Tensor, spec: TowerSpec) -> Tensor:
    """View [tiles, C, H, W] as [tiles, 1, H, W, C], without any margin that fills no patch."""
    side = spec.tile * spec.patch
    if not is_tile_shape(tiles.shape[1:], spec):
        raise ValueError(
            f"the tiles are {list(tiles.shape[1:])}, but the tower takes "
            f"[{spec.channels}, {side}, {side}]; use the processor settings of this checkpoint"
        )
    return tiles[:, None, :, :side, :side].permute(0, 1, 3, 4, 2)
