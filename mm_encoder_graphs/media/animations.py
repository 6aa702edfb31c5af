"""Read an animated GIF, PNG, WebP or AVIF as a video, with the frames that Pillow composes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from threading import Event
from typing import Any, BinaryIO

from torch import Tensor

from .content_warnings import Warn
from .images import load_image
from .limits import check_picture_size
from .picture_files import decoding, open_picture
from .prepared import Prepared
from .resizing import Resizer
from .sampling import Sampling, timing_of

# Browsers show a frame for 100 ms if it asks for this long or less.
_TOO_SHORT_MS, _DEFAULT_MS = 10, 100


def read_animation(
    file: BinaryIO, resizer: Resizer, sampling: Sampling, warn: Warn, stop: Event
) -> Prepared:
    delays = [frame.info.get("duration", 0) for frame in _frames(file, stop)]
    ends = accumulate((ms if ms > _TOO_SHORT_MS else _DEFAULT_MS for ms in delays), initial=0)
    *times, duration = (ms / 1000 for ms in ends)
    timing = timing_of(len(times), len(times) / duration, times, duration)
    samples = sampling.samples(resizer.processor, timing)
    timestamps = [time for index in samples for time in (times[index], *samples[index])]

    def pictures() -> Iterator[Tensor]:
        for index, frame in enumerate(_frames(file, stop)):
            if index in samples:
                yield from [load_image(frame.copy(), warn)] * (1 + len(samples[index]))

    return resizer.video(pictures(), len(timestamps), warn).with_timestamps(timestamps, duration)


def _frames(file: BinaryIO, stop: Event) -> Iterator[Any]:
    """Yield one image, at each frame in turn. Some formats give the delay only on loading."""
    image: Any = open_picture(file)
    with decoding():
        count = image.n_frames
    # A PNG may begin with a picture for programs that show no animations.
    for index in range(int(getattr(image, "default_image", False)), count):
        if stop.is_set():
            raise InterruptedError("stopped")
        check_picture_size(image.height, image.width)
        with decoding():
            image.seek(index)
            image.load()
        yield image
