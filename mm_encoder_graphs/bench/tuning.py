"""Find each stage's fastest candidate at each size: check them all, then time them in blocks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from statistics import geometric_mean
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from ..engine.buffers import Buffers
from ..engine.cases import seeded_randn, stage_case
from ..engine.graphs import FRAME_SLOTS
from ..errors import SelfCheckError, first_line
from ..kernels.registry import applicable, defaults, kernels_for, stages_of
from ..kernels.target import Target
from ..tower.layers import Parts, Tower, target_for
from ..tower.layout import LayoutFormat
from ..tower.random_weights import random_tower
from ..tower.spec import Grid, TowerSpec
from ..tuning_tables import PATCHES, SizeChoice, timed_tokens
from .isolation import CANDIDATE_SECONDS, Journal, run_isolated
from .timing import time_candidates

# Four blocks' weights overflow a GPU's L2 cache, as the whole tower's do.
BLOCKS = {"cuda": 4, "cpu": 1}
ROWS_PER_SAMPLE = 2048  # small sizes repeat, so that waiting for the device is negligible
SMALL_FRAME_SIDE, BATCH_FRAME_SIDE = 8, 12  # in tokens
# Smaller gains may be noise. A stage is only part of a block, so the second threshold applies to
# the gains of all stages together.
MIN_STAGE_GAIN, MIN_TOTAL_GAIN = 1.01, 1.03


class Trial(NamedTuple):
    tokens: int
    stage: str
    unpadded: bool  # whether the MLP is unpadded, as when `accelerate` borrows it


Timings = Mapping[Trial, Mapping[str, list[float]]]  # microseconds, by candidate and workload


class Winner(NamedTuple):
    trial: Trial
    name: str
    default: str
    speedup: float  # of the timed blocks, over the default


@dataclass(frozen=True)
class TuningJob:
    spec: TowerSpec
    parts: Parts
    device: torch.device
    dtype: torch.dtype
    uses_triton: bool
    largest_budget: int

    @property
    def sizes(self) -> list[int]:
        largest = self.spec.tokens(self.spec.grid_for(self.largest_budget))
        return sorted({min(size, largest) for size in timed_tokens(self.spec, self.device.type)})

    def target(self, unpadded: bool = False) -> Target:
        target = target_for(self.spec, self.device, self.dtype, self.uses_triton)
        return replace(target, unpadded_mlp=unpadded)

    def trials(self) -> list[Trial]:
        """One trial for each size and each stage that has more than one candidate."""
        stages = [(stage, False) for stage in stages_of(self.target())]
        if self.spec.mlp_width != self.spec.padded_mlp_width:
            stages += [("mlp_up", True), ("mlp_down", True)]
        return [
            Trial(tokens, stage, unpadded)
            for tokens in self.sizes
            for stage, unpadded in stages
            if len(applicable(stage, self.target(unpadded))) > 1
        ]

    def candidates(self, trial: Trial, dropped: set[str]) -> list[str]:
        """The trial's candidates that have not failed, with the default first."""
        target, rows = self.target(trial.unpadded), self.spec.rows_for(trial.tokens)
        names = dict.fromkeys(defaults(trial.stage, target, rows) + applicable(trial.stage, target))
        return [name for name in names if f"{trial.stage} {name}" not in dropped]


def tune(job: TuningJob) -> Journal:
    """Run the trials. The journal has their "timings", which lack some if the run ended early."""
    journal = Journal(job.device, {"timings": {}}, limit=CANDIDATE_SECONDS[job.device.type])
    try:
        if job.trials():
            run_isolated(partial(run_trials, job), journal)
    except (RuntimeError, ChildProcessError) as error:  # no memory for a large size, say
        if not (journal.results["timings"] or journal.failures):
            raise
        journal.record_failure("the remaining trials", "set-up", first_line(error), fatal=True)
    return journal


def dropped_candidates(journal: Journal) -> set[str]:
    """A candidate that failed at any size is tried at no other, and wins at none."""
    return {failure["who"] for failure in journal.failures}


