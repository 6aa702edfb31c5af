"""Check every candidate at each size, then time it in real blocks, one stage at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch

from ..engine.buffers import Buffers
from ..engine.cases import seeded_randn, stage_case
from ..engine.graphs import FRAME_SLOTS
from ..errors import SelfCheckError
from ..kernels.registry import applicable, defaults, kernels_for, stages_of
from ..kernels.target import Target
from ..tower.layers import Parts, Tower, target_for
from ..tower.layout import LayoutFormat
from ..tower.random_weights import random_tower
from ..tower.spec import Grid, TowerSpec
from ..tuning_tables import PATCHES, timed_tokens
from .isolation import CANDIDATE_SECONDS, Journal
from .timing import time_candidates

# Four blocks' weights overflow a GPU's L2 cache, as the whole tower's do.
BLOCKS = {"cuda": 4, "cpu": 1}
ROWS_PER_SAMPLE = 2048  # small sizes repeat, so that waiting for the device is negligible
SMALL_FRAME_SIDE, BATCH_FRAME_SIDE = 8, 12  # in tokens


class Trial(NamedTuple):
    tokens: int
    stage: str
    unpadded: bool  # whether the MLP is unpadded, as when `accelerate` borrows it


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


def run_trials(job: TuningJob, journal: Journal) -> None:
    """Fills `journal.results["timings"]` with each trial's microseconds, by candidate."""
    timings = journal.results.setdefault("timings", {})
    with torch.no_grad():
        for _, at_size in groupby(job.trials(), key=lambda trial: trial.tokens):
            trials = [trial for trial in at_size if trial not in timings]
            # All checks come first, since every stage runs while one of them is timed.
            for trial in trials:
                _check(job, trial, journal)
            for trial in trials:
                timings[trial] = _time(job, trial, journal)
                journal.save()


def _check(job: TuningJob, trial: Trial, journal: Journal) -> None:
    rows, limit = job.spec.rows_for(trial.tokens), CANDIDATE_SECONDS[job.device.type]
    target, during = job.target(trial.unpadded), f"its check at {trial.tokens:,} tokens"
    case, launch_of = stage_case(trial.stage, job.spec, target, job.device, rows)
    exact = case.fp32_result()
    for name in job.candidates(trial, journal.failed()):
        with journal.attempt(f"{trial.stage} {name}", during, limit):
            case.check(launch_of(name), exact)


def _time(job: TuningJob, trial: Trial, journal: Journal) -> dict[str, list[float]]:
    depth, dropped = BLOCKS[job.device.type], journal.failed()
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
    during, limit = f"its timing at {trial.tokens:,} tokens", CANDIDATE_SECONDS[job.device.type]
    return time_candidates(
        launches,
        job.device,
        repeats=max(1, ROWS_PER_SAMPLE // max(spec.rows_for(trial.tokens), PATCHES["cuda"][0])),
        guard=lambda name: journal.attempt(f"{trial.stage} {name}", during, limit),
    )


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
