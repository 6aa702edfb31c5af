"""Resize by the checkpoint's rule, and stay in uint8.

Sizes, the resize itself and the normalisation all come from transformers' own processors, so they
follow whichever release is installed. Only the costly float work is left out.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..adapters.base import Adapter
from ..output import Origin
from .batches import as_batch, prepare_each, with_frame_rates
from .images import ImageInput, as_rgb_tensor, load_image
from .limits import check_frame_tokens, check_picture_size
from .prepared import Prepared
from .processors import CLIP_SIZED_PROCESSOR, NoProcessor, build_processor

logger = logging.getLogger(__name__)


class Notice(NamedTuple):
    """A log line on where the settings came from, due once they are first used."""

    level: int
    text: str


class Preprocessor:
    """`min_pixels` and `max_pixels` bound an image, and each frame of a video."""

    def __init__(
        self,
        adapter: Adapter,
        image_source: Any = None,
        video_source: Any = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
    ) -> None:
        """A source is what `build_processor` takes. None gives the published values."""
        self._spec = adapter.spec
        self.min_pixels, self.max_pixels = min_pixels, max_pixels
        self.notice: Notice | None = None
        self._processors = {
            "image": build_processor(adapter, "image", image_source),
            "video": build_processor(adapter, "video", video_source),
        }

    @property
    def image_processor(self) -> Any:
        return self.processor("image")

    @property
    def video_processor(self) -> Any:
        return self.processor("video")

    def takes(self, kind: str) -> bool:
        """Whether a raw "image" or "video" can be prepared."""
        return not isinstance(self._processors[kind], NoProcessor)

    def processor(self, kind: str) -> Any:
        """transformers' processor for an "image" or a "video", or ValueError with the cause."""
        processor = self._processors[kind]
        if isinstance(processor, NoProcessor):
            raise ValueError(
                f"raw {kind}s cannot be encoded: {processor.cause}; run the model's processor "
                "yourself, and pass its patches as encoder(pixel_values, grid_thw)"
            )
        return processor

    def normalisation(self, is_video: bool) -> Tensor | None:
        """fp32 [3, 256]: what the processor makes of each channel's every value, if it is known."""
        kind = "video" if is_video else "image"
        if not self.takes(kind):
            return None
        processor = self.processor(kind)
        values = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(1, 3, 1, 1)
        mean, std = (
            tuple(x) if isinstance(x, list) else x
            for x in (processor.image_mean, processor.image_std)
        )
        table = processor.rescale_and_normalize(
            values,
            processor.do_rescale,
            processor.rescale_factor,
            processor.do_normalize,
            mean,
            std,
        )
        return table.reshape(3, 256).float()

    def prepare_images(self, images: Iterable[ImageInput | Prepared]) -> list[Prepared]:
        """Decode and resize paths, PIL images or uint8 [H, W, 3] arrays. It takes no lock."""
        self._give_notice()
        return prepare_each(as_batch(images, 3), self.prepare_image)

    def prepare_videos(
        self,
        videos: Iterable[np.ndarray | Tensor | Prepared],
        *,
        frame_rate: float | Iterable[float] | None = None,
    ) -> list[Prepared]:
        """Resize uint8 [T, H, W, 3] arrays. `frame_rate` is one for all, or one for each."""
        self._give_notice()
        clips = with_frame_rates(as_batch(videos, 4), frame_rate)
        return prepare_each(clips, lambda clip: self.prepare_video(*clip))

    def prepare_image(self, image: ImageInput) -> Prepared:
        processor, picture = self.image_processor, load_image(image)
        size = self._target_size(processor, None, *picture.shape[:2])
        resized = self._resize(processor, picture, size)
        if resized.data_ptr() == picture.data_ptr():
            resized = resized.clone()  # the caller may reuse its array before this is encoded
        return Prepared(resized[None, None], (1, *self._patches(size)), Origin("image"))

    def prepare_video(self, video: object, frame_rate: float | None = None) -> Prepared:
        frames = as_rgb_tensor(video, "frames, height, width, 3")
        prepared, count = self.prepare_frames(frames, *frames.shape[:3]), len(frames)
        if frame_rate is None:
            return prepared
        return prepared.timed((index / frame_rate for index in range(count)), count / frame_rate)

    def prepare_frames(
        self, frames: Iterable[Tensor], count: int, height: int, width: int
    ) -> Prepared:
        """Resize `count` RGB frames as they arrive, so that one at a time is held at full size."""
        if count < 1:
            raise ValueError("the video has no frames")
        time = self._spec.temporal_patch
        size = self._target_size(self.video_processor, max(count, time), height, width)
        shape = (count + -count % time, *size, 3)
        resized = torch.empty(shape, dtype=torch.uint8, device="cpu")
        for index, frame in zip(range(count), frames, strict=True):
            resized[index] = self._resize(self.video_processor, frame, size)
        resized[count:] = resized[count - 1]
        grid = (len(resized) // time, *self._patches(size))
        return Prepared(resized.unflatten(0, (-1, time)), grid, Origin("video"))

    def _give_notice(self) -> None:
        notice, self.notice = self.notice, None
        if notice is not None and any(map(self.takes, self._processors)):
            logger.log(notice.level, "%s", notice.text)

    def _patches(self, size: tuple[int, int]) -> tuple[int, int]:
        return size[0] // self._spec.patch, size[1] // self._spec.patch

    def _target_size(
        self, processor: Any, frames: int | None, height: int, width: int
    ) -> tuple[int, int]:
        """`frames` is None for an image."""
        check_picture_size(height, width)
        side = self._spec.patch * self._spec.merge
        if processor.do_resize:
            is_per_clip = type(processor).__name__ == CLIP_SIZED_PROCESSOR
            # A batch of none asks the processor for its size and costs no work.
            shape = (0, 3, height, width) if frames is None else (0, frames, 3, height, width)
            height, width = processor.resize(
                torch.empty(shape, dtype=torch.uint8, device="cpu"),
                size=self._pixel_range(processor, frames if is_per_clip else None),
                resample=processor.resample,
                factor=side,
                temporal_factor=self._spec.temporal_patch,
                cap_pixels_per_frame=getattr(processor, "cap_pixels_per_frame", None),
            ).shape[-2:]
        elif height % side or width % side:
            raise ValueError(f"do_resize is off, and {width}×{height} is not a multiple of {side}")
        check_frame_tokens(height * width // side**2)
        return height, width

    def _pixel_range(self, processor: Any, clip_frames: int | None) -> Any:
        low, high = processor.size.shortest_edge, processor.size.longest_edge
        frames = (
            1 if clip_frames is None else clip_frames + -clip_frames % self._spec.temporal_patch
        )
        if self.max_pixels is not None:
            # A limit on each frame does not lift the checkpoint's limit on the whole clip.
            high = self.max_pixels if clip_frames is None else min(high, self.max_pixels * frames)
            low = min(low, high)
        if self.min_pixels is not None:
            low = self.min_pixels * frames
            high = max(low, high)
        return type(processor.size)(shortest_edge=low, longest_edge=high)

    @staticmethod
    def _resize(processor: Any, picture: Tensor, size: tuple[int, int]) -> Tensor:
        from transformers.image_processing_backends import TorchvisionBackend

        # Channels stay last in memory, which is the layout that torchvision resizes fastest.
        exact = type(processor.size)(height=size[0], width=size[1])
        channels_first = picture.permute(2, 0, 1)[None]
        resized = TorchvisionBackend.resize(processor, channels_first, exact, processor.resample)
        return resized[0].permute(1, 2, 0).contiguous()
