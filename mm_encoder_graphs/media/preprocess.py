"""The host's work on pictures and videos: decode, sample and resize, in uint8.

Normalisation is a look-up table computed by transformers' own processors, so only their costly
floating-point work on each pixel is skipped.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Mapping
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from threading import Event
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..adapters.base import Adapter, VideoCaps
from ..adapters.tiled import TiledAdapter
from .batches import FrameRates, image_batch, prepare_each, refuse_options, video_batch
from .images import ImageInput, load_image
from .limits import checked_pixel_range
from .parallel import thread_count
from .prepared import Prepared
from .resizing import Resizer, Tiler
from .sampling import Sampling
from .sources import Warn
from .videos import VideoInput, load_video

logger = logging.getLogger(__name__)

VIDEOS_AT_ONCE = 4  # each is held whole, and can use several threads itself

T = TypeVar("T")
FrameRate = float | Iterable[float | None] | None
# Stands in for `prepare(item)`, as a cache does. It gets the item, `prepare`, and all else that the
# pixels depend on.
Through = Callable[[Any, Callable[[Any], Prepared], object], T]


def directly(item: Any, prepare: Callable[[Any], Prepared], settings: object) -> Prepared:
    return prepare(item)


class Notice(NamedTuple):
    """A log message about where the settings came from, which is logged on their first use."""

    level: int
    text: str


class NoProcessor(NamedTuple):
    """A placeholder for a processor that is unavailable. Patches can still be encoded."""

    cause: str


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
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """A source is a dict of settings, transformers' processor, or a `NoProcessor`.

        None gives the family's defaults. `processor_kwargs` replace settings for images.
        """
        self.min_pixels, self.max_pixels = min_pixels, max_pixels
        self.notice: Notice | None = None
        # The adapter itself is not kept, so that a pickle holds no config.
        self._family, self._spec, self._model_type = type(adapter), adapter.spec, adapter.model_type
        self._processors = {
            "image": _build_processor(adapter, "image", image_source, processor_kwargs)
        }
        if adapter.record.processors.video_class:
            self._processors["video"] = _build_processor(adapter, "video", video_source)
        self._video_caps = VideoCaps()
        if self.supports("video"):
            for_images = self.image_processor if self.supports("image") else None
            self._video_caps = adapter.video_caps(self.video_processor, for_images)

    def prepare_images(
        self,
        images: Iterable[ImageInput | Prepared] | ImageInput,
        *,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
    ) -> list[Prepared]:
        """Decode and resize what `encode_images` takes."""
        return list(self.each_image(images, directly, min_pixels, max_pixels))

    def prepare_videos(
        self,
        videos: Iterable[VideoInput | Prepared] | VideoInput,
        *,
        frame_rate: FrameRate = None,
        fps: float | None = None,
        max_frames: int | None = None,
        start: float | None = None,
        end: float | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
    ) -> list[Prepared]:
        """Decode, sample and resize what `encode_videos` takes."""
        sampling = Sampling(fps, max_frames, start, end)
        return list(self.each_video(videos, directly, frame_rate, sampling, min_pixels, max_pixels))

    def each_image(
        self, images: Any, through: Through[T], min_pixels: int | None, max_pixels: int | None
    ) -> Generator[T, None, None]:
        """`prepare_images`, a few pictures ahead of the caller, who must close the generator."""
        self._log_notice()
        pixels = checked_pixel_range(min_pixels, max_pixels)
        self.check_pixel_options(*pixels)
        settings = "image", pixels, self.min_pixels, self.max_pixels

        def prepare(_: int, image: Any, warn: Warn) -> T:
            if isinstance(image, Prepared):
                refuse_options({"min_pixels": min_pixels, "max_pixels": max_pixels})
                return through(image, _unchanged, settings)
            return through(image, partial(self.prepare_image, warn=warn, pixels=pixels), settings)

        return prepare_each(image_batch(images), prepare, thread_count())

    def each_video(
        self,
        videos: Any,
        through: Through[T],
        frame_rate: FrameRate,
        sampling: Sampling,
        min_pixels: int | None,
        max_pixels: int | None,
    ) -> Generator[T, None, None]:
        """`prepare_videos`, a few videos ahead of the caller, who must close the generator."""
        self._log_notice()
        pixels = checked_pixel_range(min_pixels, max_pixels)
        options = asdict(sampling) | {"min_pixels": min_pixels, "max_pixels": max_pixels}
        rates, stop = FrameRates(frame_rate), Event()

        def load(rate: float | None, warn: Warn, video: Any) -> Prepared:
            return load_video(video, rate, self.resizer("video", *pixels), sampling, warn, stop)

        def prepare(index: int, video: Any, warn: Warn) -> T:
            rate = rates.of(index)
            settings = "video", options, rate, self.min_pixels, self.max_pixels
            if isinstance(video, Prepared):
                refuse_options({"frame_rate": rate} | options)
                return through(video, _unchanged, settings)
            return through(video, partial(load, rate, warn), settings)

        batch = rates.checked(video_batch(videos))
        threads = min(thread_count(), VIDEOS_AT_ONCE) if isinstance(batch, list | tuple) else 1
        return prepare_each(batch, prepare, threads, jobs_per_thread=1, stop=stop)

    def prepare_image(
        self,
        image: ImageInput,
        warn: Warn | None = None,
        pixels: tuple[int | None, int | None] = (None, None),
    ) -> Prepared:
        sizer = self.image_sizer(*pixels)
        return sizer.image(load_image(image, warn, sizer.pixel_range))

    def check_pixel_options(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """Refuse a bound that this family's sizing rule would ignore."""
        for name, value in (("min_pixels", min_pixels), ("max_pixels", max_pixels)):
            if value is not None and name not in self._family.pixel_options:
                reason = "tiles have a fixed size" if self._spec.tile else "pictures only shrink"
                raise ValueError(f"{name} does not apply to {self._model_type}, whose {reason}")

    def image_sizer(
        self, min_pixels: int | None = None, max_pixels: int | None = None
    ) -> Resizer | Tiler:
        if not issubclass(self._family, TiledAdapter):
            return self.resizer("image", min_pixels, max_pixels)
        return Tiler(self.image_processor, self._spec, self._family, max_pixels or self.max_pixels)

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
        caps = self._video_caps if kind == "video" and high is None else VideoCaps()
        return Resizer(self.processor(kind), self._spec, self._family, low, high, caps)

    @property
    def image_processor(self) -> Any:
        return self.processor("image")

    @property
    def video_processor(self) -> Any:
        return self.processor("video")

    def supports(self, kind: str) -> bool:
        """Whether a raw "image" or "video" can be prepared."""
        return kind in self._processors and not isinstance(self._processors[kind], NoProcessor)

    def processor(self, kind: str) -> Any:
        """transformers' processor for an "image" or a "video". Raises ValueError if it has none."""
        if kind not in self._processors:
            raise ValueError(
                f"videos cannot be encoded: {self._model_type} is supported for images only"
            )
        if isinstance(processor := self._processors[kind], NoProcessor):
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

    def _log_notice(self) -> None:
        notice, self.notice = self.notice, None
        if notice is not None and any(map(self.supports, self._processors)):
            logger.log(notice.level, "%s", notice.text)


