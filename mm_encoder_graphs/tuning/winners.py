"""From timings to a choice."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import geometric_mean
from typing import NamedTuple

from .table import Size
from .trials import Trial, TuningJob

MIN_GAIN = 1.03  # a smaller one may be noise

Timings = Mapping[Trial, Mapping[str, list[float]]]


class Winner(NamedTuple):
    trial: Trial
    name: str
    default: str
    speedup: float  # of the timed blocks, over the default


def find_winners(job: TuningJob, timings: Timings, dropped: set[str]) -> list[Winner]:
    """A candidate that failed at any size wins at none."""
    winners = []
    for trial, microseconds in timings.items():
        names = [name for name in job.candidates(trial, dropped) if name in microseconds]
        if names:
            # A ratio then counts the same in each workload, however long that takes.
            times, default = {name: geometric_mean(microseconds[name]) for name in names}, names[0]
            best = min(names, key=times.__getitem__)
            name = best if times[default] >= MIN_GAIN * times[best] else default
            winners.append(Winner(trial, name, default, times[default] / times[name]))
    return winners


def sizes_of(job: TuningJob, winners: list[Winner]) -> list[Size]:
    def choice(tokens: int, unpadded: bool) -> dict[str, str]:
        return {
            trial.stage: name
            for trial, name, _, _ in winners
            if (trial.tokens, trial.unpadded) == (tokens, unpadded)
        }

    return [Size(tokens, choice(tokens, False), choice(tokens, True)) for tokens in job.sizes]
