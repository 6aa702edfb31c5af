"""Resize by the checkpoint's rule, and stay in uint8.

Sizes and the resize itself come from transformers' own processors, so they follow whichever
release is installed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..adapters.base import Adapter, VideoCaps
from ..adapters.tiled import TiledAdapter
from ..output import Origin
from ..tower.spec import Grid, TowerSpec
from .limits import (
    MAX_PIXELS,
    check_aspect_ratio,
    check_frame_tokens,
    check_picture_size,
    check_video_tokens,
)
from .parallel import JOBS_PER_THREAD, thread_count
from .prepared import Prepared, tiles_as_frames
from .sources import Warn

FrameSize = tuple[int, int]  # height and width, in pixels


@dataclass(frozen=True)
class Tiler:
    """Cuts a picture into the tiles of a tower that takes only one size."""

    processor: Any
    spec: TowerSpec
    family: type[TiledAdapter]
    max_pixels: int | None

    @property
    def pixel_range(self) -> tuple[float, float]:
        """The area of a picture that the processor need not enlarge, however it is shaped."""
        size = self.processor.size
        # Twice a tile's side leaves enough pixels across a page that is squashed into a square.
        edge = size.longest_edge or 2 * self.spec.tile * self.spec.patch
        return edge**2, edge**2

    def image(self, picture: Tensor) -> Prepared:
        size = picture.shape[:2]
        if self.processor.size.shortest_edge:  # a thin picture would be enlarged without bound
            check_aspect_ratio(*size)
        if hasattr(self.processor, "pad_to_square") and self.processor.do_pad:
            check_picture_size(max(size), max(size))
        channels_first = _packed(picture).permute(2, 0, 1)
        tiles, layout = self.family.cut_tiles(self.processor, channels_first, self.max_pixels)
        frames = tiles_as_frames(tiles, self.spec)
        grid = len(frames), self.spec.tile, self.spec.tile
        return Prepared(frames, grid, Origin("image", tiles=layout))


@dataclass(frozen=True)
class ResizedVideo:
    """A video's samples, which are resized as they arrive, so that few are held at full size."""

    pixels: np.ndarray  # [samples, height, width, 3], padded to whole groups
    count: int  # of the samples, without that padding
    grid: Grid
    fit: Callable[[Tensor], Tensor]
    threads: int  # that may call `write` together

    def write(self, first: int, frame: Tensor, repeats: int = 1) -> None:
        end = first + repeats
        self.pixels[first : end if end < self.count else None] = self.fit(frame).numpy()

    def prepared(self, origin: Origin) -> Prepared:
        frames = torch.from_numpy(self.pixels).unflatten(0, (self.grid[0], -1))
        return Prepared(frames, self.grid, origin)


