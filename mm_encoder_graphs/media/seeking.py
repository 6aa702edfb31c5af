"""Decode only the frames that a video's samples depend on, from the key frame before each.

The result must be that of a full decode, so each packet must be one frame, shown in the order of
the timestamps, even among those that are skipped. Wherever that is in doubt, `CannotSeek` is
raised, and the caller decodes the whole video.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator
from itertools import accumulate, chain
from threading import Event
from typing import Any, BinaryIO

from .key_frames import CannotSeek, KeyFrame, KeyFrames
from .parallel import thread_count
from .video_decoder import VideoDecoder
from .video_files import UndecodableVideo, opened_video, packets

_I_FRAME = 1
_FRAMES_WORTH_A_SEEK = 4


def decode_by_seeking(
    file: BinaryIO,
    key_frames: KeyFrames,
    stop: Event,
    indices: list[int],
    checks_the_end: bool,
) -> Generator[tuple[int, Any], None, None]:
    """Yield the index and the frame of each sample."""
    keys, in_file = key_frames.by_index(), key_frames.timestamps
    times, wanted, origin = sorted(in_file), set(indices), key_frames.origin
    # Only the decoder can tell that a file starts between key frames or was cut short, so the
    # first and last frames and the last packet are decoded too.
    targets = wanted | ({0} if origin is None else set())
    if checks_the_end:
        targets |= {len(times) - 1, bisect_left(times, in_file[-1])}
    # A frame may depend on one that is shown after it, and damage shows only as that one comes out.
    latest = dict(zip(in_file, accumulate(in_file, max), strict=True))
    spans = [(index, bisect_left(times, latest[times[index]])) for index in sorted(targets)]
    runs = _runs(spans, sorted({0, *keys}), len(times))
    skipped = key_frames.unreferenced() - {times[index] for index in targets}
    if origin is not None and runs[0].start not in keys:
        raise CannotSeek
    position = {pts: number for number, pts in enumerate(in_file)}
    try:
        with opened_video(file, key_frames.known_stream) as (_, stream):
            decoder = VideoDecoder(stream, thread_count())
            if origin is not None:  # this also gives the decoder the first packet's headers
                source = _up_to(origin, _packets_from(None, stream, decoder, stop))
                _next_frame(decoder.frames(source), origin, stream)
            for run in runs:
                # One packet more, which shows whether the container has hidden a reordering.
                end = min(max(position[times[index]] for index in run) + 1, len(in_file) - 1)
                key = None if origin is None and not run.start else keys[run.start]
                source = _up_to(in_file[end], _packets_from(key, stream, decoder, stop))
                frames = decoder.frames(each for each in source if each.pts not in skipped)
                frames = frames if key is None else _from_key_frame(key, frames)
                for index in (index for index in run if times[index] not in skipped):
                    frame = _next_frame(frames, times[index], stream)
                    if index in wanted:
                        yield index, frame
            if checks_the_end and next(frames, None) is not None:
                raise CannotSeek
    except UndecodableVideo:
        raise CannotSeek from None  # a seek may be to blame, and a full decode will tell


def _next_frame(frames: Iterator[Any], pts: int, stream: Any) -> Any:
    frame = next(frames, None)
    if frame is None or frame.pts != pts or frame.is_corrupt:
        raise CannotSeek
    if frame.interlaced_frame and stream.codec_context.name == "h264":
        raise CannotSeek  # each field may have a packet of its own
    return frame


def _runs(spans: list[tuple[int, int]], keys: list[int], total: int) -> list[range]:
    """Ranges that each begin at a key frame, and hold the spans' first to last indices."""
    runs = list[range]()
    for first, last in spans:
        start = keys[bisect_right(keys, first) - 1]
        # If a container has invented its timestamps, that shows in the frame after a key frame.
        end = min(max(last + 1, start + 2), total)
        if runs and start < runs[-1].stop + _FRAMES_WORTH_A_SEEK:
            start, end = runs[-1].start, max(end, runs.pop().stop)
        runs.append(range(start, end))
    return runs


def _up_to(last_pts: int, source: Iterator[Any]) -> Iterator[Any]:
    for packet in source:
        yield packet
        if packet.pts == last_pts:
            return


def _packets_from(
    key: KeyFrame | None, stream: Any, decoder: VideoDecoder, stop: Event
) -> Iterator[Any]:
    """The packets from a key frame on, or from the start of a file that has just been opened."""
    source = packets(stream.container, stop, stream)
    if key is None:
        return source
    stream.container.seek(key.seek_time, stream=stream)
    for landed in (packet for packet in source if packet.is_keyframe and packet.pts is not None):
        decoder.restart()
        if key.is_in(landed):
            return chain([landed], source)
        if landed.pts >= key.pts:
            break
        list(decoder.frames([landed]))  # a seek may land early, and MP4 gives new headers there
    raise CannotSeek


def _from_key_frame(key: KeyFrame, frames: Iterator[Any]) -> Iterator[Any]:
    # In an open GOP, the frames that are shown before the key frame refer to skipped ones.
    first = next((frame for frame in frames if frame.pts is None or frame.pts >= key.pts), None)
    if first is None or not first.key_frame or first.pict_type != _I_FRAME:
        raise CannotSeek  # the container's flag is false
    return chain([first], frames)
