"""Read a video file with PyAV: open it, and turn its decoded frames into RGB."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from torch import Tensor

from .formats import HDR_TRANSFERS, NotMediaError, identify
from .images import view_as_rgb
from .limits import MAX_PIXELS, check_picture_size
from .sources import Warn

# These have a header that describes their streams, an index, and one clock.
CONTAINERS_WITH_INDEX = ("mov", "matroska")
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


class UndecodableVideo(ValueError):
    """FFmpeg raised an error for this video."""


class KnownStream(NamedTuple):
    """What FFmpeg learns by decoding the first frames, whenever it opens a video."""

    number: int
    reorder_depth: int

    @classmethod
    def of(cls, stream: Any) -> KnownStream | None:
        """None unless the container's header has all else that a decoder needs."""
        depth = getattr(stream.codec_context, "reorder_depth", None)  # an older PyAV lacks it
        has_header = stream.container.format.name.startswith(CONTAINERS_WITH_INDEX)
        return cls(stream.index, depth) if has_header and depth is not None else None


@contextmanager
def opened_video(file: BinaryIO, known: KnownStream | None = None) -> Iterator[tuple[Any, Any]]:
    """Open a video, and yield its container and its video stream. `known` spares that decoding."""
    kind, demuxer = identify(file)
    if kind != "video":
        raise ValueError(f"this is an image ({demuxer}), not a video; encode_images takes it")
    try:
        import av
    except ImportError:
        raise ValueError("video files need PyAV: pip install av, or the video extra") from None
    # With the demuxer named and no protocol allowed, FFmpeg opens no other file or address.
    # Plain `options` would reach the streams too, which crashes PyAV 17 and earlier where streams
    # are found late, as in MPEG program streams and FLV.
    limits = {"protocol_whitelist": "none"} | ({"codec_whitelist": "none"} if known else {})
    options = {"container_options": limits, "metadata_errors": "replace"}
    try:
        with av.open(file, "r", demuxer, **options) as container:
            streams = video_streams(container)
            if not streams:
                raise NotMediaError("the file has no video stream")
            best = container.streams[known.number] if known else container.streams.best("video")
            stream = best if best in streams else streams[0]
            if stream.codec_context is None:
                raise ValueError("the installed PyAV has no decoder for this video")
            if stream.width and stream.height:
                check_picture_size(stream.height, stream.width)
            if stream.codec_context.color_trc in HDR_TRANSFERS and _pyav_release() < 18:
                raise ValueError(
                    "the video is HDR, which needs PyAV 18 or later: pip install -U av"
                )
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            if known:
                stream.codec_context.reorder_depth = known.reorder_depth
            yield container, stream
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        lacks_support = isinstance(error, NotImplementedError | av.error.PatchWelcomeError)
        cause = "uses a feature that PyAV lacks" if lacks_support else "is damaged or cut short"
        raise UndecodableVideo(f"the video {cause} ({error.strerror})") from None


def _pyav_release() -> int:
    import av

    return int(av.__version__.partition(".")[0])


def video_streams(container: Any) -> list[Any]:
    """The container's video streams, excluding cover art."""
    import av

    cover = av.stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if not stream.disposition & cover]


def packets(container: Any, stop: Event, *streams: Any) -> Iterator[Any]:
    """Yield the packets of `streams`, or of all streams, each of which ends with an empty one."""
    # After the empty packets, PyAV may fail to look up a stream that began late in the file.
    with suppress(IndexError):
        for packet in container.demux(*streams):
            if stop.is_set():
                raise InterruptedError("stopped")
            yield packet


class FrameConverter:
    """Gives the frames of one video the shape, orientation and colours that a player shows."""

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
        if _pyav_release() >= 17:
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
