"""Turn a call's pictures or videos, in whatever form they were given, into a list of items."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from .images import Array, load_image
from .limits import checked_rate
from .picture_files import Page
from .prepared import Prepared
from .sources import Warn, file_name, is_file, is_stream, snapshot, warn_about

T = TypeVar("T")


def prepare_item(
    index: int, item: Any, prepare: Callable[[Any, Warn], T], **options: object
) -> T | Prepared:
    """Prepare one item of a call, and name it in any warning or ValueError.

    `options` are the call's. Setting one is an error if the item is already prepared.
    """
    if isinstance(item, Prepared):
        if given := [name for name, value in options.items() if value is not None]:
            raise ValueError(f"item {index} is already prepared, so {given[0]} cannot apply")
        return item
    try:
        return prepare(item, warn_about(file_name(item), otherwise=f"item {index}"))
    except ValueError as error:
        raise ValueError(f"item {index}: {error}") from None


def snapshot_images(images: Any, **options: object) -> list[Any]:
    """Copy pictures, so that later changes to the objects or the working folder have no effect."""

    def copy(image: Any, warn: Warn) -> Any:
        if isinstance(image, Page):
            return image
        if is_file(image):
            return snapshot(image)
        pixels = load_image(image, warn)
        return pixels if isinstance(image, Image.Image) else pixels.clone()

    numbered = enumerate(image_batch(images))
    return [prepare_item(index, image, copy, **options) for index, image in numbered]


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


def with_frame_rates(videos: Iterable[Any], given: Any) -> Iterator[tuple[Any, float | None]]:
    """Pair videos with their rates lazily, so a generator's clips are not all held at full size."""
    given = given.tolist() if isinstance(given, Array) else given
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    rates = [checked_rate("frame_rate", rate) for rate in (given if is_list else [given])]
    count = 0
    for count, video in enumerate(videos, 1):
        if is_list and count > len(rates):
            raise ValueError(f"frame_rate has {len(rates)} values, but there are more videos")
        yield video, rates[count - 1 if is_list else 0]
    if is_list and count < len(rates):
        raise ValueError(f"frame_rate has {len(rates)} values for {count} videos")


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