@dataclass(frozen=True)
class Resizer:
    """Resizes pictures. `min_pixels` and `max_pixels` bound an image, and each frame of a video."""

    processor: Any
    spec: TowerSpec
    family: type[Adapter]
    min_pixels: int | None
    max_pixels: int | None
    caps: VideoCaps

    @property
    def pixel_range(self) -> tuple[float, float]:
        """The areas that an image may have."""
        area = self._pixel_range(None)
        return area.shortest_edge, area.longest_edge

    def image(self, picture: Tensor) -> Prepared:
        size = self._size(None, picture)
        check_frame_tokens(self._tokens(1, size))
        resized = self._resize(picture, size)
        if resized.data_ptr() == picture.data_ptr():
            resized = resized.clone()  # the caller may reuse its array before this is encoded
        return Prepared(resized[None, None], self._grid(1, size), Origin("image"))

    def video(self, first: Tensor, count: int, warn: Warn) -> ResizedVideo:
        """Room for `count` samples, whose size follows from that of the first. None is written."""
        groups = -(-count // self.spec.temporal_patch)
        size = self._video_size(count, groups, first, warn)
        height, width = first.shape[:2]
        pixels = np.empty((groups * self.spec.temporal_patch, *size, 3), np.uint8)
        fit = partial(self._fit, aspect=width / height, size=size)
        threads = min(thread_count(), MAX_PIXELS // (JOBS_PER_THREAD * height * width))
        return ResizedVideo(pixels, count, self._grid(groups, size), fit, threads)

    def _grid(self, groups: int, size: FrameSize) -> Grid:
        return groups, size[0] // self.spec.patch, size[1] // self.spec.patch

    def _tokens(self, groups: int, size: FrameSize) -> int:
        return self.spec.tokens(self._grid(groups, size))

    def _video_size(self, count: int, groups: int, frame: Tensor, warn: Warn) -> FrameSize:
        count = max(count, self.spec.temporal_patch)
        size = self._size(count, frame)
        budget = self.caps.tokens
        if budget and (tokens := self._tokens(groups, size)) > budget:
            capped = self._size(count, frame, cap=True)
            if (capped_tokens := self._tokens(groups, capped)) < tokens:
                size = capped
                warn(
                    f"{tokens:,} tokens pass Qwen's budget of {budget:,} for a video, so its "
                    f"frames are capped at {size[1]}×{size[0]}, for {capped_tokens:,} tokens; "
                    "sample fewer frames, or set max_pixels, to choose for yourself"
                )
        check_frame_tokens(self._tokens(1, size))
        check_video_tokens(self._tokens(groups, size))
        return size

    def _size(self, frames: int | None, picture: Tensor, cap: bool = False) -> FrameSize:
        """The size to which the processor would resize a picture. `frames` is None for an image."""
        processor = self.processor
        height, width = picture.shape[:2]
        check_aspect_ratio(height, width)
        side = self.spec.patch * self.spec.merge
        # Training code turns `do_resize` off because it resizes first, unlike our callers.
        must_resize = height % side or width % side or self.min_pixels or self.max_pixels
        if processor.do_resize or must_resize:
            shape = (0, 3, height, width) if frames is None else (0, frames, 3, height, width)
            empty = torch.empty(shape, dtype=torch.uint8, device="cpu")
            area = self._pixel_range(frames if self.family.sizes_clips(processor) else None)
            height, width = self.family.frame_size(processor, self.spec, empty, area, cap)
        return height, width

    def _pixel_range(self, clip_frames: int | None) -> Any:
        size = self.processor.size
        low, high = self.family.area_range(self.processor, self.spec)
        if self.caps.frame_pixels is not None:
            high = max(low, min(high, self.caps.frame_pixels))
        frames = 1 if clip_frames is None else clip_frames + -clip_frames % self.spec.temporal_patch
        if self.max_pixels is not None:
            # A limit on each frame does not lift the checkpoint's limit on the whole clip.
            high = self.max_pixels if clip_frames is None else min(high, self.max_pixels * frames)
            low = min(low, high)
        if self.min_pixels is not None:
            low = self.min_pixels * frames
            high = max(low, high)
        return type(size)(shortest_edge=low, longest_edge=high)

    def _fit(self, frame: Tensor, aspect: float, size: FrameSize) -> Tensor:
        """Resize a frame. If its shape is not the video's, it gets black bars, as in a player."""
        widening = frame.shape[1] / frame.shape[0] / aspect
        if math.isclose(widening, 1, rel_tol=0.05):
            return self._resize(frame, size)
        height = math.ceil(size[0] / max(1, widening))
        width = math.ceil(size[1] * min(1, widening))
        top, left = (size[0] - height) // 2, (size[1] - width) // 2
        canvas = frame.new_zeros(*size, 3)
        canvas[top : top + height, left : left + width] = self._resize(frame, (height, width))
        return canvas

    def _resize(self, picture: Tensor, size: FrameSize) -> Tensor:
        from transformers.image_processing_backends import TorchvisionBackend

        # Channels stay last in memory, which is the layout that torchvision resizes fastest.
        # It takes no longer over four, so a padded picture is packed only once it is resized.
        if not picture.is_contiguous():
            picture = picture.as_strided((*picture.shape[:2], 4), picture.stride())
        processor = self.processor
        channels_first = picture.permute(2, 0, 1)[None]
        exact = type(processor.size)(height=size[0], width=size[1])
        resized = TorchvisionBackend.resize(processor, channels_first, exact, processor.resample)
        return _packed(resized[0, :3].permute(1, 2, 0))


def _packed(picture: Tensor) -> Tensor:
    """`contiguous`, which takes torch seven times as long if the pixels are padded."""
    if picture.is_contiguous():
        return picture
    packed = np.empty(picture.shape, np.uint8)
    for channel in range(3):
        packed[..., channel] = picture.numpy()[..., channel]
    return torch.from_numpy(packed)
