"""Tell from a video's packets where decoding can start, and which frames it can leave out."""

from __future__ import annotations

import math
from bisect import bisect_left
from itertools import pairwise
from typing import Any, NamedTuple
from zlib import crc32

from .video_decoder import has_separate_alpha
from .video_files import KnownStream

# The codecs that are safe to seek in, besides those that have only key frames. With each, the types
# of its units that are headers, which apply until the next ones.
_HEADER_TYPES = {
    "h264": {7, 8},
    "hevc": {32, 33, 34},
    "mpeg1video": {0xB3},
    "mpeg2video": {0xB3},
    "mpeg4": set(range(0x20, 0x30)),
    **{name: set() for name in ("vp8", "vp9", "av1", "libdav1d")},
}
_H264_IDR, _HEVC_IDRS, _HEVC_CRA = 5, (19, 20), 21  # the unit types of key frames
_H264_SLICE, _H264_REFERENCE_BITS = 1, 0x60
_HEVC_SLICES = range(32)
_HEVC_UNREFERENCED = range(0, 16, 2)  # within their own temporal layer
_HEAD_BYTES = 1 << 14  # a picture's first unit begins within this many bytes of its packet
_VP8_SHOW_FRAME = 0x10
_MPEG4_UNCODED_BYTES = 19  # a packet this small may hold no picture
_RUN_UP_TICKS = 90_000  # a second of MPEG's clock


class CannotSeek(Exception):
    """All frames must be decoded."""


class KeyFrame(NamedTuple):
    pts: int
    checksum: int  # after a seek, a container may give this `pts` to another packet
    seek_time: int  # what to ask the container for

    def is_in(self, packet: Any) -> bool:
        return packet.pts == self.pts and _checksum(packet) == self.checksum


