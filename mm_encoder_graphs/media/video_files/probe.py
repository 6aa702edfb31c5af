"""Read a video's packets without decoding them. Headers often lack the frame count and the rate."""

from __future__ import annotations

import math
import os
from threading import Event
from typing import Any, BinaryIO, NamedTuple

from ..content_warnings import Warn
from ..formats import identify
from .container import opened_video, packets, video_streams
from .seek_index import SeekIndex
from .transport import is_clean_join

# These containers state their length, so a file that ends this much sooner was cut short.
_STATE_THEIR_LENGTH = ("mov", "matroska", "avi")
_SLACK_SECONDS = 0.25
# These may be joined with `cat`, and their clock may then start again anywhere.
_JOINABLE = ("mpegts", "mpeg")
_LONGEST_PAUSE_SECONDS = 3600
# At a join, FFmpeg calls one of the last packets before the new key frame corrupt.
_JOIN_PACKETS = 3
_PADDING_BYTES = 1 << 20


class Probe(NamedTuple):
    total: int  # frames
    rate: float  # their mean, a second
    shifts: dict[int, int]  # ticks to add from each join on, by the number of its first packet
    seek_index: SeekIndex


class _Timeline:
    """The video stream's packets, in the order of the file."""

    def __init__(self, file: BinaryIO, stream: Any, is_joinable: bool, warn: Warn) -> None:
        self._file = file
        self.total, self.first, self.last = 0, math.inf, -math.inf
        self.shifts: dict[int, int] = {}
        self.seek_index = SeekIndex(stream.codec_context)
        self._is_joinable, self._warn, self._tick = is_joinable, warn, float(stream.time_base)
        self.stated_rate = float(stream.average_rate or stream.guessed_rate or 24)
        self._step = round(1 / (self.stated_rate * self._tick))
        self._number, self._shift, self._last_dts = -1, 0, None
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
            self.first, self.last = min(self.first, ticks), max(self.last, ticks)

    def refuse_damage(self) -> None:
        if self._corrupt_frame is not None:
            raise ValueError(f"the video is damaged or cut short at frame {self._corrupt_frame}")

    def _follow_joins(self, packet: Any, ticks: int | None) -> None:
        dts, before = packet.dts, self._last_dts
        self._last_dts = before if dts is None else dts
        if not packet.is_keyframe or dts is None or before is None or ticks is None:
            return
        is_break = self._corrupt_frame is not None
        if is_break and not is_clean_join(self._file, self._corrupt_position, packet.pos):
            return  # it is damage, unless the next key frame is a join
        self._corrupt_frame, pause = None, (dts - before - self._step) * self._tick
        if dts <= before or pause > _LONGEST_PAUSE_SECONDS:
            self._shift = self.shifts[self._number] = int(self.last) + self._step - ticks
            self.seek_index.give_up()
        elif is_break and pause > self._step * self._tick / 2:
            self._warn(f"{pause:.2f} s are missing before frame {self.total}, at a break or a join")


def probe_video(file: BinaryIO, stop: Event, warn: Warn) -> Probe:
    demuxer, ends = identify(file).name, dict[int, int]()
    size, position, unread = file.seek(0, os.SEEK_END), 0, 0
    with opened_video(file) as (container, stream):
        is_joinable = demuxer in _JOINABLE
        timeline, own = _Timeline(file, stream, is_joinable, warn), stream.index
        for packet in packets(container, stop):
            index, ticks = packet.stream_index, packet.dts if packet.pts is None else packet.pts
            if ticks is not None:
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
            # The stated rate is exact where it is true. Timestamps are rounded.
            rate = rate if math.isclose(rate, measured, rel_tol=0.02) else measured
        end = max((float(t * container.streams[i].time_base) for i, t in ends.items()), default=0)
        stated = (container.duration or 0) / 1e6
        streams = sum(each.index in ends for each in video_streams(container))
    if demuxer in _STATE_THEIR_LENGTH and end < stated - _SLACK_SECONDS - 2 / rate:
        raise ValueError(f"the video is cut short: it ends at {end:.1f} s of {stated:.1f} s")
    if streams > 1:
        warn(f"it has {streams} video streams, and only stream {own} is encoded")
    # PyAV drops the packets of a stream that begins late in the file.
    elif is_joinable and (unread := max(unread, size - position)) > max(size // 20, _PADDING_BYTES):
        warn(f"{unread / size:.0%} of it is not encoded, since another stream takes over there")
    return Probe(total, rate, timeline.shifts, timeline.seek_index)
