"""Open a video file with PyAV, so that FFmpeg can read that file and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event
from typing import Any, BinaryIO

from ..formats import NotMediaError, identify
from ..limits import MAX_PIXELS, check_picture_size


class UndecodableVideo(ValueError):
    """FFmpeg raised an error for this video."""


@contextmanager
def opened_video(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """Open a video, and yield its container and its video stream."""
    kind, demuxer = identify(file)
    if kind != "video":
        raise ValueError(
            f"this is an image ({demuxer}), not a video; encode_images takes it, "
            "and an animation can be given as a list of its frames"
        )
    try:
        import av
    except ImportError:
        raise ValueError("video files need PyAV: pip install av, or the video extra") from None
    # With the demuxer named and no protocol allowed, FFmpeg opens no other file or address.
    # Plain `options` would reach the streams too, which crashes PyAV 17 and earlier where streams
    # are found late, as in MPEG program streams and FLV.
    options = {"container_options": {"protocol_whitelist": "none"}, "metadata_errors": "replace"}
    try:
        with av.open(file, "r", demuxer, **options) as container:
            streams = video_streams(container)
            if not streams:
                raise NotMediaError("the file has no video stream")
            best = container.streams.best("video")
            stream = best if best in streams else streams[0]
            if stream.codec_context is None:
                raise ValueError("the installed PyAV has no decoder for this video")
            if stream.width and stream.height:
                check_picture_size(stream.height, stream.width)
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            yield container, stream
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        lacks_support = isinstance(error, NotImplementedError | av.error.PatchWelcomeError)
        cause = "uses a feature that PyAV lacks" if lacks_support else "is damaged or cut short"
        raise UndecodableVideo(f"the video {cause} ({error.strerror})") from None


def video_streams(container: Any) -> list[Any]:
    """The container's video streams, excluding cover art."""
    import av

    cover = av.stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if not stream.disposition & cover]


def packets(container: Any, stop: Event, *streams: Any) -> Iterator[Any]:
    """Yield the packets of `streams`, or of all streams if none is given.

    Each stream ends with an empty packet, which drains its decoder.
    """
    # After the empty packets, PyAV may fail to look up a stream that began late in the file.
    with suppress(IndexError):
        for packet in container.demux(*streams):
            if stop.is_set():
                raise InterruptedError("stopped")
            yield packet
