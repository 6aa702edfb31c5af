"""Open a video file with PyAV, so that FFmpeg can read that file and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event
from typing import Any, BinaryIO

from ..formats import HDR_TRANSFERS, NotMediaError, identify
from ..limits import MAX_PIXELS, check_picture_size


class UndecodableVideo(ValueError):
    """FFmpeg raised an error for this video."""


@contextmanager
def opened_video(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    """Open a video, and yield its container and its video stream."""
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
            if stream.codec_context.color_trc in HDR_TRANSFERS and pyav_release() < 18:
                raise ValueError(
                    "the video is HDR, which needs PyAV 18 or later: pip install -U av"
                )
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            yield container, stream
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        lacks_support = isinstance(error, NotImplementedError | av.error.PatchWelcomeError)
        cause = "uses a feature that PyAV lacks" if lacks_support else "is damaged or cut short"
        raise UndecodableVideo(f"the video {cause} ({error.strerror})") from None


def pyav_release() -> int:
    import av

    return int(av.__version__.partition(".")[0])


def alpha_decoder(stream: Any) -> Any:
    """libvpx, if this is a WebM stream with transparency, which FFmpeg's own decoders drop."""
    import av

    name = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(stream.codec_context.name)
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    return av.CodecContext.create(name, "r") if name and tags.get("alpha_mode") == "1" else None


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
