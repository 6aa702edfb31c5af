"""Decode only from the key frame before each sample, and check every frame against the index.

Packets in between are read and dropped. A container's own seek would save that read, but lands on
the wrong packet in containers without an index.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Generator, Iterator
from threading import Event
from typing import Any, BinaryIO

from .container import UndecodableVideo, opened_video, packets
from .seek_index import CODECS_THAT_KEEP_HEADERS, CannotSeek, SeekIndex, SeekPoint

# If a container has invented its timestamps, that shows within this many frames of a key frame.
_CHECKED_FRAMES = 2
_I_FRAME = 1


def seek_frames(
    file: BinaryIO, index: SeekIndex, stop: Event, indices: list[int]
) -> Generator[tuple[int, Any], None, None]:
    times, targets = index.plan(indices)
    wanted = set(indices)
    try:
        with opened_video(file) as (container, stream):
            decoder = _Decoder(stream.codec_context, packets(container, stop, stream), times)
            for target, seek_point in targets:
                if seek_point is not None and seek_point.packet > decoder.packets_read:
                    decoder.jump(seek_point)
                frame = decoder.advance_to(target)
                if target in wanted:
                    yield target, frame
            decoder.finish()
    except UndecodableVideo:
        raise CannotSeek from None  # the jump may be to blame, and a full decode will tell


class _Decoder:
    def __init__(self, context: Any, source: Iterator[Any], times: list[int]) -> None:
        self._context, self._packets, self._times = context, source, times
        self.packets_read = self._start_index = self._next_index = 0
        self._frames = self._decode()

    def jump(self, seek_point: SeekPoint) -> None:
        while self._next_index < min(self._start_index + _CHECKED_FRAMES, len(self._times)):
            self.advance_to(self._next_index)
        if seek_point.packet <= self.packets_read:
            return
        context = self._context
        context.flush_buffers()
        context.skip_frame = "ALL"
        keeps_headers = context.name in CODECS_THAT_KEEP_HEADERS
        while self.packets_read < seek_point.packet:
            packet = next(self._packets, None)
            self.packets_read += 1
            if packet is None:
                raise CannotSeek
            if keeps_headers and packet.is_keyframe:
                packet.decode()
        context.skip_frame = "DEFAULT"
        context.flush_buffers()
        self._start_index = self._next_index = bisect_left(self._times, seek_point.pts)
        self._frames = self._decode()

    def advance_to(self, target: int) -> Any:
        for frame in self._frames:
            if frame.pts is None:
                raise CannotSeek
            is_seek_point = self._start_index > 0 and self._next_index == self._start_index
            if is_seek_point and frame.pts < self._times[self._start_index]:
                continue  # in an open GOP, these refer to frames that were skipped
            if (
                self._next_index > target
                or frame.pts != self._times[self._next_index]
                or frame.is_corrupt
                or (is_seek_point and not (frame.key_frame and frame.pict_type == _I_FRAME))
                # H.264 may give each field a packet of its own.
                or (frame.interlaced_frame and self._context.name == "h264")
            ):
                raise CannotSeek
            self._next_index += 1
            if self._next_index == target + 1:
                return frame
        raise CannotSeek

    def finish(self) -> None:
        if next(self._frames, None) is not None:
            raise CannotSeek

    def _decode(self) -> Iterator[Any]:
        for packet in self._packets:
            self.packets_read += 1
            yield from packet.decode()
