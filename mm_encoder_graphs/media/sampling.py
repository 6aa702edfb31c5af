"""Which of a video's frames are kept."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from typing import Any

from .limits import checked_count, checked_rate


@dataclass(frozen=True)
class Sampling:
    """The options for sampling a video. A field that is None takes the checkpoint's value."""

    fps: float | None = None
    max_frames: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "fps", checked_rate("fps", self.fps))
        object.__setattr__(self, "max_frames", checked_count("max_frames", self.max_frames))

    def fixed_count(self, processor: Any) -> int | None:
        """The checkpoint's `num_frames`, where it applies."""
        return processor.num_frames if self.fps is None and processor.do_sample_frames else None

    def indices(self, processor: Any, total: int, rate: float) -> list[int]:
        """Which of a file's `total` frames, at `rate` a second, a video processor keeps."""
        count = self.fixed_count(processor)
        fps = self.fps or (processor.fps if processor.do_sample_frames and not count else None)
        return _sample(processor, total, rate, fps, count, self.max_frames or processor.max_frames)

    def indices_of_decoded(self, processor: Any, total: int, rate: float | None) -> list[int]:
        """The indices to keep of frames that the caller has decoded.

        The default is all of them, since the caller may have sampled them already.
        """
        if self.fps is None:
            return _sample(processor, total, rate, None, None, self.max_frames or total)
        if rate is None:
            raise ValueError("fps needs the rate of the given frames; pass it as frame_rate")
        return self.indices(processor, total, rate)


def _sample(
    processor: Any, total: int, rate: float | None, fps: float | None, count: int | None, limit: int
) -> list[int]:
    from transformers.video_utils import VideoMetadata

    limit = min(limit, total)
    group_size = processor.temporal_patch_size
    if limit < group_size or (fps is None and min(count or total, limit) == total):
        return list(range(limit))  # the processors refuse less than one temporal group
    # Use a copy: processors read some of these settings only from their attributes, and other
    # threads share this one.
    sampler = copy(processor)
    options = {}
    sampler.fps, sampler.num_frames, sampler.max_frames = fps, None, limit
    if count is not None and count < limit:
        options = {"num_frames": max(group_size, count)}
    elif fps is None:
        sampler.num_frames = limit - limit % group_size
    chosen = sampler.sample_frames(VideoMetadata(total, rate), **options).tolist()
    # Qwen2-VL's sampler uses a floating-point stride, which can add an index past the end.
    return [index for index in chosen if index < total][:limit]
