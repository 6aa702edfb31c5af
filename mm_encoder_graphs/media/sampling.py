"""Which of a video's frames are kept."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from .limits import checked_count, checked_rate, checked_seconds

_QWEN_FPS = 2.0
_DEFAULT_MAX_FRAMES = 768  # for a processor that has no such setting
_MAX_SCHEDULED_FRAMES = 1 << 21  # a processor with a schedule may list the time of every frame
_JITTER_SECONDS = 0.25
_TICK_RATE = 1000  # a variable frame rate is sampled as a video of this constant one
_HALF_TICK = 0.5 / _TICK_RATE  # many containers round their times to milliseconds

# The indices of the sampled frames, ascending. A frame that stays on screen is sampled again, and
# its list has the times of those repeats.
Samples = dict[int, list[float]]


class Timeline(NamedTuple):
    """When a video's frames appear, in seconds after its first."""

    total: int  # frames
    rate: float  # mean frames a second
    stated_rate: float  # by the container
    times: Sequence[float] | None  # None if they are not known, and taken to be even
    end: float  # when the last frame goes, if `times` are known
    cuts_a_still: bool = (
        False  # a window's edge does, so its frames are uneven whatever their times
    )

    @property
    def is_variable(self) -> bool:
        if self.times is None or self.total < 2:
            return False
        step = self.times[-1] / (self.total - 1)
        drift = max(abs(time - index * step) for index, time in enumerate(self.times))
        is_last_held = self.end - self.total * step > _JITTER_SECONDS
        is_uneven = drift >= min(step, _JITTER_SECONDS) or is_last_held or self.cuts_a_still
        return bool(step) and is_uneven

    @property
    def duration(self) -> float:
        return self.end if self.is_variable else self.total / self.rate

    def window(self, start: float, end: float) -> Window:
        """The frames that appear from `start` and before `end`, as a video of their own."""
        times = self.times or [index / self.rate for index in range(self.total)]
        length = self.end if self.times else self.total / self.rate
        if start >= length - _HALF_TICK:
            raise ValueError(f"start = {start:g} is not before the video's end, at {length:.3f} s")
        first, stop = (bisect_left(times, time - _HALF_TICK) for time in (start, end))
        stop = max(stop, 1)
        shown = list(times[first:stop])
        if begins_in_a_still := not shown or shown[0] - start > _JITTER_SECONDS:
            first, shown = first - 1, [start, *shown]
        last_goes = times[stop] if stop < self.total else length
        own = Timeline(
            len(shown),
            mean_rate(len(shown), shown[-1] - shown[0], self.stated_rate),
            self.stated_rate,
            [time - shown[0] for time in shown],
            min(end, last_goes) - shown[0],
            begins_in_a_still or last_goes - end > _JITTER_SECONDS,
        )
        return Window(first, shown, own)


class Window(NamedTuple):
    first: int  # its first frame's index in the whole video
    times: list[float]  # of its frames in the whole video
    timeline: Timeline


def mean_rate(frames: int, span: float, stated_rate: float) -> float:
    """Frames a second. The stated rate wins if it is near, as timestamps are rounded."""
    measured = (frames - 1) / span if span else stated_rate
    return stated_rate if math.isclose(stated_rate, measured, rel_tol=0.02) else measured


@dataclass(frozen=True)
class Sampling:
    """The options for sampling a video. A field that is None takes the checkpoint's value."""

    fps: float | None = None
    max_frames: int | None = None
    start: float | None = None  # in seconds
    end: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "fps", checked_rate("fps", self.fps))
        object.__setattr__(self, "max_frames", checked_count("max_frames", self.max_frames))
        object.__setattr__(self, "start", checked_seconds("start", self.start))
        object.__setattr__(self, "end", checked_seconds("end", self.end))
        if self.end is not None and self.end <= (self.start or 0):
            raise ValueError(f"end = {self.end:g} must be after start = {self.start or 0:g}")

    @property
    def window(self) -> tuple[float, float] | None:
        """The start and the end, unless they are the video's own."""
        return (self.start or 0, self.end or math.inf) if self.start or self.end else None

    def samples(self, processor: Any, timeline: Timeline) -> Samples:
        """Sample a file, or a window of it, evenly in time."""
        total, rate, duration = timeline.total, timeline.rate, timeline.end
        times = timeline.times if timeline.is_variable else None
        if self._keeps_all(processor, timeline):
            return {index: [] for index in range(total)}
        if not times:
            indices = self.indices(processor, total, rate)
            samples: Samples = {index: [] for index in indices}
            if has_schedule(processor) and len(indices) > len(samples):  # it fills the last group
                samples[indices[-1]].append(indices[-1] / rate)
            return samples
        samples = Samples()
        for tick in self.indices(processor, math.ceil(duration * _TICK_RATE), _TICK_RATE):
            index = bisect_right(times, (tick + 0.5) / _TICK_RATE) - 1
            if index in samples:
                samples[index].append(tick / _TICK_RATE)
            else:
                samples[index] = []
        return samples

    def _keeps_all(self, processor: Any, timeline: Timeline) -> bool:
        """A processor would drop an odd last frame, which in a slide show is a whole slide."""
        if has_schedule(processor):
            is_off = not processor.do_sample_frames and self.fps is None
            return is_off and timeline.total <= (self.max_frames or _DEFAULT_MAX_FRAMES)
        times = timeline.times if timeline.is_variable else None
        fps, count, limit = self._resolved(processor)
        shortest = min(b - a for a, b in pairwise(times)) if times else 1 / timeline.rate
        may_keep_all = timeline.total <= limit and not count and (times or self.fps is None)
        return bool(may_keep_all) and (fps is None or round(fps * shortest, 1) >= 1)

    def indices(self, processor: Any, total: int, rate: float) -> list[int]:
        """Which of `total` frames, at a constant `rate` a second, a video processor keeps."""
        if has_schedule(processor):
            limit = self.max_frames or _DEFAULT_MAX_FRAMES
            return _thinned(_scheduled(processor, total, rate, self.fps), limit)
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
        if self.fps is None and has_schedule(processor):
            return _thinned(range(total), self.max_frames or total)
        if self.fps is None:
            return _sample(processor, total, rate, None, None, self.max_frames or total)
        if rate is None:
            raise ValueError("fps needs the rate of the given frames; pass it as frame_rate")
        return self.indices(processor, total, rate)


def has_schedule(processor: Any) -> bool:
    """Whether it picks a rate or a count by the video's duration, and takes no `max_frames`."""
    return not hasattr(type(processor), "max_frames")


def _scheduled(processor: Any, total: int, rate: float, fps: float | None) -> Sequence[int]:
    """Some schedules ignore `fps`, so a caller's is applied here, by the others' rule."""
    from transformers.video_utils import VideoMetadata

    if fps is not None and fps < rate:
        count = max(1, math.floor(total / rate * fps))
        step = -(-count // _MAX_SCHEDULED_FRAMES)
        return [min(total - 1, math.ceil(index * rate / fps)) for index in range(0, count, step)]
    if fps is not None or not processor.do_sample_frames:
        return range(total)
    step = -(-total // _MAX_SCHEDULED_FRAMES)
    metadata = VideoMetadata(total // step, rate / step, duration=total / rate)
    return [step * index for index in processor.sample_frames(metadata).tolist()] or [0]


def _thinned(indices: Sequence[int], limit: int) -> list[int]:
    """At most `limit` of them, spread evenly from the first to the last."""
    if len(indices) <= limit:
        return list(indices)
    return [indices[n * (len(indices) - 1) // max(1, limit - 1)] for n in range(limit)]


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
