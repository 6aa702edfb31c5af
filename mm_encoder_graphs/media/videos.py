"""Sample and resize one video: a file, an animated picture, or frames that are already decoded."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate
from threading import Event
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..output import Origin
from .images import Array, ImageInput, channels_last, load_image, view_as_rgb
from .limits import check_picture_size
from .picture_files import decoding, is_animation, open_picture
from .prepared import Prepared
from .resizing import Resizer
from .sampling import Sampling, Timing, timing_of
from .seeking import CannotSeek, decode_by_seeking
from .sources import FileInput, Warn, frames_of_url, is_file, opened
from .video_files import FrameConverter, alpha_decoder, opened_video, packets
from .video_probe import Probe, probe_video

VideoInput = FileInput | Array | Sequence[ImageInput]
# Takes the indices of the samples, and yields each index with its frame's time, if it has one, and
# its RGB pixels. It ends only when the rest of the file has been checked.
Pictures = Callable[[list[int], Warn], Generator[tuple[int, float | None, Tensor], None, None]]

# Browsers show an animation's frame for 100 ms if it asks for 10 ms or less.
_TOO_SHORT_MS, _DEFAULT_MS = 10, 100


class _Miscounted(Exception):
    """The decoder gave another number of frames than expected. That number is the argument."""


def load_video(
    video: Any, rate: float | None, resizer: Resizer, sampling: Sampling, warn: Warn
) -> Prepared:
    """`rate` is the frame rate of decoded frames; None for a file."""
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
        frames = channels_last(video, is_video=True)
        return _from_frames(frames, view_as_rgb, rate, resizer, sampling, warn)
    if isinstance(video, Sequence):
        return _from_frames(video, load_image, rate, resizer, sampling, warn)
    raise ValueError(
        "expected a video's path, bytes or file object, a list of pictures or a uint8 array, "
        f"not {type(video).__name__}"
    )


def read_clip(
    file: BinaryIO, resizer: Resizer, sampling: Sampling, warn: Warn, stop: Event
) -> Prepared:
    """Read a video file or an animation. Setting `stop` raises InterruptedError within a frame."""
    sample = partial(_sample, resizer, sampling, warn)
    if is_animation(file):
        return sample(*_animation(file, stop))
    probe = probe_video(file, stop, warn)

    def sample_with(decode: Callable[[list[int]], Any], total: int) -> Prepared:
        if not total:
            raise ValueError("the video has no frames that can be decoded")
        return sample(probe.timing(total), partial(_converted, decode, probe.pixel_aspect))

    with suppress(CannotSeek):
        return sample_with(partial(decode_by_seeking, file, probe.key_frames, stop), probe.total)
    total = probe.total
    for _ in range(2):
        try:
            return sample_with(partial(_decode_in_full, file, probe, total, stop), total)
        except _Miscounted as counted:
            # Retry with the true count. It differs from the number of packets when, for example, a
            # recording starts between key frames.
            [total] = counted.args
    raise ValueError("the video changed while it was read")


def _sample(
    resizer: Resizer, sampling: Sampling, warn: Warn, timing: Timing, pictures: Pictures
) -> Prepared:
    samples = sampling.samples(resizer.processor, timing)
    count = len(samples) + sum(map(len, samples.values()))
    times, messages = list[float](), list[str]()

    def repeated(decoded: Iterator[tuple[int, float | None, Tensor]]) -> Iterator[Tensor]:
        start = None
        for index, time, picture in decoded:
            start = start if times else time  # every sampler begins at time zero
            times.append(index / timing.rate if start is None or time is None else time - start)
            times.extend(samples[index])
            yield from [picture] * (1 + len(samples[index]))

    with closing(pictures(list(samples), messages.append)) as decoded:
        frames, grid = resizer.video(repeated(decoded), count, messages.append)
    for message in dict.fromkeys(messages):  # deferred, so that a retry does not repeat them
        warn(message)
    # Sort, because frames arrive in display order but AVI stores only decoding times.
    return Prepared(frames, grid, _timed(sorted(times), timing.duration))


def _timed(timestamps: list[float], duration: float) -> Origin:
    return Origin("video", torch.tensor(timestamps, dtype=torch.float64, device="cpu"), duration)


def _converted(
    decode: Callable[[list[int]], Any], pixel_aspect: float, indices: list[int], warn: Warn
) -> Generator[tuple[int, float | None, Tensor], None, None]:
    converter = FrameConverter(pixel_aspect)
    with closing(decode(indices)) as frames:
        for index, frame in frames:
            yield index, frame.time, converter.upright_rgb(frame, warn)


def _decode_in_full(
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


def _animation(file: BinaryIO, stop: Event) -> tuple[Timing, Pictures]:
    """An animated GIF, PNG, WebP or AVIF, with the frames that Pillow composes."""

    def each_frame() -> Iterator[Any]:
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
                image.load()  # some formats give the delay only now
            yield image

    delays = [frame.info.get("duration", 0) for frame in each_frame()]
    ends = accumulate((ms if ms > _TOO_SHORT_MS else _DEFAULT_MS for ms in delays), initial=0)
    *times, duration = (ms / 1000 for ms in ends)

    def pictures(indices: list[int], warn: Warn) -> Generator[Any, None, None]:
        wanted = set(indices)
        for index, frame in enumerate(each_frame()):
            if index in wanted:
                yield index, times[index], load_image(frame.copy(), warn)

    return timing_of(len(times), len(times) / duration, times, duration), pictures


def _from_frames(
    video: Any,
    to_rgb: Callable[[Any, Warn], Tensor],
    rate: float | None,
    resizer: Resizer,
    sampling: Sampling,
    warn: Warn,
) -> Prepared:
    indices = sampling.indices_of_decoded(resizer.processor, len(video), rate)
    messages = list[str]()

    def pictures() -> Iterator[Tensor]:
        for index in indices:
            try:
                yield to_rgb(video[index], messages.append)
            except ValueError as error:
                raise ValueError(f"frame {index}: {error}") from None

    frames, grid = resizer.video(pictures(), len(indices), warn)
    if messages:
        warn(f"{len(messages)} of its frames lose content; of the first, {messages[0]}")
    if rate is None:
        return Prepared(frames, grid, Origin("video"))
    return Prepared(frames, grid, _timed([index / rate for index in indices], len(video) / rate))
