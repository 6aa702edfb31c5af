"""Load one video, given as a file, a list of pictures or an array of frames."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from threading import Event
from typing import Any, BinaryIO

from torch import Tensor

from .animations import read_animation
from .arrays import Array, frames_view
from .content_warnings import Warn
from .images import ImageInput, load_image, view_as_rgb
from .picture_files import is_animation
from .prepared import Prepared
from .resizing import Resizer
from .sampling import Sampling
from .sources import FileInput, frames_of_url, is_file, opened
from .video_files import read_video

VideoInput = FileInput | Array | Sequence[ImageInput]


def load_video(
    video: Any, rate: float | None, resizer: Resizer, sampling: Sampling, warn: Warn
) -> Prepared:
    """Sample and resize a video. `rate` is the frame rate of decoded frames; None for a file."""
    video = frames_of_url(video) or video
    if is_file(video):
        if rate is not None:
            raise ValueError(
                "a file has its own frame_rate; sample it with fps, and in a list of frame "
                "rates give it None"
            )
        with opened(video) as file:
            return read_clip(file, resizer, sampling, warn, Event())
    if isinstance(video, Array):
        return _from_frames(frames_view(video), view_as_rgb, rate, resizer, sampling, warn)
    if isinstance(video, Sequence):
        return _from_frames(video, load_image, rate, resizer, sampling, warn)
    raise ValueError(
        "expected a video's path, bytes or file object, a list of pictures or a uint8 array, "
        f"not {type(video).__name__}"
    )


def read_clip(
    file: BinaryIO, resizer: Resizer, sampling: Sampling, warn: Warn, stop: Event
) -> Prepared:
    """Sample and resize a video file or an animation. Setting `stop` raises InterruptedError."""
    read = read_animation if is_animation(file) else read_video
    return read(file, resizer, sampling, warn, stop)


def _from_frames(
    frames: Any,
    to_rgb: Callable[[Any, Warn], Tensor],
    rate: float | None,
    resizer: Resizer,
    sampling: Sampling,
    warn: Warn,
) -> Prepared:
    indices = sampling.indices_of_decoded(resizer.processor, len(frames), rate)
    messages = list[str]()

    def pictures() -> Iterator[Tensor]:
        for index in indices:
            try:
                yield to_rgb(frames[index], messages.append)
            except ValueError as error:
                raise ValueError(f"frame {index}: {error}") from None

    prepared = resizer.video(pictures(), len(indices), warn)
    if messages:
        warn(f"{len(messages)} of its frames lose content; of the first, {messages[0]}")
    if rate is None:
        return prepared
    return prepared.with_timestamps((index / rate for index in indices), len(frames) / rate)
