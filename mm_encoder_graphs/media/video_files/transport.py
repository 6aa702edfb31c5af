"""Tell a join of two MPEG transport streams from lost packets. FFmpeg marks both as corrupt."""

from __future__ import annotations

from itertools import pairwise
from typing import BinaryIO

_SYNC = 0x47
_PACKET_BYTES = 188
_LAYOUTS = ((188, 0), (192, 4), (192, 0))  # stride and offset; M2TS puts a time before each packet
_HAS_PAYLOAD, _HAS_ADAPTATION, _COUNTER = 0x10, 0x20, 0x0F
_MAX_SCAN_BYTES = 64 << 20  # the scan covers only the few frames before a key frame


def is_clean_join(file: BinaryIO, start: int | None, key_start: int | None) -> bool:
    """Whether the continuity counter breaks only where the key frame begins, after a whole frame.

    `start` and `key_start` are the byte offsets of an earlier frame and of the key frame. The
    position of `file` is preserved.
    """
    if start is None or key_start is None or not 0 < key_start - start < _MAX_SCAN_BYTES:
        return False
    position = file.tell()
    file.seek(start)
    data = file.read(key_start - start + _PACKET_BYTES)
    file.seek(position)
    for stride, offset in _LAYOUTS:
        if (key_start - start) % stride == 0 and set(data[offset::stride]) == {_SYNC}:
            headers = [data[i : i + 4] for i in range(offset, len(data) - 3, stride)]
            break
    else:
        return False
    control_bytes = [h[3] for h in headers if _pid(h) == _pid(headers[-1]) and h[3] & _HAS_PAYLOAD]
    breaks = [(after - before) & _COUNTER != 1 for before, after in pairwise(control_bytes)]
    if not breaks or any(breaks[:-1]) or not breaks[-1]:
        return False
    # A frame's last packet is padded unless it happens to be full. A new file counts from zero.
    return bool(control_bytes[-2] & _HAS_ADAPTATION) or control_bytes[-1] & _COUNTER == 0


def _pid(header: bytes) -> int:
    return int.from_bytes(header[1:3]) & 0x1FFF
