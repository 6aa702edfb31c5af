"""Read a video's packets once, without decoding, to count and time its frames and find damage.

A container's header often lacks the count and the rate, or has wrong ones.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from threading import Event
from typing import Any, BinaryIO

from .formats import identify
from .key_frames import CannotSeek, KeyFrames
from .sampling import Timeline, mean_rate
from .sources import Warn
from .video_files import CONTAINERS_WITH_INDEX, opened_video, packets, video_streams

# These containers state their duration. A file that ends more than `_SLACK_SECONDS` and two frames
# before it was cut short.
_CONTAINERS_WITH_DURATION = ("mov", "matroska", "avi")
_SLACK_SECONDS = 0.25
_RUN_UP_SECONDS = 1  # the frames just before a key frame may come after it in the file
# These containers may be joined with `cat`, after which the clock may restart at any value.
_JOINABLE = ("mpegts", "mpeg")
_MAX_PAUSE_SECONDS = 3600
# At a join, FFmpeg marks one of this many packets before the new key frame as corrupt.
_JOIN_PACKETS = 3
_PADDING_BYTES = 1 << 20

_TS_SYNC, _TS_PACKET_BYTES = 0x47, 188
_TS_LAYOUTS = ((188, 0), (192, 4), (192, 0))  # stride and offset; M2TS puts a time before a packet
_TS_HAS_PAYLOAD, _TS_HAS_ADAPTATION, _TS_COUNTER = 0x10, 0x20, 0x0F
_MAX_SCAN_BYTES = 64 << 20  # the scan for a join covers only the few frames before a key frame


class Probe:
    """What the packets of a video stream show. Times are in ticks of the stream's time base."""

    def __init__(
        self, file: BinaryIO, stream: Any, is_joinable: bool, warn: Warn, origin: int | None
    ) -> None:
        self.total = 0  # frames
        self.key_frames = KeyFrames(stream, origin)
        self.reaches_the_end = True
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
        # For each join, the number of its first packet and the ticks to add from that packet on.
        self.shifts: dict[int, int] = {}
        self._file, self._is_joinable, self._warn = file, is_joinable, warn
        self._tick = stream.time_base
        self._stated_rate = float(stream.average_rate or stream.guessed_rate or 24)
        self._frame_ticks = round(1 / (self._stated_rate * float(self._tick)))
        # An older FFmpeg gives an MP4's last packet no duration, but the stream's own is exact.
        self._stated_ticks = (stream.duration or 0) if "mov" in stream.container.format.name else 0
        self._times: list[int] = []  # of the frames that have one, in the order of the file
        self._last_time, self._last_duration = -math.inf, self._frame_ticks
        self._packets_read, self._shift, self._last_dts = 0, 0, None
        self._corrupt_frame: int | None = None
        self._corrupt_position: int | None = None

    def add(self, packet: Any, time: int | None) -> None:
        self._packets_read += 1
        if not packet.size or packet.is_discard:
            return
        if self._is_joinable:
            self._follow_joins(packet, time)
        if packet.is_corrupt and self._corrupt_frame is None:
            self._corrupt_frame, self._corrupt_position = self.total, packet.pos
        if self._corrupt_frame is not None and (
            not self._is_joinable or self.total - self._corrupt_frame >= _JOIN_PACKETS
        ):
            self.refuse_damage()
        self.total += 1
        self.key_frames.add(packet)
        if time is not None:
            self._times.append(time := time + self._shift)
            if time >= self._last_time:
                rest = self._stated_ticks - (time - self._origin(self._times[0]))
                self._last_time = time
                self._last_duration = packet.duration or max(rest, 0) or self._frame_ticks

    def refuse_damage(self) -> None:
        if self._corrupt_frame is not None:
            raise ValueError(f"the video is damaged or cut short at frame {self._corrupt_frame}")

    def rate(self) -> float:
        span = self._last_time - min(self._times) if self._times else 0
        return mean_rate(self.total, float(span * self._tick), self._stated_rate)

    def timeline(self) -> Timeline:
        """That of the packets, if each is a frame."""
        if not 0 < self.total == len(self._times):
            return Timeline(self.total, self.rate(), self._stated_rate, None, 0)
        times, (ticks, per) = sorted(self._times), self._tick.as_integer_ratio()
        origin = self._origin(times[0]) * ticks / per
        return self._timeline([time * ticks / per - origin for time in times])

    def timeline_of_frames(self, times: list[Any]) -> Timeline:
        """That of the frames that a decoder gave, from each one's time in seconds, or None."""
        if not times or None in times:
            return Timeline(len(times), self.rate(), self._stated_rate, None, 0)
        first = min(times)
        return self._timeline([time - first for time in sorted(times)])

    def _timeline(self, seconds: list[float]) -> Timeline:
        rate = mean_rate(len(seconds), seconds[-1] - seconds[0], self._stated_rate)
        end = seconds[-1] + float(self._last_duration * self._tick)
        return Timeline(len(seconds), rate, self._stated_rate, seconds, end)

    def _origin(self, first_time: int) -> int:
        return first_time if self.key_frames.origin is None else self.key_frames.origin

    def _follow_joins(self, packet: Any, time: int | None) -> None:
        dts, previous_dts = packet.dts, self._last_dts
        self._last_dts = previous_dts if dts is None else dts
        if not packet.is_keyframe or dts is None or previous_dts is None or time is None:
            return
        is_break = self._corrupt_frame is not None
        if is_break and not _is_clean_join(self._file, self._corrupt_position, packet.pos):
            return  # it is damage, unless the next key frame is a join
        self._corrupt_frame = None
        pause = float((dts - previous_dts - self._frame_ticks) * self._tick)
        if dts <= previous_dts or pause > _MAX_PAUSE_SECONDS:
            self._shift = int(self._last_time) + self._frame_ticks - time
            self.shifts[self._packets_read - 1] = self._shift
            self.key_frames.is_safe = False
        elif is_break and pause > self._frame_ticks * self._tick / 2:
            self._warn(f"{pause:.2f} s are missing before frame {self.total}, at a break or a join")


