"""Convert a decoded frame to RGB, with the shape, orientation and colours that a player shows."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from ..content_warnings import Warn
from ..formats import HDR_TRANSFERS
from ..images import view_as_rgb
from ..limits import check_picture_size
from .container import pyav_release

# These are code points of ITU-T H.273, which FFmpeg uses unchanged.
_BT709, _UNSPECIFIED = 1, 2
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


class FrameConverter:
    """Converts the frames of one video."""

    def __init__(self, pixel_aspect: float) -> None:
        import av

        self._pixel_aspect = pixel_aspect
        # One for the whole video, since it takes seconds to set up for HDR. A frame's own has
        # threads and outlives the frame, so a forked worker would wait on those threads.
        self._reformatter = av.video.reformatter.VideoReformatter()

    def upright_rgb(self, frame: Any, warn: Warn) -> Tensor:
        picture = self._pixels(frame)
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is not None:
            # The stored pixel (x, y) is shown at (a x + c y, b x + d y).
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
            if abs(b) > abs(a):
                picture, a, d = picture.swapaxes(0, 1), c, b
            picture = picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
        return view_as_rgb(picture, warn)

    def _pixels(self, frame: Any) -> np.ndarray:
        import av

        layout, width = frame.format, round(frame.width * self._pixel_aspect)
        check_picture_size(frame.height, width)
        has_alpha = layout.has_palette or any(each.is_alpha for each in layout.components)
        options = _transfer_options(frame) | _matrix_options(frame)
        if pyav_release() >= 17:
            options["threads"] = 1
        try:
            converted = self._reformatter.reformat(
                frame, width, frame.height, "rgba" if has_alpha else "rgb24", **options
            )
        except av.FFmpegError as error:
            raise ValueError(
                f"PyAV cannot convert this video's {layout.name} frames to RGB ({error.strerror})"
            ) from None
        return converted.to_ndarray()


def _transfer_options(frame: Any) -> dict[str, int]:
    if getattr(frame, "color_trc", None) in HDR_TRANSFERS:
        return {"dst_color_trc": _BT709, "dst_color_primaries": _BT709}
    # No other conversion uses these two, but PyAV 17.0 refuses their rarer values.
    for tag in ("color_trc", "color_primaries"):
        if hasattr(frame, tag):
            setattr(frame, tag, _UNSPECIFIED)
    return {}


def _matrix_options(frame: Any) -> dict[str, int]:
    layout = frame.format
    if layout.is_rgb or len(layout.components) < 3:
        return {}
    if name := _OTHER_MATRICES.get(frame.colorspace):
        raise ValueError(
            f"the video's colour matrix ({name}) is not supported; convert it to BT.709"
        )
    if frame.colorspace not in _MATRICES:
        frame.colorspace = _UNSPECIFIED
    # Before version 17, PyAV heeds the frame's matrix and range only if it is given two
    # ranges that differ. RGB comes out in full range whatever the second one says.
    if frame.color_range == _FULL_RANGE or layout.name.startswith("yuvj"):
        return {"src_color_range": _FULL_RANGE, "dst_color_range": _LIMITED_RANGE}
    return {"src_color_range": _LIMITED_RANGE, "dst_color_range": _FULL_RANGE}