class KeyFrames:
    """Finds where decoding can start, from a stream's packets in the order of the file.

    If the packets do not begin with the file's first, `origin` is the timestamp of its first frame.
    """

    def __init__(self, stream: Any, origin: int | None = None) -> None:
        self.origin, self.known_stream = origin, KnownStream.of(stream)
        context = stream.codec_context
        self._codec, self._container = context.name, stream.container.format.name
        self._has_lengths = (context.extradata or b"")[:1] == b"\1"
        is_known = context.codec.intra_only or self._codec in _HEADER_TYPES
        self.is_safe = is_known and not has_separate_alpha(stream)
        self.timestamps: list[int] = []  # of all frames
        self._keys: list[KeyFrame] = []
        self._later_headers: set[int] = set()  # the types that came after the first packet
        self._order_bits: dict[int, int | None] = {}  # of each HEVC key frame, by its timestamp
        self._unreferenced: dict[int, int] = {}  # their temporal layers, by their timestamps
        self._top_layer, self._latest = 0, -math.inf

    @property
    def has_headers(self) -> bool:
        return bool(_HEADER_TYPES.get(self._codec))

    def pass_over(self, key_packet: Any) -> None:
        """Note the headers of a key frame that lies between the file's first and those added."""
        self._later_headers |= self._units(key_packet).keys() & _HEADER_TYPES[self._codec]

    def add(self, packet: Any) -> None:
        self.is_safe = self.is_safe and packet.pts is not None and self._is_one_frame(packet)
        if self.is_safe and packet.is_keyframe:
            self._add_key_frame(packet)
        elif self.is_safe and self._codec in ("h264", "hevc"):
            self._add_other_frame(packet)
        if self.is_safe:
            self._latest = max(self._latest, packet.pts)
        self.timestamps.append(packet.pts)

    def unreferenced(self) -> set[int]:
        """The timestamps of frames on which no other depends."""
        return {pts for pts, layer in self._unreferenced.items() if layer == self._top_layer}

    def by_index(self) -> dict[int, KeyFrame]:
        """The key frames to seek to, by their indices among the frames as they are shown."""
        if not self.is_safe or len(set(self.timestamps)) < len(self.timestamps):
            raise CannotSeek
        times = sorted(self.timestamps)
        if _is_spliced([(bisect_left(times, pts), bits) for pts, bits in self._order_bits.items()]):
            raise CannotSeek
        return {bisect_left(times, key.pts): key for key in self._keys}

    def _is_one_frame(self, packet: Any) -> bool:
        if self._codec == "vp8":
            return bool(memoryview(packet)[0] & _VP8_SHOW_FRAME)
        if self._codec == "mpeg4":
            is_open_gop = self._keys and packet.pts < self._keys[-1].pts
            return packet.size > _MPEG4_UNCODED_BYTES and not is_open_gop
        return True

    def _add_other_frame(self, packet: Any) -> None:
        # A container that invents timestamps gives rising ones. That shows in the order of the
        # decoded frames, and only while none is left out.
        is_reordered = packet.pts < self._latest
        if self._codec == "h264" and not is_reordered:
            return
        units, layer = self._units(packet), 0
        if self._codec == "h264":
            is_reference = _H264_SLICE not in units or units[_H264_SLICE][0] & _H264_REFERENCE_BITS
        else:
            kind = min(units, default=None)
            is_reference = kind not in _HEVC_UNREFERENCED
            self.is_safe &= kind in _HEVC_SLICES
            layer = (int.from_bytes(units.get(kind or 0, b"")[1:2]) & 0b111) - 1
            self._top_layer = max(self._top_layer, layer)
        if is_reordered and not is_reference and not units.keys() & _HEADER_TYPES[self._codec]:
            self._unreferenced[packet.pts] = layer

    def _add_key_frame(self, packet: Any) -> None:
        units = self._units(packet) if self.has_headers else {}
        # Decoders drop frames where clips with open GOPs were spliced. So H.264's GOPs must be
        # closed. HEVC's are usually open, so there `_is_spliced` looks for the splice itself.
        if self._codec == "h264":
            self.is_safe &= _H264_IDR in units
        elif self._codec == "hevc" and units.keys() & _HEVC_IDRS:
            self._order_bits[packet.pts] = None
        elif self._codec == "hevc":
            # A usual slice header has these bits: first slice (1), any flag, parameter set 0 (1),
            # intra slice (011), and then the picture order count.
            header = int.from_bytes(units.get(_HEVC_CRA, b"")[2:5])
            self.is_safe &= header >> 18 & 0b101111 == 0b101011
            self._order_bits[packet.pts] = header >> 2 & 0xFFFF
        if not self.timestamps and self.origin is None:
            return  # the first packet is always decoded
        # A seek skips headers too, so a key frame must repeat any that came before it. FLV's lie
        # beside the packet, where only a recent PyAV shows them.
        if self._container == "flv":
            is_shown = hasattr(packet, "has_sidedata")
            self.is_safe &= is_shown and not packet.has_sidedata("new_extradata")
        headers = units.keys() & _HEADER_TYPES.get(self._codec, ())
        self._later_headers |= headers
        if headers == self._later_headers:
            self._keys.append(KeyFrame(packet.pts, _checksum(packet), self._seek_time(packet)))

    def _seek_time(self, packet: Any) -> int:
        if self._container not in ("flv", "mpegts", "mpeg") or packet.dts is None:
            return packet.pts
        # These are searched by decoding time. A program stream stamps only some of its frames, so
        # its timestamps need a run-up.
        return packet.dts - (_RUN_UP_TICKS if self._container == "mpeg" else 0)

    def _units(self, packet: Any) -> dict[int, bytes]:
        """The start of the packet's first unit of each type."""
        data = bytes(memoryview(packet)[:_HEAD_BYTES])
        if self._has_lengths:  # each unit follows its length, as in MP4
            units, start = [], 4
            while start < len(data):
                units.append(data[start : start + 8])
                start += int.from_bytes(data[start - 4 : start]) + 4
        else:  # or a start code, as in MPEG-TS
            units = [unit for unit in data.split(b"\0\0\1")[1:] if unit]
        shift, mask = {"h264": (0, 0x1F), "hevc": (1, 0x3F)}.get(self._codec, (0, 0xFF))
        return {unit[0] >> shift & mask: unit for unit in reversed(units)}


def _checksum(packet: Any) -> int:
    return crc32(memoryview(packet)[:_HEAD_BYTES])


def _is_spliced(keys: list[tuple[int, int | None]]) -> bool:
    """Whether HEVC's picture order counts fail to rise with the frames' indices.

    Each key frame is its index and the 16 bits that begin with its count, or None for an IDR frame,
    where the count restarts. The count's width is in a header that is complex to parse, so every
    width is tried. Only the true one can fit.
    """

    def fits(width: int) -> bool:
        offsets = [((bits or 0) >> (16 - width)) - index for index, bits in keys]
        return all(
            bits is None or (after - before) % 2**width == 0
            for (_, bits), (before, after) in zip(keys[1:], pairwise(offsets), strict=True)
        )

    return not any(map(fits, range(4, 17)))