def probe_window(file: BinaryIO, stop: Event, warn: Warn, window: tuple[float, float]) -> Probe:
    """Probe only the packets around a window. Raises CannotSeek if all must be probed."""
    if identify(file).name not in CONTAINERS_WITH_INDEX:
        raise CannotSeek
    try:
        probe = probe_video(file, stop, warn, window)
    except ValueError:
        raise CannotSeek from None  # a seek may be to blame, and the frames' numbers are not known
    times = probe.timeline().times
    if not times or times[0] > window[0]:
        raise CannotSeek
    return probe


def probe_video(
    file: BinaryIO, stop: Event, warn: Warn, window: tuple[float, float] | None = None
) -> Probe:
    """Raises ValueError if the file is damaged, or if one video stream does not show all of it."""
    demuxer, size = identify(file).name, file.seek(0, os.SEEK_END)
    is_joinable = demuxer in _JOINABLE
    ends, counts = dict[int, int](), Counter[int]()  # of each stream, by its index
    position, unread = 0, 0  # in bytes
    with opened_video(file) as (container, stream):
        origin = stream.start_time if window and window[0] > _RUN_UP_SECONDS else None
        probe = Probe(file, stream, is_joinable, warn, origin)
        source = _packets_near(window, probe, stream, stop) if window else packets(container, stop)
        for packet in source:
            index, time = packet.stream_index, packet.dts if packet.pts is None else packet.pts
            if time is not None:
                counts[index] += 1
                ends[index] = max(ends.get(index, 0), time + (packet.duration or 0))
            if packet.stream is stream:
                probe.add(packet, time)
            if is_joinable and packet.pos is not None:
                unread = max(unread, packet.pos - position)
                position = max(position, packet.pos + packet.size)
        probe.refuse_damage()
        end = max((float(t * container.streams[i].time_base) for i, t in ends.items()), default=0)
        duration = (container.duration or 0) / 1e6
        areas = [_area(each) for each in video_streams(container) if counts[each.index] > 1]
        # A smaller stream or a single frame is a preview, unless it may be a joined file's.
        rivals = sum(is_joinable or area >= _area(stream) for area in areas)
    has_duration = demuxer in _CONTAINERS_WITH_DURATION and probe.reaches_the_end
    if has_duration and end < duration - _SLACK_SECONDS - 2 / probe.rate():
        raise ValueError(f"the video is cut short: it ends at {end:.1f} s of {duration:.1f} s")
    if rivals > 1:
        raise ValueError(f"it has {rivals} video streams; copy each into a file of its own")
    # PyAV drops the packets of a stream that begins late in the file.
    if is_joinable and (unread := max(unread, size - position)) > max(size // 20, _PADDING_BYTES):
        raise ValueError(f"another stream takes over in {unread / size:.0%} of it; split it there")
    return probe


def _packets_near(
    window: tuple[float, float], probe: Probe, stream: Any, stop: Event
) -> Iterator[Any]:
    """The packets of all streams, from a key frame before the window to the second one after it."""
    origin = stream.start_time or 0
    start, end = (origin + seconds / stream.time_base for seconds in window)
    if probe.key_frames.origin is not None:
        if probe.key_frames.has_headers:
            _pass_over_key_frames(probe.key_frames, stream, start, stop)
        run_up = _RUN_UP_SECONDS / stream.time_base
        stream.container.seek(min(int(start - run_up), 2**62), stream=stream)
    keys_after = 0
    for packet in packets(stream.container, stop):
        if packet.stream is stream and packet.is_keyframe and packet.pts is not None:
            keys_after += packet.pts >= end
            if keys_after == 2:  # frames that are shown before the first may come after it
                probe.reaches_the_end = False
                return
        yield packet


def _pass_over_key_frames(key_frames: KeyFrames, stream: Any, until: float, stop: Event) -> None:
    """Any key frame may bring headers that later ones need. MP4 can leave the rest unread."""
    import av

    streams = stream.container.streams if hasattr(stream, "discard") else []  # from PyAV 18
    for each in streams:
        each.discard = av.stream.Discard.nonkey if each is stream else av.stream.Discard.all
    keys = (each for each in packets(stream.container, stop, stream) if each.is_keyframe)
    next(keys, None)  # the file's first is always decoded
    for packet in keys:
        if packet.pts is not None and packet.pts > until:
            break
        key_frames.pass_over(packet)
    for each in streams:
        each.discard = av.stream.Discard.default


def _area(stream: Any) -> int:
    return stream.width * stream.height if stream.codec_context else 0


def _is_clean_join(file: BinaryIO, start: int | None, key_start: int | None) -> bool:
    """Tell a join of two MPEG transport streams from lost packets. FFmpeg marks both as corrupt.

    At a join, the continuity counter breaks only where the key frame begins, after a whole frame.
    `start` and `key_start` are the byte offsets of an earlier frame and of the key frame. The
    position of `file` is preserved.
    """
    if start is None or key_start is None or not 0 < key_start - start < _MAX_SCAN_BYTES:
        return False
    position = file.tell()
    file.seek(start)
    data = file.read(key_start - start + _TS_PACKET_BYTES)
    file.seek(position)
    for stride, offset in _TS_LAYOUTS:
        if (key_start - start) % stride == 0 and set(data[offset::stride]) == {_TS_SYNC}:
            headers = [data[i : i + 4] for i in range(offset, len(data) - 3, stride)]
            break
    else:
        return False
    controls = [h[3] for h in headers if _pid(h) == _pid(headers[-1]) and h[3] & _TS_HAS_PAYLOAD]
    breaks = [(after - before) & _TS_COUNTER != 1 for before, after in pairwise(controls)]
    if not breaks or any(breaks[:-1]) or not breaks[-1]:
        return False
    # A frame's last packet is padded unless it happens to be full. A new file counts from zero.
    return bool(controls[-2] & _TS_HAS_ADAPTATION) or controls[-1] & _TS_COUNTER == 0


def _pid(header: bytes) -> int:
    return int.from_bytes(header[1:3]) & 0x1FFF
