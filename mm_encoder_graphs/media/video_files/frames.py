"""Convert a decoded frame to RGB, rotated and mirrored as a player would show it."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from ..arrays import on_host
from ..limits import check_picture_size

# These are code points of ITU-T H.273, which FFmpeg uses unchanged.
_UNSPECIFIED = 2
_MATRICES = (0, 1, _UNSPECIFIED, 4, 5, 6, 7, 9)  # those that FFmpeg turns into RGB
_OTHER_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 with constant luminance",
    11: "SMPTE 2085",
    12: "derived from the primaries",
    13: "derived from the primaries, with constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_LIMITED_RANGE, _FULL_RANGE = 1, 2


def upright_rgb(frame: Any) -> Tensor:
    check_picture_size(frame.height, frame.width)
    picture = _to_rgb(frame)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None:
        # The stored pixel (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            picture, a, d = picture.swapaxes(0, 1), c, b
        picture = picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return on_host(picture)


def _to_rgb(frame: Any) -> np.ndarray:
    import av

    # No conversion uses these two, but PyAV 17.0 refuses their rarer values.
    for tag in ("color_trc", "color_primaries"):
        if hasattr(frame, tag):
            setattr(frame, tag, _UNSPECIFIED)
    layout = frame.format
    options = {}
    if not layout.is_rgb and len(layout.components) >= 3:
        if name := _OTHER_MATRICES.get(frame.colorspace):
            raise ValueError(
                f"the video's colour matrix ({name}) is not supported; convert it to BT.709"
            )
        if frame.colorspace not in _MATRICES:
            frame.colorspace = _UNSPECIFIED
        # Before version 17, PyAV heeds the frame's matrix and range only if it is given two
        # ranges that differ. RGB comes out in full range whatever the second one says.
        is_full = frame.color_range == _FULL_RANGE or layout.name.startswith("yuvj")
        source_range, other_range = (
            (_FULL_RANGE, _LIMITED_RANGE) if is_full else (_LIMITED_RANGE, _FULL_RANGE)
        )
        options = {"src_color_range": source_range, "dst_color_range": other_range}
    # Use a new, single-threaded converter. PyAV's own has threads and outlives the frame, so a
    # forked worker would wait on those threads.
    if int(av.__version__.partition(".")[0]) >= 17:
        options["threads"] = 1
    try:
        converter = av.video.reformatter.VideoReformatter()
        return converter.reformat(frame, format="rgb24", **options).to_ndarray()
    except av.FFmpegError as error:
        raise ValueError(
            f"PyAV cannot convert this video's {layout.name} frames to RGB ({error.strerror})"
        ) from None
