"""Turn a call's pictures or videos, in whatever form they were given, into prepared items."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import starmap
from threading import Event
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from .images import Array, load_image
from .jobs import jobs_for
from .limits import checked_rate
from .parallel import JOBS_PER_THREAD, in_parallel
from .picture_files import Page
from .prepared import Prepared
from .sources import Warn, file_name, is_file, is_stream, snapshot, warn_about

T = TypeVar("T")


def prepare_each(
    items: Iterable[Any],
    prepare: Callable[[int, Any, Warn], T],
    threads: int,
    jobs_per_thread: int = JOBS_PER_THREAD,
    stop: Event | None = None,
) -> Generator[T, None, None]:
    """Yield `prepare(index, item, warn)` for a call's items, and name them in messages.

    Results, warnings and the first error come in the items' order, and on the calling thread.
    """

    def run(index: int, item: Any) -> tuple[T, Warn, list[str]]:
        warn, messages = warn_about(file_name(item), otherwise=f"item {index}"), list[str]()
        try:
            return prepare(index, item, messages.append), warn, messages
        except ValueError as error:
            cause = str(error)
        raise ValueError(f"item {index}: {cause}")  # with no context, which would hold the decoder

    def logged(result: T, warn: Warn, messages: list[str]) -> T:
        for message in messages:
            warn(message)
        return result

    threads = min(threads, len(items)) if isinstance(items, list | tuple) else threads
    jobs = jobs_for(items, run, threads)
    with closing(in_parallel(jobs, threads, jobs_per_thread, stop)) as results:
        yield from starmap(logged, results)


def refuse_options(options: Mapping[str, object]) -> None:
    """For an item that is already prepared. `options` are the call's."""
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"it is already prepared, so {given[0]} cannot apply")


def snapshot_images(images: Any, **options: object) -> list[Any]:
    """Copy pictures, so that later changes to the objects or the working folder have no effect."""

    def copy(_: int, image: Any, warn: Warn) -> Any:
        if isinstance(image, Prepared):
            refuse_options(options)
        if isinstance(image, Page | Prepared):
            return image
        if is_file(image):
            return snapshot(image)
        pixels = load_image(image, warn)
        return pixels if isinstance(image, Image.Image) else pixels.clone()

    return list(prepare_each(image_batch(images), copy, threads=1))


def pixel_bytes(item: object) -> int:
    """The bytes held by a snapshot or a `Prepared`."""
    held = item.frames if isinstance(item, Prepared) else item
    return held.nbytes if isinstance(held, Tensor) else len(held) if isinstance(held, bytes) else 0


def can_be_read_again(items: Any) -> bool:
    if isinstance(items, Array) or is_file(items):
        return not is_stream(items)
    return isinstance(items, Sequence) and not any(map(is_stream, items))


def image_batch(images: Any) -> Iterable[Any]:
    return [images] if _is_single_item(images, axes=3) else images


def video_batch(videos: Any) -> Iterable[Any]:
    # A picture is never a video, so a list of only pictures is the frames of one video.
    is_frames = isinstance(videos, list | tuple) and videos and all(map(_is_decoded_frame, videos))
    return [videos] if is_frames or _is_single_item(videos, axes=4) else videos


class FrameRates:
    """The `frame_rate` of a call: one for all its videos, or one for each."""

    def __init__(self, given: Any) -> None:
        given = given.tolist() if isinstance(given, Array) else given
        self._is_list = isinstance(given, Iterable) and not isinstance(given, str)
        rates = given if self._is_list else [given]
        self._rates = [checked_rate("frame_rate", rate) for rate in rates]

    def of(self, index: int) -> float | None:
        if self._is_list and index >= len(self._rates):
            raise ValueError(f"frame_rate has {len(self._rates)} values, but there are more videos")
        return self._rates[index if self._is_list else 0]

    def checked(self, videos: Iterable[Any]) -> Iterable[Any]:
        """`videos`, with an error if they are too few: at once, or at an iterator's end."""
        if isinstance(videos, list | tuple):
            self._require_videos(len(videos))
            return videos
        return self._counted(videos)

    def _counted(self, videos: Iterable[Any]) -> Iterator[Any]:
        count = 0
        for video in videos:
            yield video
            count += 1
        self._require_videos(count)

    def _require_videos(self, count: int) -> None:
        if self._is_list and count < len(self._rates):
            raise ValueError(f"frame_rate has {len(self._rates)} values for {count} videos")


def _is_single_item(items: Any, axes: int) -> bool:
    if isinstance(items, np.ndarray) and items.dtype.kind in "OU":
        return False  # a column of paths or of objects
    if isinstance(items, Array):
        return items.ndim <= axes
    if isinstance(items, Mapping):
        return "bytes" in items  # a row of `datasets`, whose keys must not be read as paths
    return is_file(items) or isinstance(items, Image.Image | Page | Prepared)


def _is_decoded_frame(item: object) -> bool:
    if isinstance(item, Array):
        return item.ndim == 2 or (item.ndim == 3 and (item.shape[0] == 3 or item.shape[2] <= 4))
    return isinstance(item, Image.Image)
