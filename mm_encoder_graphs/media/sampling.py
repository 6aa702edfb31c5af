"""Which of a video's frames are kept."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from .limits import checked_count, checked_rate

_QWEN_FPS = 2.0
_JITTER_SECONDS = 0.25
_TICK_RATE = 1000  # a variable frame rate is sampled as a video of this constant one

# The indices of the sampled frames, ascending. A frame that stays on screen is sampled again, and
# its list has the times of those repeats.
Samples = dict[int, list[float]]


class Timing(NamedTuple):
    total: int  # frames
    rate: float  # mean frames a second
    times: Sequence[float] | None  # when each frame appears, from zero; None at a constant rate
    duration: float


def timing_of(total: int, rate: float, times: Sequence[float] | None, end: float) -> Timing:
    """`end` is when the last frame goes. Without `times`, the rate is taken to be constant."""
    if times is not None and total > 1:
        step = times[-1] / (total - 1)
        drift = max(abs(time - index * step) for index, time in enumerate(times))
        is_last_held = end - total * step > _JITTER_SECONDS
        if step and (drift >= min(step, _JITTER_SECONDS) or is_last_held):
            return Timing(total, rate, times, end)
    return Timing(total, rate, None, total / rate)


@dataclass(frozen=True)
class Sampling:
    """The options for sampling a video. A field that is None takes the checkpoint's value."""

    fps: float | None = None
    max_frames: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "fps", checked_rate("fps", self.fps))
        object.__setattr__(self, "max_frames", checked_count("max_frames", self.max_frames))

    def samples(self, processor: Any, timing: Timing) -> Samples:
        """Sample a file evenly in time."""
        total, rate, times, duration = timing
        fps, count, limit = self._resolved(processor)
        shortest = min(b - a for a, b in pairwise(times)) if times else 1 / rate
        # The processor would drop an odd last frame, which in a slide show is a whole slide.
        may_keep_all = total <= limit and not count and (times or self.fps is None)
        if may_keep_all and (fps is None or round(fps * shortest, 1) >= 1):
            return {index: [] for index in range(total)}
        if not times:
            return {index: [] for index in self.indices(processor, total, rate)}
        samples = Samples()
        for tick in self.indices(processor, math.ceil(duration * _TICK_RATE), _TICK_RATE):
            index = bisect_right(times, (tick + 0.5) / _TICK_RATE) - 1
            if index in samples:
                samples[index].append(tick / _TICK_RATE)
            else:
                samples[index] = []
        return samples

    def indices(self, processor: Any, total: int, rate: float) -> list[int]:
        """Which of `total` frames, at a constant `rate` a second, a video processor keeps."""
        return _sample(processor, total, rate, *self._resolved(processor))

    def _resolved(self, processor: Any) -> tuple[float | None, int | None, int]:
        """The samples a second, or else their number, or neither for all; and the most of them."""
        limit = self.max_frames or processor.max_frames
        if self.fps is not None:
            return self.fps, None, limit
        if processor.do_sample_frames and processor.num_frames:
            return None, processor.num_frames, limit
        if type(processor).do_sample_frames:
            return processor.fps if processor.do_sample_frames else None, None, limit
        # Qwen2-VL's processor leaves sampling to `qwen_vl_utils`, so every checkpoint that it saves
        # has `do_sample_frames` off, and that is no choice of its owner's.
        return processor.fps or _QWEN_FPS, None, limit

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
