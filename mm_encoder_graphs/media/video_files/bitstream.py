"""The few header bits of H.264 and HEVC that say whether decoding can start at a key frame."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

_HEAD_BYTES = 1 << 14  # the first slice begins within this many bytes of a packet
# NAL unit types.
_H264_SLICES = range(1, 6)
_H264_IDR = 5
_HEVC_SLICES = range(32)
_HEVC_IDRS = (19, 20)
_HEVC_CRA = 21
_HEVC_PARAMETER_SETS = (32, 33, 34)


class HevcKey(NamedTuple):
    has_parameter_sets: bool
    order_bits: int | None  # the 16 bits that begin with its picture order count; None for an IDR


def is_h264_idr(packet: Any, has_lengths: bool) -> bool:
    types = (unit[0] & 0x1F for unit in _nal_units(packet, has_lengths))
    return next((each for each in types if each in _H264_SLICES), None) == _H264_IDR


def read_hevc_key(packet: Any, has_lengths: bool) -> HevcKey | None:
    """Parse a key frame's header. Returns None for the rarer kinds of key frame and of header."""
    has_parameter_sets = False
    for unit in _nal_units(packet, has_lengths):
        kind, header = unit[0] >> 1, int.from_bytes(unit[2:5])
        has_parameter_sets |= kind in _HEVC_PARAMETER_SETS
        if kind in _HEVC_IDRS:
            return HevcKey(has_parameter_sets, None)
        # The slice header's bits are: first slice (1), any flag, parameter set 0 (1), intra slice
        # (011), and then the picture order count.
        if kind == _HEVC_CRA and header >> 18 & 0b101111 == 0b101011:
            return HevcKey(has_parameter_sets, header >> 2 & 0xFFFF)
        if kind in _HEVC_SLICES:
            break
    return None


def order_counts_match(keys: list[tuple[int, HevcKey]]) -> bool:
    """Whether the order counts rise with these frame numbers, as they do unless clips were spliced.

    The count's bit width is in a header that is complex to parse, so every width is tried. Only the
    true width can fit.
    """

    def fits(width: int) -> bool:
        def count(key: HevcKey) -> int:
            return (key.order_bits or 0) >> (16 - width)

        return all(
            key.order_bits is None
            or (count(key) - count(previous_key) - frame + previous_frame) % 2**width == 0
            for (previous_frame, previous_key), (frame, key) in pairwise(keys)
        )

    return any(map(fits, range(4, 17)))


def _nal_units(packet: Any, has_lengths: bool) -> Iterator[bytes]:
    """Yield the first bytes of each NAL unit.

    A unit follows its length, as in MP4, or a start code, as in MPEG-TS.
    """
    data = bytes(memoryview(packet)[:_HEAD_BYTES])
    if not has_lengths:
        yield from filter(None, data.split(b"\0\0\1")[1:])
        return
    start = 4
    while start < len(data):
        yield data[start : start + 8]
        start += int.from_bytes(data[start - 4 : start]) + 4
