"""Decode a video's samples from the key frame before each, and skip the rest.

The result must be that of a full decode, so each packet must be one frame, shown in the order of
the timestamps, even among those that are skipped. Wherever that is in doubt, `CannotSeek` is
raised, and the caller decodes the whole video.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator
from itertools import chain, pairwise
from threading import Event
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

from .video_files import UndecodableVideo, alpha_decoder, opened_video, packets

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
_HEAD_BYTES = 1 << 14  # a picture's first unit begins within this many bytes of its packet
_VP8_SHOW_FRAME = 0x10
_MPEG4_UNCODED_BYTES = 19  # a packet this small may hold no picture
_RUN_UP_TICKS = 90_000  # a second of MPEG's clock
_I_FRAME = 1


class CannotSeek(Exception):
    """All frames must be decoded."""


class KeyFrame(NamedTuple):
    pts: int
    checksum: int  # after a seek, a container may give this `pts` to another packet
    seek_time: int  # what to ask the container for


class KeyFrames:
    """Finds where decoding can start, from a stream's packets in the order of the file."""

    def __init__(self, stream: Any) -> None:
        context = stream.codec_context
        self._codec, self._container = context.name, stream.container.format.name
        self._has_lengths = (context.extradata or b"")[:1] == b"\1"
        is_known = context.codec.intra_only or self._codec in _HEADER_TYPES
        self.is_safe = is_known and not alpha_decoder(stream)
        self.timestamps: list[int] = []  # of all frames
        self._keys: list[KeyFrame] = []
        self._later_headers: set[int] = set()  # the types that came after the first packet
        self._order_bits: dict[int, int | None] = {}  # of each HEVC key frame, by its timestamp

    def add(self, packet: Any) -> None:
        self.is_safe = self.is_safe and packet.pts is not None and self._is_one_frame(packet)
        if self.is_safe and packet.is_keyframe:
            self._add_key_frame(packet)
        self.timestamps.append(packet.pts)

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

    def _add_key_frame(self, packet: Any) -> None:
        units = self._units(packet) if _HEADER_TYPES.get(self._codec) else {}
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
        if not self.timestamps:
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


def decode_by_seeking(
    file: BinaryIO, key_frames: KeyFrames, stop: Event, indices: list[int]
) -> Generator[tuple[int, Any], None, None]:
    """Yield the index and the frame of each sample."""
    keys, times, wanted = key_frames.by_index(), sorted(key_frames.timestamps), set(indices)
    # Only the decoder can tell that a file starts between key frames or was cut short, so the
    # first and last frames and the last packet are always decoded.
    ends = {0, len(times) - 1, bisect_left(times, key_frames.timestamps[-1])}
    runs = _runs(sorted(wanted | ends), sorted({0, *keys}), len(times))
    if sum(map(len, runs)) > len(times) // 2:
        raise CannotSeek  # there is little to gain, and a full decode finds all damage
    try:
        with opened_video(file) as (_, stream):
            for run in runs:
                frames = _frames_from(keys[run.start] if run.start else None, stream, stop)
                for index in run:
                    frame = next(frames, None)
                    if frame is None or frame.pts != times[index] or frame.is_corrupt:
                        raise CannotSeek
                    if frame.interlaced_frame and stream.codec_context.name == "h264":
                        raise CannotSeek  # each field may have a packet of its own
                    if index in wanted:
                        yield index, frame
            if next(frames, None) is not None:
                raise CannotSeek
    except UndecodableVideo:
        raise CannotSeek from None  # a seek may be to blame, and a full decode will tell


def _runs(targets: list[int], keys: list[int], total: int) -> list[range]:
    """The ranges of frames to decode, each from a key frame. Both lists are ascending indices."""
    runs = list[range]()
    for target in targets:
        start = keys[bisect_right(keys, target) - 1]
        # If a container has invented its timestamps, that shows in the frame after a key frame.
        end = min(max(target + 1, start + 2), total)
        if runs and start <= runs[-1].stop:
            start = runs.pop().start
        runs.append(range(start, end))
    return runs


def _frames_from(key: KeyFrame | None, stream: Any, stop: Event) -> Iterator[Any]:
    """Decode from a key frame, or from the start of a file that has just been opened."""
    source = packets(stream.container, stop, stream)
    if key is None:
        return (frame for packet in source for frame in packet.decode())
    stream.container.seek(key.seek_time, stream=stream)
    for landed in (packet for packet in source if packet.is_keyframe and packet.pts is not None):
        if landed.pts == key.pts and _checksum(landed) == key.checksum:
            break
        if landed.pts >= key.pts:
            raise CannotSeek
        landed.decode()  # a seek may land early, and MP4 gives new headers with that packet
    else:
        raise CannotSeek
    stream.codec_context.flush_buffers()
    decoded = (frame for packet in chain([landed], source) for frame in packet.decode())
    # In an open GOP, the frames that are shown before the key frame refer to skipped ones.
    first = next((frame for frame in decoded if frame.pts is None or frame.pts >= key.pts), None)
    if first is None or not first.key_frame or first.pict_type != _I_FRAME:
        raise CannotSeek  # the container's flag is false
    return chain([first], decoded)