def _unchanged(prepared: Prepared) -> Prepared:
    return prepared


def _build_processor(
    adapter: Adapter, kind: str, source: Any, changes: Mapping[str, Any] | None = None
) -> Any:
    """Only the classes that the adapter names are built, since we reproduce no others."""
    import transformers

    if isinstance(source, NoProcessor):
        return source
    known = adapter.record.processors
    default_class = str(known.video_class) if kind == "video" else known.image_class
    classes = adapter.processor_classes(kind)
    if source is None:
        source = adapter.default_settings(kind)
    elif not isinstance(source, dict):
        source = _settings_of(source, kind, (default_class, *classes))
    # Videos may share the file that is meant for images.
    named = source.get(f"{kind}_processor_type") or source.get("image_processor_type")
    name = adapter.processor_name(kind, str(named)) if named else default_class
    if name not in classes:
        return NoProcessor(f"this model's {kind} processor is {name}, not {' or '.join(classes)}")
    return adapter.build_processor(
        kind, getattr(transformers, name), deepcopy({**source, **(changes or {})})
    )


def _settings_of(processor: Any, kind: str, classes: tuple[str, ...]) -> dict[str, Any]:
    # Match by prefix, since each back end has a class of its own, such as `...Pil`.
    for cls in type(processor).__mro__:
        if cls.__name__.startswith(classes):
            return processor.to_dict() | {f"{kind}_processor_type": cls.__name__}
    raise ValueError(f"it holds a {type(processor).__name__}, not a {classes[0]}")
