"""Video files through PyAV: count the frames, sample them, and keep only the resized samples."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from threading import Event
from typing import Any, BinaryIO

from torch import Tensor

from ..content_warnings import Warn
from ..prepared import Prepared
from ..resizing import Resizer
from ..sampling import Sampling
from .container import alpha_decoder, opened_video, packets
from .frames import FrameConverter
from .probe import Probe, probe_video
from .seek_index import CannotSeek
from .seeking import seek_frames

# Takes the indices of the sampled frames, and yields (index, frame) for each.
Decode = Callable[[list[int]], Generator[tuple[int, Any], None, None]]


class _Miscounted(Exception):
    """The decoder gave `total` frames, which differs from the number expected."""

    def __init__(self, total: int) -> None:
        super().__init__(total)
        self.total = total


def read_video(
    file: BinaryIO, resizer: Resizer, sampling: Sampling, warn: Warn, stop: Event | None = None
) -> Prepared:
    """Sample and resize a video file. Setting `stop` raises InterruptedError within one frame."""
    stop = stop or Event()
    probe = probe_video(file, stop, warn)
    sample = partial(_sample, resizer, sampling, probe, warn)
    with suppress(CannotSeek):
        return sample(probe.total, partial(seek_frames, file, probe.seek_index, stop))
    total = probe.total
    for _ in range(2):
        try:
            return sample(total, partial(_decode_all, file, probe, total, stop))
        except _Miscounted as counted:
            # Retry with the true count. It differs from the number of packets when, for example, a
            # recording starts between key frames.
            total = counted.total
    raise ValueError("the video changed while it was read")


def _sample(
    resizer: Resizer, sampling: Sampling, probe: Probe, warn: Warn, total: int, decode: Decode
) -> Prepared:
    if not total:
        raise ValueError("the video has no frames that can be decoded")
    timing, converter = probe.timing(total), FrameConverter(probe.pixel_aspect)
    samples = sampling.samples(resizer.processor, timing)
    count = len(samples) + sum(map(len, samples.values()))
    times, messages = list[float](), list[str]()

    def pictures(frames: Iterator[tuple[int, Any]]) -> Iterator[Tensor]:
        start = None
        for index, frame in frames:
            start = start if times else frame.time  # every sampler begins at time zero
            is_timed = start is not None and frame.time is not None
            times.append(frame.time - start if is_timed else index / timing.rate)
            times.extend(samples[index])
            yield from [converter.upright_rgb(frame, messages.append)] * (1 + len(samples[index]))

    with closing(decode(list(samples))) as frames:
        prepared = resizer.video(pictures(frames), count, messages.append)
    for message in dict.fromkeys(messages):  # deferred, so that a retry does not repeat them
        warn(message)
    # Sort, because frames arrive in display order but AVI stores only decoding times.
    return prepared.with_timestamps(sorted(times), timing.duration)


def _decode_all(
    file: BinaryIO, probe: Probe, total: int, stop: Event, indices: list[int]
) -> Generator[tuple[int, Any], None, None]:
    wanted = set(indices)
    count, shift = 0, 0
    with opened_video(file) as (container, stream):
        decoder = alpha_decoder(stream) or stream
        for number, packet in enumerate(packets(container, stop, stream)):
            if (shift := probe.shifts.get(number, shift)) and packet.pts is not None:
                packet.pts += shift
            for frame in decoder.decode(packet):
                if frame.is_corrupt:
                    raise ValueError(f"the video is damaged at frame {count}")
                if count in wanted:
                    yield count, frame
                count += 1
    if count != total:
        raise _Miscounted(count)
