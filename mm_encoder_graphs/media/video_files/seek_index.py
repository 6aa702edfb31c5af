"""Find the key frames from which decoding gives the same frames as a full decode.

That needs each packet to be one frame, shown in the order of the timestamps, even among the packets
that are never decoded. So streams in which a decoder may drop or merge frames are ruled out here,
codec by codec.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import Any, NamedTuple

from .bitstream import HevcKey, is_h264_idr, order_counts_match, read_hevc_key

# In these codecs a header applies until the next one, which may be in a skipped packet.
CODECS_THAT_KEEP_HEADERS = ("h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4")
_CODECS = (*CODECS_THAT_KEEP_HEADERS, "vp8", "vp9", "av1", "libdav1d")
_VP8_SHOW_FRAME = 0x10
_MPEG4_UNCODED_BYTES = 19  # a packet this small may hold no picture


class CannotSeek(Exception):
    """All frames must be decoded."""


class SeekPoint(NamedTuple):
    """A key frame at which decoding can start."""

    pts: int
    packet: int


class SeekIndex:
    def __init__(self, context: Any) -> None:
        self._codec = context.name
        self._has_lengths = (context.extradata or b"")[:1] == b"\1"
        self._is_usable = context.codec.intra_only or self._codec in _CODECS
        self._times: list[int] = []
        self._seek_points: list[SeekPoint] = []
        self._hevc_keys: list[tuple[int, HevcKey]] = []  # with their timestamps
        self._max_pts = 0
        self._headers_have_changed = False

    def disable(self) -> None:
        self._is_usable = False

    def add(self, number: int, packet: Any) -> None:
        """Record a packet. Call it, in file order, for each packet that should give a frame."""
        pts = packet.pts
        if not (self._is_usable and pts is not None and self._is_one_frame(packet)):
            return self.disable()
        is_seek_point = packet.is_keyframe and self._read_key(packet)
        if not self._times:
            self._max_pts = pts
        elif pts > self._max_pts:
            self._max_pts = pts
            if is_seek_point:
                self._seek_points.append(SeekPoint(pts, number))
        self._times.append(pts)

    def plan(self, indices: list[int]) -> tuple[list[int], list[tuple[int, SeekPoint | None]]]:
        """The timestamps of all frames, and each frame to decode with its seek point.

        A seek point of None means the start of the file.
        """
        times = sorted(self._times)
        if not self._is_usable or any(a == b for a, b in pairwise(times)):
            raise CannotSeek
        if not order_counts_match([(bisect_left(times, pts), key) for pts, key in self._hevc_keys]):
            raise CannotSeek
        targets = []
        decoded, reached = 0, -1
        # Decode the last frame and the last packet too: only the decoder can tell that the file was
        # cut short.
        for index in sorted({*indices, len(times) - 1, bisect_left(times, self._times[-1])}):
            before = bisect_right(self._seek_points, times[index], key=lambda point: point.pts)
            seek_point = self._seek_points[before - 1] if before else None
            first = bisect_left(times, seek_point.pts) if seek_point else 0
            decoded, reached = decoded + index - max(reached, first - 1), index
            targets.append((index, seek_point))
        if decoded > len(times) // 2:  # little to gain, and a full decode finds all damage
            raise CannotSeek
        return times, targets

    def _is_one_frame(self, packet: Any) -> bool:
        if self._codec == "vp8":
            return bool(memoryview(packet)[0] & _VP8_SHOW_FRAME)
        if self._codec == "mpeg4":
            is_open_gop = self._seek_points and packet.pts < self._seek_points[-1].pts
            return packet.size > _MPEG4_UNCODED_BYTES and not is_open_gop
        return True

    def _read_key(self, packet: Any) -> bool:
        """Inspect a key frame, and return whether it is a seek point.

        Decoders drop frames where clips with open GOPs were spliced. So H.264 must have only IDR
        key frames, and HEVC's order counts are recorded for `plan` to check.
        """
        if self._codec == "h264" and not is_h264_idr(packet, self._has_lengths):
            self.disable()
        if self._codec != "hevc":
            return True
        key = read_hevc_key(packet, self._has_lengths)
        if key is None:
            self.disable()
            return False
        self._hevc_keys.append((packet.pts, key))
        # FFmpeg reads no HEVC headers from a packet that it is told to skip.
        self._headers_have_changed |= key.has_parameter_sets and bool(self._times)
        return key.has_parameter_sets or not self._headers_have_changed
