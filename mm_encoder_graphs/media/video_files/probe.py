"""Count a video's frames and find its rate from its packets, since headers often lack both."""

from __future__ import annotations

import math
import os
from collections import Counter
from threading import Event
from typing import Any, BinaryIO, NamedTuple

from ..content_warnings import Warn
from ..formats import identify
from ..sampling import Timing, timing_of
from .container import alpha_decoder, opened_video, packets, video_streams
from .seek_index import SeekIndex
from .transport import is_clean_join

# These containers state their duration. A file that ends more than `_SLACK_SECONDS` and two frames
# before it was cut short.
_CONTAINERS_WITH_DURATION = ("mov", "matroska", "avi")
_SLACK_SECONDS = 0.25
# These containers may be joined with `cat`, after which the clock may restart at any value.
_JOINABLE = ("mpegts", "mpeg")
_MAX_PAUSE_SECONDS = 3600
# At a join, FFmpeg marks one of this many packets before the new key frame as corrupt.
_JOIN_PACKETS = 3
_PADDING_BYTES = 1 << 20


class Probe(NamedTuple):
    total: int  # frames
    rate: float  # mean frames a second
    # For each join, the number of its first packet and the ticks to add from that packet on.
    shifts: dict[int, int]
    seek_index: SeekIndex
    times: list[float]  # of the frames that have one, ascending
    last_frame_seconds: float
    pixel_aspect: float  # a pixel's width over its height

    def timing(self, decoded: int) -> Timing:
        """The timing of the frames that can be decoded. Any others are taken to be the first."""
        if not decoded <= self.total == len(self.times):
            return timing_of(decoded, self.rate, None, 0)
        times = [time - self.times[-decoded] for time in self.times[-decoded:]]
        return timing_of(decoded, self.rate, times, times[-1] + self.last_frame_seconds)


class _Timeline:
    """Tracks frame count, times, joins and damage over the video packets, in file order."""

    def __init__(self, file: BinaryIO, stream: Any, is_joinable: bool, warn: Warn) -> None:
        self._file = file
        self.total = 0
        self.ticks: list[int] = []
        self.first, self.last = math.inf, -math.inf
        self.shifts: dict[int, int] = {}
        self.seek_index = SeekIndex(stream.codec_context)
        if alpha_decoder(stream):
            self.seek_index.disable()
        self._is_joinable = is_joinable
        self._warn = warn
        self._tick_seconds = float(stream.time_base)
        self.stated_rate = float(stream.average_rate or stream.guessed_rate or 24)
        self._frame_ticks = round(1 / (self.stated_rate * self._tick_seconds))
        self.last_frame_ticks = self._frame_ticks
        # An older FFmpeg gives an MP4's last packet no duration, but the stream's own is exact.
        self._stated_ticks = (stream.duration or 0) if "mov" in stream.container.format.name else 0
        self._number = -1
        self._shift = 0
        self._last_dts = None
        self._corrupt_frame: int | None = None
        self._corrupt_position: int | None = None

    def add(self, packet: Any, ticks: int | None) -> None:
        self._number += 1
        if not packet.size or packet.is_discard:
            return
        if self._is_joinable:
            self._follow_joins(packet, ticks)
        if packet.is_corrupt and self._corrupt_frame is None:
            self._corrupt_frame, self._corrupt_position = self.total, packet.pos
        if self._corrupt_frame is not None and (
            not self._is_joinable or self.total - self._corrupt_frame >= _JOIN_PACKETS
        ):
            self.refuse_damage()
        self.total += 1
        self.seek_index.add(self._number, packet)
        if ticks is not None:
            ticks += self._shift
            self.ticks.append(ticks)
            if ticks >= self.last:
                rest = self._stated_ticks - (ticks - self.ticks[0])
                self.last_frame_ticks = packet.duration or max(rest, 0) or self._frame_ticks
            self.first, self.last = min(self.first, ticks), max(self.last, ticks)

    def refuse_damage(self) -> None:
        if self._corrupt_frame is not None:
            raise ValueError(f"the video is damaged or cut short at frame {self._corrupt_frame}")

    def _follow_joins(self, packet: Any, ticks: int | None) -> None:
        dts, previous_dts = packet.dts, self._last_dts
        self._last_dts = previous_dts if dts is None else dts
        if not packet.is_keyframe or dts is None or previous_dts is None or ticks is None:
            return
        is_break = self._corrupt_frame is not None
        if is_break and not is_clean_join(self._file, self._corrupt_position, packet.pos):
            return  # it is damage, unless the next key frame is a join
        self._corrupt_frame = None
        pause = (dts - previous_dts - self._frame_ticks) * self._tick_seconds
        if dts <= previous_dts or pause > _MAX_PAUSE_SECONDS:
            self._shift = self.shifts[self._number] = int(self.last) + self._frame_ticks - ticks
            self.seek_index.disable()
        elif is_break and pause > self._frame_ticks * self._tick_seconds / 2:
            self._warn(f"{pause:.2f} s are missing before frame {self.total}, at a break or a join")


def probe_video(file: BinaryIO, stop: Event, warn: Warn) -> Probe:
    demuxer = identify(file).name
    ends, counts = dict[int, int](), Counter[int]()
    size = file.seek(0, os.SEEK_END)
    position, unread = 0, 0
    with opened_video(file) as (container, stream):
        is_joinable = demuxer in _JOINABLE
        timeline = _Timeline(file, stream, is_joinable, warn)
        for packet in packets(container, stop):
            index = packet.stream_index
            ticks = packet.dts if packet.pts is None else packet.pts
            if ticks is not None:
                counts[index] += 1
                ends[index] = max(ends.get(index, 0), ticks + (packet.duration or 0))
            if packet.stream is stream:
                timeline.add(packet, ticks)
            if is_joinable and packet.pos is not None:
                unread = max(unread, packet.pos - position)
                position = max(position, packet.pos + packet.size)
        timeline.refuse_damage()
        total, rate = timeline.total, timeline.stated_rate
        if timeline.last > timeline.first:
            measured = float((total - 1) / ((timeline.last - timeline.first) * stream.time_base))
            # Prefer the stated rate if the two agree, since timestamps are rounded.
            rate = rate if math.isclose(rate, measured, rel_tol=0.02) else measured
        end = max((float(t * container.streams[i].time_base) for i, t in ends.items()), default=0)
        duration = (container.duration or 0) / 1e6
        tick_seconds, pixel_aspect = float(stream.time_base), float(stream.sample_aspect_ratio or 1)
        areas = [_area(each) for each in video_streams(container) if counts[each.index] > 1]
        # A smaller stream or a single frame is a preview, unless it may be a joined file's.
        rivals = sum(is_joinable or area >= _area(stream) for area in areas)
    if demuxer in _CONTAINERS_WITH_DURATION and end < duration - _SLACK_SECONDS - 2 / rate:
        raise ValueError(f"the video is cut short: it ends at {end:.1f} s of {duration:.1f} s")
    if rivals > 1:
        raise ValueError(f"it has {rivals} video streams; copy each into a file of its own")
    # PyAV drops the packets of a stream that begins late in the file.
    if is_joinable and (unread := max(unread, size - position)) > max(size // 20, _PADDING_BYTES):
        raise ValueError(f"another stream takes over in {unread / size:.0%} of it; split it there")
    times = [ticks * tick_seconds for ticks in sorted(timeline.ticks)]
    held = timeline.last_frame_ticks * tick_seconds
    return Probe(total, rate, timeline.shifts, timeline.seek_index, times, held, pixel_aspect)


def _area(stream: Any) -> int:
    return stream.width * stream.height if stream.codec_context else 0
