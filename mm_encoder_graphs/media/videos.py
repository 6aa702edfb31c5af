"""Sample and resize one video. Where it is safe, only what the samples need is decoded."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate, chain
from threading import Event
from typing import Any, BinaryIO

from torch import Tensor

from .decoded_videos import from_frames
from .images import Array, ImageInput, channels_last, load_image, view_as_rgb
from .key_frames import CannotSeek
from .limits import check_picture_size
from .parallel import Job, in_parallel, thread_count
from .picture_files import decoding, is_animation, open_picture
from .prepared import Prepared, timed_video
from .resizing import ResizedVideo, Resizer
from .sampling import Sampling, Timeline
from .seeking import decode_by_seeking
from .sources import FileInput, Warn, frames_of_url, is_file, opened
from .video_decoder import VideoDecoder
from .video_files import FrameConverter, opened_video, packets
from .video_probe import Probe, probe_video, probe_window

VideoInput = FileInput | Array | Sequence[ImageInput]
# Takes the indices of the samples, and whether they are those of the video's end. Yields each index
# with its frame's time, if it has one, and its RGB pixels. It ends only when the rest of the file
# has been checked.
Decoded = Generator[tuple[int, float | None, Tensor], None, None]
Pictures = Callable[[list[int], bool, Warn], Decoded]
Sample = Callable[[Timeline, Pictures], Prepared]

# Browsers show an animation's frame for 100 ms if it asks for 10 ms or less.
_TOO_SHORT_MS, _DEFAULT_MS = 10, 100


class _Miscounted(Exception):
    """The decoder gave another number of frames than expected. The argument has their times."""


class _OutOfOrder(Exception):
    """Frames were held back for the decoder's threads, and that may have changed their order."""


def load_video(
    video: Any, rate: float | None, resizer: Resizer, sampling: Sampling, warn: Warn, stop: Event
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
            return read_clip(file, resizer, sampling, warn, stop)
    if isinstance(video, Array):
        frames = channels_last(video, is_video=True)
        return from_frames(frames, view_as_rgb, rate, resizer, sampling, warn, stop)
    if isinstance(video, Sequence):
        return from_frames(video, load_image, rate, resizer, sampling, warn, stop)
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
    if sampling.window:
        with suppress(CannotSeek):
            return _by_seeking(sample, file, probe_window(file, stop, warn, sampling.window), stop)
    probe = probe_video(file, stop, warn)
    with suppress(CannotSeek):
        return _by_seeking(sample, file, probe, stop)
    return _in_full(sample, file, probe, stop)


def _by_seeking(sample: Sample, file: BinaryIO, probe: Probe, stop: Event) -> Prepared:
    if not probe.total:
        raise CannotSeek

    def pictures(indices: list[int], to_the_end: bool, warn: Warn) -> Decoded:
        checks_the_end = to_the_end and probe.reaches_the_end
        frames = decode_by_seeking(file, probe.key_frames, stop, indices, checks_the_end)
        return _converted(frames, probe.pixel_aspect, warn)

    return sample(probe.timeline(), pictures)


def _in_full(sample: Sample, file: BinaryIO, probe: Probe, stop: Event) -> Prepared:
    timeline, threads = probe.timeline(), thread_count()

    def pictures(indices: list[int], _: bool, warn: Warn) -> Decoded:
        frames = _decode_in_full(file, probe, timeline.total, stop, threads, indices)
        return _converted(frames, probe.pixel_aspect, warn)

    for _ in range(3):
        if not timeline.total:
            raise ValueError("the video has no frames that can be decoded")
        try:
            return sample(timeline, pictures)
        except _OutOfOrder:
            threads = 1
        except _Miscounted as counted:
            # Not every packet is a frame, as when a recording starts between key frames. But on
            # several threads PyAV may also have swallowed an error, and dropped the later frames.
            if threads == 1:
                timeline = probe.timeline_of_frames(*counted.args)
            threads = 1
    raise ValueError("the video changed while it was read")


def _sample(
    resizer: Resizer, sampling: Sampling, warn: Warn, whole: Timeline, pictures: Pictures
) -> Prepared:
    window = whole.window(*sampling.window) if sampling.window else None
    first, timeline = (window.first, window.timeline) if window else (0, whole)
    samples = sampling.samples(resizer.processor, timeline)
    count = len(samples) + sum(map(len, samples.values()))
    times, messages = list[float](), list[str]()

    def jobs(video: ResizedVideo, decoded: Iterable[Any], zero: Any) -> Iterator[Job[None]]:
        for index, time, picture in decoded:
            repeats = samples[index - first]
            yield partial(video.write, len(times), picture, 1 + len(repeats))
            if window:
                times.append(window.times[index - first])
            else:
                times.append(index / timeline.rate if zero is None or time is None else time - zero)
            times.extend(times[0] + repeat for repeat in repeats)

    indices, to_the_end = [first + each for each in samples], first + timeline.total == whole.total
    with closing(pictures(indices, to_the_end, messages.append)) as decoded:
        _, zero, picture = head = next(decoded)  # every sampler begins with the first frame
        video = resizer.video(picture, count, messages.append)
        list(in_parallel(jobs(video, chain([head], decoded), zero), video.threads))
    for message in dict.fromkeys(messages):  # deferred, so that a retry does not repeat them
        warn(message)
    # Sort, because frames arrive in display order but AVI stores only decoding times.
    return video.prepared(timed_video(sorted(times), timeline.duration))


def _converted(
    frames: Generator[tuple[int, Any], None, None], pixel_aspect: float, warn: Warn
) -> Decoded:
    converter = FrameConverter(pixel_aspect)
    with closing(frames):
        for index, frame in frames:
            yield index, frame.time, converter.upright_rgb(frame, warn)


def _decode_in_full(
    file: BinaryIO, probe: Probe, total: int, stop: Event, threads: int, indices: list[int]
) -> Generator[tuple[int, Any], None, None]:
    wanted, times, last_pts = set(indices), list[float | None](), -math.inf

    def shifted(source: Iterator[Any]) -> Iterator[Any]:
        shift = 0
        for number, packet in enumerate(source):
            if (shift := probe.shifts.get(number, shift)) and packet.pts is not None:
                packet.pts += shift
            yield packet

    with opened_video(file) as (container, stream):
        decoder = VideoDecoder(stream, threads)
        for frame in decoder.frames(shifted(packets(container, stop, stream))):
            if decoder.extra_delay and (frame.pts is None or frame.pts <= last_pts):
                raise _OutOfOrder
            if frame.is_corrupt:
                raise ValueError(f"the video is damaged at frame {len(times)}")
            if len(times) in wanted:
                yield len(times), frame
            times.append(frame.time)
            last_pts = frame.pts
    if len(times) != total:
        raise _Miscounted(times)


def _animation(file: BinaryIO, stop: Event) -> tuple[Timeline, Pictures]:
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

    def pictures(indices: list[int], _: bool, warn: Warn) -> Decoded:
        wanted = set(indices)
        for index, frame in zip(range(indices[-1] + 1), each_frame(), strict=False):
            if index in wanted:
                yield index, times[index], load_image(frame.copy(), warn)

    rate = len(times) / duration
    return Timeline(len(times), rate, rate, times, duration), pictures
