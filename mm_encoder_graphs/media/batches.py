"""A call's list of pictures or videos, as callers give it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from .images import load_image
from .prepared import Prepared

Step = TypeVar("Step")


def prepare_each(items: Iterable[Any], prepare: Callable[[Any], Step]) -> list[Step | Prepared]:
    prepared = []
    for index, item in enumerate(items):
        try:
            prepared.append(item if isinstance(item, Prepared) else prepare(item))
        except ValueError as error:
            raise ValueError(f"item {index}: {error}") from None
    return prepared


def own_copies(images: Any) -> list[Any]:
    """The same pictures, whatever then happens to an array, a PIL image or the current folder."""

    def copy(image: Any) -> Any:
        if isinstance(image, str | os.PathLike):
            return Path(image).absolute()
        pixels = load_image(image)
        return pixels if isinstance(image, Image.Image) else pixels.clone()

    return prepare_each(as_batch(images, 3), copy)


def pixel_bytes(item: object) -> int:
    """Of one of `own_copies`, or of what the preprocessor makes of it."""
    pixels = item.frames if isinstance(item, Prepared) else item
    return pixels.nbytes if isinstance(pixels, Tensor) else 0


def as_batch(items: Any, item_axes: int) -> Iterable[Any]:
    is_one_array = isinstance(items, np.ndarray | Tensor) and items.ndim <= item_axes
    is_one = is_one_array or isinstance(items, str | os.PathLike | Image.Image | Prepared)
    return [items] if is_one else items


def with_frame_rates(videos: Iterable[Any], given: Any) -> Iterator[Any]:
    """One at a time, so that a generator's clips are never all held at full size."""
    given = given.tolist() if isinstance(given, np.ndarray | Tensor) else given
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    rates, count = list(given) if is_list else [given], 0
    for rate in rates:
        is_number = isinstance(rate, Real) and not isinstance(rate, bool)
        if rate is not None and not (is_number and 0 < rate < math.inf):
            raise ValueError(f"frame_rate must be a positive number of frames a second: {rate!r}")
    for count, video in enumerate(videos, 1):
        if is_list and count > len(rates):
            raise ValueError(f"frame_rate has {len(rates)} values, but there are more videos")
        rate = rates[count - 1 if is_list else 0]
        if isinstance(video, Prepared) and rate is not None:
            raise ValueError(f"item {count - 1} is already prepared, so frame_rate cannot apply")
        yield video if isinstance(video, Prepared) else (video, rate and float(rate))
    if is_list and count < len(rates):
        raise ValueError(f"frame_rate has {len(rates)} values for {count} videos")
