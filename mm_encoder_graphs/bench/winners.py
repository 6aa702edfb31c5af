"""Choose each stage's kernel from the timings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from statistics import geometric_mean
from typing import NamedTuple

from ..tuning_tables import SizeChoice
from .trials import Trial, TuningJob

# Smaller gains may be noise. A stage is only part of a block, so the second threshold applies to
# the gains of all stages together.
MIN_STAGE_GAIN, MIN_TOTAL_GAIN = 1.01, 1.03

Timings = Mapping[Trial, Mapping[str, list[float]]]


class Winner(NamedTuple):
    trial: Trial
    name: str
    default: str
    speedup: float  # of the timed blocks, over the default


def find_winners(job: TuningJob, timings: Timings, dropped: set[str]) -> list[Winner]:
    """The winner of each trial. A candidate that failed at any size wins at none."""
    winners = []
    for trial, microseconds in timings.items():
        names = [name for name in job.candidates(trial, dropped) if name in microseconds]
        if names:
            # The geometric mean weighs each workload's ratio equally, however long it takes.
            times, default = {name: geometric_mean(microseconds[name]) for name in names}, names[0]
            best = min(names, key=times.__getitem__)
            name = best if times[default] >= MIN_STAGE_GAIN * times[best] else default
            winners.append(Winner(trial, name, default, times[default] / times[name]))
    totals = defaultdict[tuple[int, bool], float](lambda: 1.0)
    for trial, _, _, speedup in winners:
        totals[trial.tokens, trial.unpadded] *= speedup
    return [
        winner
        if totals[winner.trial.tokens, winner.trial.unpadded] >= MIN_TOTAL_GAIN
        else winner._replace(name=winner.default, speedup=1.0)
        for winner in winners
    ]


def sizes_of(job: TuningJob, winners: list[Winner]) -> list[SizeChoice]:
    def choice(tokens: int, unpadded: bool) -> dict[str, str]:
        return {
            trial.stage: name
            for trial, name, _, _ in winners
            if (trial.tokens, trial.unpadded) == (tokens, unpadded)
        }

    return [SizeChoice(tokens, choice(tokens, False), choice(tokens, True)) for tokens in job.sizes]