@torch.no_grad()
def run_trials(job: TuningJob, journal: Journal) -> None:
    timings = journal.results["timings"]
    remaining = [trial for trial in job.trials() if trial not in timings]
    with tqdm(desc="tuning", initial=len(timings), total=len(job.trials()), unit="stage") as bar:
        for tokens, group in groupby(remaining, key=lambda trial: trial.tokens):
            trials = list(group)
            # All checks come first, since every stage runs while one of them is timed.
            for trial in trials:
                bar.set_postfix_str(f"checking {trial.stage} at {tokens:,} tokens")
                _check(job, trial, journal)
            for trial in trials:
                bar.set_postfix_str(f"timing {trial.stage} at {tokens:,} tokens")
                timings[trial] = _time(job, trial, journal)
                journal.save()
                bar.update()


def _check(job: TuningJob, trial: Trial, journal: Journal) -> None:
    target, rows = job.target(trial.unpadded), job.spec.rows_for(trial.tokens)
    case, launch_of = stage_case(trial.stage, job.spec, target, job.device, rows)
    exact, names = case.fp32_result(), job.candidates(trial, dropped_candidates(journal))
    checks = {name: partial(case.check, launch_of(name), exact) for name in names}
    journal.attempt_each(checks, f"its check at {trial.tokens:,} tokens", f"{trial.stage} ")


def _time(job: TuningJob, trial: Trial, journal: Journal) -> dict[str, list[float]]:
    depth, dropped = BLOCKS[job.device.type], dropped_candidates(journal)
    target, stage_defaults = job.target(trial.unpadded), {}
    for stage in stages_of(target):
        if not (names := job.candidates(trial._replace(stage=stage), dropped)):
            raise SelfCheckError(f"every candidate for {stage} has failed, so no block can run")
        stage_defaults[stage] = names[0]
    spec = replace(
        job.spec,
        depth=depth,
        frame_blocks=tuple(range(depth)) if trial.stage == "frame_attention" else (),
        deepstack_blocks=(),
        # A small head, so that the blocks dominate the time. Pooling keeps the blocks' width.
        out_width=job.spec.width if job.spec.pooled else 64,
    )
    tower = random_tower(spec, job.parts, job.device, job.dtype, not trial.unpadded)
    workloads = _buffers(tower, trial)
    launches = {
        name: [
            partial(buffers.run, tower, kernels_for(target, stage_defaults | {trial.stage: name}))
            for buffers in workloads
        ]
        for name in job.candidates(trial, dropped)
    }
    repeats = max(1, ROWS_PER_SAMPLE // max(spec.rows_for(trial.tokens), PATCHES["cuda"][0]))
    during = f"its timing at {trial.tokens:,} tokens"
    each = partial(journal.attempt_each, during=during, prefix=f"{trial.stage} ")
    return time_candidates(launches, job.device, repeats, each)


def _buffers(tower: Tower, trial: Trial) -> list[Buffers]:
    """One set of buffers for each workload. The sets share everything but their layout."""
    spec = tower.spec
    frames = spec.grid_for(trial.tokens)[0] if spec.tile else min(trial.tokens, FRAME_SLOTS)
    layout = LayoutFormat(spec, trial.tokens, frames)
    shared = Buffers.allocate(layout, tower.device, tower.dtype)
    shared.pixels.copy_(seeded_randn(tower.device, tower.dtype)(*shared.pixels.shape))
    workloads = []
    for grid in _grids(trial, spec):
        packed = torch.empty(layout.size, dtype=torch.int32, device="cpu")
        layout.write([grid], packed.numpy())
        workloads.append(replace(shared, layout=packed.to(tower.device)))
    return workloads


def _grids(trial: Trial, spec: TowerSpec) -> Iterable[Grid]:
    """The workloads of a trial.

    A graph serves one large frame as well as many small ones, but only attention's time differs.
    """
    if spec.tile:
        return [spec.grid_for(trial.tokens)]
    merge = spec.merge

    def frames(side: int) -> Grid:
        return trial.tokens // side**2, side * merge, side * merge

    height = math.isqrt(trial.tokens)
    whole = 1, height * merge, trial.tokens // height * merge
    # Small frames make attention cheap, so that the other stages dominate the time.
    if trial.stage != "frame_attention":
        return [frames(SMALL_FRAME_SIDE) if height >= SMALL_FRAME_SIDE else whole]
    batch = frames(BATCH_FRAME_SIDE)
    return [whole, batch] if batch[0] > 1 else [whole]


def find_winners(job: TuningJob, timings: Timings, dropped: set[str]) -> list[Winner]:
    """The winner of each trial, which is its default unless another is clearly faster."""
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
