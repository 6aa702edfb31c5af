"""Video files through PyAV: count the frames, sample them, and keep only the resized samples."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import dataclass
from itertools import chain
from threading import Event
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from .formats import NotMediaError, identify
from .limits import MAX_PIXELS, check_picture_size
from .prepared import Prepared
from .preprocess import Preprocessor

# These containers state their length, so a file that ends this much sooner was cut short.
_STATE_THEIR_LENGTH = ("mov", "matroska", "avi")
_SLACK_SECONDS = 0.25


@dataclass(frozen=True)
class Sampling:
    """What is left as None is the checkpoint's."""

    fps: float | None = None
    max_frames: int | None = None

    def indices(self, processor: Any, total: int, rate: float) -> list[int]:
        """Which of `total` frames, at `rate` a second, a transformers video processor keeps."""
        from transformers.video_utils import VideoMetadata

        most, pair = self.max_frames or processor.max_frames, processor.temporal_patch_size
        if min(total, most) < pair:
            return list(range(min(total, most)))  # the processors refuse so few
        # Qwen3-VL's processor reads max_frames from itself only, and other threads share it.
        sampler = copy(processor)
        sampler.max_frames = most
        if self.fps is not None:
            sampler.fps, sampler.num_frames = self.fps, None
        elif not processor.do_sample_frames:
            sampler.fps = sampler.num_frames = None
        if sampler.fps is None or sampler.num_frames is not None:
            wanted = min(sampler.num_frames or total, most)
            if wanted >= total:
                return list(range(total))
            sampler.fps, sampler.num_frames = None, max(pair, wanted - wanted % pair)
        chosen = sampler.sample_frames(VideoMetadata(total, rate)).tolist()
        # Qwen2-VL's steps in floats, which can add an index past the end.
        return [index for index in chosen if index < total][:most]


class _Miscounted(Exception):
    """The decoder gave another number of frames than there are packets."""

    def __init__(self, total: int) -> None:
        super().__init__(total)
        self.total = total


def read_video(
    file: BinaryIO, preprocessor: Preprocessor, sampling: Sampling, stop: Event | None = None
) -> Prepared:
    """Setting `stop` ends the work within one frame, with InterruptedError."""
    stop = stop or Event()
    total, rate = _survey(file, stop)
    try:
        return _sample(file, preprocessor, sampling, total, rate, stop)
    except _Miscounted as counted:
        # As when a recording starts between key frames. Now the number is known.
        total = counted.total
    try:
        return _sample(file, preprocessor, sampling, total, rate, stop)
    except _Miscounted:
        raise ValueError("the video changed while it was read") from None


@contextmanager
def _opened(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """The container and its video stream."""
    try:
        import av
    except ImportError:
        raise ValueError("video files need PyAV: pip install av, or the video extra") from None
    # With the demuxer named and no protocol allowed, FFmpeg can read nothing but this file.
    options = {"protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
    demuxer = identify(file).name
    try:
        with av.open(file, "r", demuxer, options, metadata_errors="replace") as container:
            cover = av.stream.Disposition.attached_pic
            streams = [s for s in container.streams.video if not s.disposition & cover]
            if not streams:
                raise NotMediaError("the file has no video stream")
            best = container.streams.best("video")
            stream = best if best in streams else streams[0]
            if stream.codec_context is None:
                raise ValueError("the installed PyAV has no decoder for this video")
            if stream.width and stream.height:
                check_picture_size(stream.height, stream.width)
            yield container, stream
    except av.FFmpegError as error:
        raise ValueError(f"the video is damaged or cut short ({error.strerror})") from None


def _survey(file: BinaryIO, stop: Event) -> tuple[int, float]:
    """The number of frames and their mean rate. Headers often lack both; nothing is decoded."""
    demuxer = identify(file).name
    total, first, last, end = 0, math.inf, -math.inf, 0.0
    with _opened(file) as (container, stream):
        for packet in _until(stop, container.demux()):
            ticks = packet.dts if packet.pts is None else packet.pts
            if ticks is not None:
                end = max(end, float((ticks + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not stream or not packet.size or packet.is_discard:
                continue
            if packet.is_corrupt:
                raise ValueError(f"the video is damaged or cut short at frame {total}")
            total += 1
            if ticks is not None:
                first, last = min(first, ticks), max(last, ticks)
        rate = float(stream.average_rate or stream.guessed_rate or 24)
        if last > first:
            measured = float((total - 1) / ((last - first) * stream.time_base))
            # The stated rate is exact where it is true. Timestamps are rounded.
            rate = rate if math.isclose(rate, measured, rel_tol=0.02) else measured
        stated = (container.duration or 0) / 1e6
    if demuxer in _STATE_THEIR_LENGTH and end < stated - _SLACK_SECONDS - 2 / rate:
        raise ValueError(f"the video is cut short: it ends at {end:.1f} s of {stated:.1f} s")
    return total, rate


def _sample(
    file: BinaryIO,
    preprocessor: Preprocessor,
    sampling: Sampling,
    total: int,
    rate: float,
    stop: Event,
) -> Prepared:
    if not total:
        raise ValueError("the video has no frames that can be decoded")
    indices = sampling.indices(preprocessor.video_processor, total, rate)
    wanted, times = set(indices), list[float]()

    def pictures() -> Any:
        count, start = 0, None
        with _opened(file) as (container, stream):
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            for frame in _until(stop, container.decode(stream)):
                if frame.is_corrupt:
                    raise ValueError(f"the video is damaged at frame {count}")
                start = frame.time if count == 0 else start
                if count in wanted:
                    is_timed = start is not None and frame.time is not None
                    times.append(frame.time - start if is_timed else count / rate)
                    yield _upright(frame)
                count += 1
        if count != total:
            raise _Miscounted(count)

    with closing(pictures()) as frames:
        first = next(frames)
        prepared = preprocessor.prepare_frames(
            chain([first], frames), len(indices), *first.shape[:2]
        )
    # Frames come out in the order they are shown, but AVI has only the times of decoding.
    return prepared.timed(sorted(times), total / rate)


def _upright(frame: Any) -> Tensor:
    """RGB, turned and mirrored as a player would show it."""
    check_picture_size(frame.height, frame.width)
    picture = frame.to_ndarray(format="rgb24")
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None:
        # The stored pixel (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            picture, a, d = picture.swapaxes(0, 1), c, b
        picture = picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return torch.from_numpy(np.require(picture, requirements=["C", "W"]))


def _until(stop: Event, items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        if stop.is_set():
            raise InterruptedError("stopped")
        yield item
