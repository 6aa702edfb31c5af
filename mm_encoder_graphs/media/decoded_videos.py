"""Sample and resize a video that the caller gives as an array, or as a list of pictures."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from threading import Event
from typing import Any

from torch import Tensor

from ..output import Origin
from .images import Array
from .jobs import jobs_for
from .parallel import in_parallel
from .prepared import Prepared, timed_video
from .resizing import Resizer
from .sampling import Sampling, Timeline
from .sources import Warn


def from_frames(
    video: Any,
    to_rgb: Callable[[Any, Warn], Tensor],
    rate: float | None,
    resizer: Resizer,
    sampling: Sampling,
    warn: Warn,
    stop: Event,
) -> Prepared:
    if not len(video):
        raise ValueError("the video has no frames")
    first, total, window = 0, len(video), None
    if sampling.window:
        if rate is None:
            raise ValueError("start and end need the rate of the given frames; pass frame_rate")
        window = Timeline(total, rate, rate, None, 0).window(*sampling.window)
        first, total = window.first, window.timeline.total
    indices = [first + n for n in sampling.indices_of_decoded(resizer.processor, total, rate)]
    messages = list[tuple[int, str]]()

    def rgb(index: int, frame: Any) -> Tensor:
        if stop.is_set():
            raise InterruptedError("stopped")
        try:
            return to_rgb(frame, lambda message: messages.append((index, message)))
        except ValueError as error:
            raise ValueError(f"frame {index}: {error}") from None

    def write(position: int, frame: Any) -> None:
        resized.write(position + 1, rgb(indices[position + 1], frame))

    resized = resizer.video(picture := rgb(indices[0], video[indices[0]]), len(indices), warn)
    resized.write(0, picture)
    others: Iterable[Any] = (video[index] for index in indices[1:])
    if isinstance(video, list | tuple | Array):  # another sequence may decode each frame on demand
        others = list(others)
    list(in_parallel(jobs_for(others, write, resized.threads), resized.threads))
    if messages:
        warn(f"{len(messages)} of its frames lose content; of the first, {min(messages)[1]}")
    if rate is None:
        return resized.prepared(Origin("video"))
    times = [window.times[index - first] if window else index / rate for index in indices]
    return resized.prepared(timed_video(times, total / rate))
