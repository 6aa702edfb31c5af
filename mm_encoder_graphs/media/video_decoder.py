"""Decode a video's packets on several threads, with the frames and errors that one would give."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .limits import MAX_PIXELS

# These decode several frames at once. The others' threads share the slices of one frame, since
# with a frame each they could lose the mark on a damaged one.
_FRAME_THREADS = ("h264", "hevc", "vp9")
_MAX_THREADS = 16  # as FFmpeg advises
_FRAMES_PER_CORE = 2  # a frame's thread spends about half its time waiting for earlier frames
_H264_MAX_DELAY = 16  # frames


class VideoDecoder:
    """The decoder of a stream that has just been opened.

    H.264 marks no damage at all on slice threads, which are PyAV's default. On frame threads it
    copies a frame's mark when it lets the frame out, perhaps before that frame's thread has
    finished. The threads take packets in turn, so a frame is finished once each has had another
    packet. Hence every frame is held back for that long, the last ones too.
    """

    def __init__(self, stream: Any, cores: int) -> None:
        self._stream, self._context = stream, _alpha_decoder(stream) or stream.codec_context
        context, frames_that_fit = self._context, MAX_PIXELS // (stream.width * stream.height or 1)
        takes_frames = context.name in _FRAME_THREADS
        threads = cores * _FRAMES_PER_CORE if takes_frames and cores > 1 else cores
        threads = min(threads, _MAX_THREADS, frames_that_fit // 2)
        self.extra_delay = 0  # in frames
        if context.name == "h264":
            delay = getattr(context, "reorder_depth", _H264_MAX_DELAY)  # an older PyAV lacks it
            if (threads := min(threads, _H264_MAX_DELAY - delay)) > 1:
                context.reorder_depth, self.extra_delay = delay + threads, threads
        # VP8 reports damage in a partition only if it has a second thread.
        context.thread_count = max(2 if context.name == "vp8" else 1, threads)
        context.thread_type = "FRAME" if takes_frames else "SLICE"

    def frames(self, packets: Iterable[Any]) -> Iterator[Any]:
        """Yield all frames of these packets, in the order in which they are shown."""
        import av

        last = None
        for last in (packet for packet in packets if packet.size):
            yield from self._context.decode(last)
        rest = []
        if last is not None and self.extra_delay:
            self._context.skip_frame = "ALL"
            rest = [frame for _ in range(self.extra_delay) for frame in self._context.decode(last)]
            self._context.skip_frame = "DEFAULT"
        end = av.Packet()
        end.time_base = self._stream.time_base
        rest += self._context.decode(end)
        yield from rest

    def restart(self) -> None:
        """Forget all frames, and keep the headers."""
        self._context.flush_buffers()


def has_separate_alpha(stream: Any) -> bool:
    """Whether this is a WebM stream with transparency, which FFmpeg's own decoders drop."""
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    return stream.codec_context.name in ("vp8", "vp9") and tags.get("alpha_mode") == "1"


def _alpha_decoder(stream: Any) -> Any:
    import av

    name = "libvpx" if stream.codec_context.name == "vp8" else "libvpx-vp9"
    return av.CodecContext.create(name, "r") if has_separate_alpha(stream) else None
