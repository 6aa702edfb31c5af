"""Limits on inputs and settings, which are checked before memory is allocated for them."""

import math
from numbers import Integral, Real
from typing import Any

from ..tower.limits import require_positive

MAX_PIXELS = 300_000_000  # phone cameras reach 200 million
MAX_ASPECT_RATIO = 200  # the limit of the processors that keep a picture's shape
MAX_FRAME_TOKENS = 65_536  # the published processors stop at 16,384
MAX_VIDEO_TOKENS = 4_194_304  # 768 frames of 4K video; the models read 32,768 to 262,144
MAX_PAGES = 10_000
MAX_CELL_BYTES = 1 << 30  # for a shard's files and results; Parquet holds less than 2 GiB
MAX_RATE = 1_000_000  # bounds both frames a second and seconds a frame
MAX_SECONDS = 1_000_000_000


class FrameTooLarge(ValueError):
    """A frame that is valid, but has more than MAX_FRAME_TOKENS."""


def check_picture_size(height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise ValueError(f"the picture is empty: {width}×{height}")
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels")


def check_aspect_ratio(height: int, width: int) -> None:
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise ValueError(f"{width}×{height} is over the aspect ratio limit of {MAX_ASPECT_RATIO}")


def check_frame_tokens(tokens: int) -> None:
    if tokens > MAX_FRAME_TOKENS:
        raise FrameTooLarge(
            f"{tokens:,} tokens in one frame is over the limit of {MAX_FRAME_TOKENS:,}"
        )


def check_video_tokens(tokens: int) -> None:
    if tokens > MAX_VIDEO_TOKENS:
        raise ValueError(
            f"{tokens:,} tokens in one video is over the limit of {MAX_VIDEO_TOKENS:,}; "
            "lower fps, max_frames or max_pixels"
        )


def check_document_tokens(tokens: int, pages: int) -> None:
    """`encode` holds a document's pixels and its result whole, as it does a video's."""
    if tokens > MAX_VIDEO_TOKENS:
        raise ValueError(
            f"its {pages:,} pages have about {tokens:,} tokens, over the limit of "
            f"{MAX_VIDEO_TOKENS:,} for one file; lower max_pixels, or split it"
        )


def checked_count(name: str, value: Any) -> int | None:
    if isinstance(value, Integral) and not isinstance(value, int):
        value = int(value)  # a NumPy integer
    if value is not None:
        require_positive(name, value)
    return value


def checked_rate(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} must be a positive number of frames a second: {value!r}")
    if not 1 / MAX_RATE <= value <= MAX_RATE:  # type: ignore[operator]
        raise ValueError(
            f"{name} = {value} is outside the limits of {1 / MAX_RATE:f} and {MAX_RATE:,} "
            "frames a second"
        )
    return float(value)


def checked_seconds(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value <= MAX_SECONDS:  # type: ignore[operator]
        raise ValueError(f"{name} must be a number of seconds, 0 to {MAX_SECONDS:,}: {value!r}")
    return float(value)


def checked_pixel_range(min_pixels: object, max_pixels: object) -> tuple[int | None, int | None]:
    """Validate both bounds. `max_pixels` has no limit, since a large one just shrinks nothing."""
    low, high = checked_count("min_pixels", min_pixels), checked_count("max_pixels", max_pixels)
    if low is not None and high is not None and low > high:
        raise ValueError(f"min_pixels = {low} is above max_pixels = {high}")
    if low is not None and low > MAX_PIXELS:
        raise ValueError(f"min_pixels = {low} is over the limit of {MAX_PIXELS:,} pixels")
    return low, high
