"""The host's work on pictures and videos: decode, sample and resize, in uint8.

Normalisation is a look-up table computed by transformers' own processors, so only their costly
floating-point work on each pixel is skipped.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..adapters.base import Adapter
from ..adapters.tiled import TiledAdapter
from .batches import Clip, image_batch, prepare_each, video_batch, with_frame_rates
from .content_warnings import Warn
from .images import ImageInput, load_image
from .limits import checked_pixel_range
from .prepared import Prepared
from .processors import NoProcessor, build_processor
from .resizing import Resizer
from .sampling import Sampling
from .tiling import Tiler
from .videos import VideoInput, load_video

logger = logging.getLogger(__name__)

_QWEN_FRAME_TOKENS = 768
_PUBLISHED_IMAGE_PIXELS = 12_845_056  # of Qwen2-VL and Qwen2.5-VL

FrameRates = float | Iterable[float | None] | None


class Notice(NamedTuple):
    """A log message about where the settings came from, which is logged on their first use."""

    level: int
    text: str


class Preprocessor:
    """Decodes, samples and resizes pictures and videos.

    It holds no weights and takes no lock, so any thread or worker process may use it.
    """

    def __init__(
        self,
        adapter: Adapter,
        image_source: Any = None,
        video_source: Any = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
    ) -> None:
        """Each source is a `source` for `build_processor`. None gives the family's defaults."""
        self._spec = adapter.spec
        self._caps_videos = adapter.record.processors.video_size is None
        self._model_type = adapter.model_type
        self._family = type(adapter)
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

    def supports(self, kind: str) -> bool:
        """Whether a raw "image" or "video" can be prepared."""
        return not isinstance(self._processors[kind], NoProcessor)

    def processor(self, kind: str) -> Any:
        """transformers' processor for an "image" or a "video". Raises ValueError if it has none."""
        processor = self._processors[kind]
        if isinstance(processor, NoProcessor):
            if kind == "video" and self._family.takes_tiles:
                raise ValueError(f"videos cannot be encoded: {processor.cause}")
            raise ValueError(
                f"raw {kind}s cannot be encoded: {processor.cause}; run the model's processor "
                "yourself, and pass its patches as encoder(pixel_values, grid_thw)"
            )
        return processor

    def normalisation(self, is_video: bool) -> Tensor | None:
        """The normalised value of each byte in each channel, as fp32 [3, 256]; None if unknown."""
        kind = "video" if is_video else "image"
        if not self.supports(kind):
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

    def prepare_images(
        self,
        images: Iterable[ImageInput | Prepared] | ImageInput,
        *,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
    ) -> list[Prepared]:
        """Decode and resize what `encode_images` takes."""
        return list(self.each_image(images, min_pixels, max_pixels))

    def prepare_videos(
        self,
        videos: Iterable[VideoInput | Prepared] | VideoInput,
        *,
        frame_rate: FrameRates = None,
        fps: float | None = None,
        max_frames: int | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
    ) -> list[Prepared]:
        """Decode, sample and resize what `encode_videos` takes."""
        return list(self.each_video(videos, frame_rate, fps, max_frames, min_pixels, max_pixels))

    def each_image(
        self, images: Any, min_pixels: int | None, max_pixels: int | None
    ) -> Iterator[Prepared]:
        """`prepare_images`, one picture at a time."""
        self._log_notice()
        pixels = checked_pixel_range(min_pixels, max_pixels)
        self.check_pixel_options(*pixels)
        prepare = partial(self.prepare_image, pixels=pixels)
        return prepare_each(
            image_batch(images), prepare, min_pixels=pixels[0], max_pixels=pixels[1]
        )

    def each_video(
        self,
        videos: Any,
        frame_rate: FrameRates,
        fps: float | None,
        max_frames: int | None,
        min_pixels: int | None,
        max_pixels: int | None,
    ) -> Iterator[Prepared]:
        """`prepare_videos`, one video at a time."""
        self._log_notice()
        pixels = checked_pixel_range(min_pixels, max_pixels)
        sampling = Sampling(fps, max_frames)
        clips = with_frame_rates(video_batch(videos), frame_rate)

        def prepare(clip: Clip, warn: Warn) -> Prepared:
            return load_video(
                clip.video, clip.frame_rate, self.resizer("video", *pixels), sampling, warn
            )

        return prepare_each(
            clips,
            prepare,
            fps=fps,
            max_frames=max_frames,
            min_pixels=min_pixels,
            max_pixels=max_pixels,
        )

    def prepare_image(
        self,
        image: ImageInput,
        warn: Warn | None = None,
        pixels: tuple[int | None, int | None] = (None, None),
    ) -> Prepared:
        sizer = self.image_sizer(*pixels)
        return sizer.image(load_image(image, warn, sizer.pixel_range))

    def prepare_video(self, video: VideoInput, frame_rate: float | None = None) -> Prepared:
        return self.prepare_videos([video], frame_rate=frame_rate)[0]

    def check_pixel_options(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """Refuse a bound that this family's sizing rule would ignore."""
        if not issubclass(self._family, TiledAdapter):
            return
        unusable = None if self._family.takes_max_pixels else max_pixels
        for name, value in (("min_pixels", min_pixels), ("max_pixels", unusable)):
            if value is not None:
                raise ValueError(
                    f"{name} does not apply to {self._model_type}, whose tiles have a fixed size"
                )

    def image_sizer(
        self, min_pixels: int | None = None, max_pixels: int | None = None
    ) -> Resizer | Tiler:
        if not issubclass(self._family, TiledAdapter):
            return self.resizer("image", min_pixels, max_pixels)
        limit = max_pixels or self.max_pixels
        return Tiler(self.image_processor, self._spec, self._family.cut_tiles, limit)

    def resizer(
        self, kind: str, min_pixels: int | None = None, max_pixels: int | None = None
    ) -> Resizer:
        """The resizer for one call.

        A bound given here replaces the preprocessor's. If it crosses the preprocessor's other
        bound, both take its value.
        """
        low, high = min_pixels or self.min_pixels, max_pixels or self.max_pixels
        if low is not None and high is not None and low > high:
            low = high = min_pixels or high
        processor = self.processor(kind)
        # Qwen's own rules size a video, unless the caller or the checkpoint has chosen.
        caps = (
            self._caps_videos
            and high is None
            and getattr(processor, "cap_pixels_per_frame", False) is None
            and not self._family.sizes_clips(processor)
        )
        frame_cap = self._frame_cap(processor) if caps and kind == "video" else None
        return Resizer(processor, self._spec, self._family, low, high, caps, frame_cap)

    def _frame_cap(self, video_processor: Any) -> int | None:
        """Qwen's limit for a frame, where the checkpoint's is only the one for images.

        transformers copies that limit into the settings that it saves for videos.
        """
        for_images = [_PUBLISHED_IMAGE_PIXELS]
        if self.supports("image"):
            for_images.append(self.image_processor.size.longest_edge)
        if video_processor.size.longest_edge not in for_images:
            return None
        return _QWEN_FRAME_TOKENS * (self._spec.patch * self._spec.merge) ** 2

    def _log_notice(self) -> None:
        notice, self.notice = self.notice, None
        if notice is not None and any(map(self.supports, self._processors)):
            logger.log(notice.level, "%s", notice.text)
