"""Run a call on an engine's graphs and keep the stats. The runtime serialises the calls."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..capture.buffers import Buffers
from ..capture.config import CaptureConfig
from ..capture.engine import Engine
from ..capture.pixel_slices import PixelSlice
from ..tower.layout import LayoutFormat
from ..tower.spec import Grid
from .overflow import refuse_overflow
from .planner import Planner
from .staging import Item, slices_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stats:
    """Counts since start-up, excluding start-up's own runs."""

    graphs: int = 0
    replays: int = 0
    eager_items: int = 0  # items with at least one frame that ran without a graph
    real_tokens: int = 0  # tokens returned, replayed or eager
    padded_tokens: int = 0  # padding tokens that the replays also computed
    stock_calls: int = 0  # calls that `accelerate` left to transformers' own tower


class GraphRunner:
    def __init__(
        self,
        engine: Engine,
        config: CaptureConfig,
        normalisation: Sequence[Tensor | None],
        tuning: Path | None,
        stats: Stats,
    ) -> None:
        self.engine, self._normalisation, self._tuning = engine, normalisation, tuning
        self.stats = replace(stats, graphs=len(engine.graphs))
        capacities = [graph.plan.capacity for graph in engine.graphs]
        spec = engine.tower.spec
        self.planner = Planner(capacities, config.budgets(spec)[-1], spec)
        self._logged_causes: set[str] = set()

    def encode(self, items: Sequence[Item], hidden_states: list[Tensor] | None = None) -> Tensor:
        """Return [outputs, tokens, out width], in memory that the caller owns.

        If `hidden_states` is given, each step appends its part of the head's `last_hidden_state`.
        """
        engine, tower, spec = self.engine, self.engine.tower, self.engine.tower.spec
        steps = self.planner.plan(tuple(item.grid for item in items))
        tokens = sum(step.tokens for step in steps)
        result = torch.empty(
            spec.outputs, tokens, spec.out_width, device=tower.device, dtype=tower.dtype
        )
        replays, padding, eager_items = 0, 0, set[int]()
        for step in steps:
            out = result[:, step.first_token : step.first_token + step.tokens]
            slices = slices_of(items, step, self._normalisation)
            grids = [span.grid for span in step.spans]
            if step.graph is None:
                buffers = self._run_eagerly(slices, grids, out)
                eager_items.update(span.item for span in step.spans)
            else:
                plan, kernels, buffers, replay = engine.graphs[step.graph]
                engine.fill(buffers, kernels, slices, grids)
                replay()
                out.copy_(buffers.out[:, : step.tokens])
                replays, padding = replays + 1, padding + plan.capacity.tokens - step.tokens
            if hidden_states is not None:
                rows = spec.rows_for(step.tokens)
                hidden_states.append(tower.head.last_hidden_state(buffers.scratch, rows))
            del buffers  # so that two eager steps' buffers are never held at once
            if tower.dtype == torch.float16:
                refuse_overflow(spec, step, items, out)
        self.stats = Stats(
            len(engine.graphs),
            self.stats.replays + replays,
            self.stats.eager_items + sum(_is_first_part(items[index]) for index in eager_items),
            self.stats.real_tokens + tokens,
            self.stats.padded_tokens + padding,
        )
        return result

    def _run_eagerly(self, slices: list[PixelSlice], grids: list[Grid], out: Tensor) -> Buffers:
        tower, tokens = self.engine.tower, out.shape[1]
        layout = LayoutFormat(tower.spec, tokens, sum(grid[0] for grid in grids), grids)
        longest = max(tower.spec.tokens((1, height, width)) for _, height, width in grids)
        self._log_why_eager(longest)
        buffers = Buffers.allocate(
            layout, tower.device, tower.dtype, tower.spec.rows_for(longest), out
        )
        kernels = self.engine.kernels_at(tokens)
        self.engine.fill(buffers, kernels, slices, grids)
        buffers.run(tower, kernels)
        return buffers

    def _log_why_eager(self, frame_tokens: int) -> None:
        graphs = self.engine.graphs
        level = logging.WARNING
        frame = f"a frame of {frame_tokens:,} tokens"
        if not graphs:
            level, frame, cause = logging.INFO, "every item", "the recorder is 'none'"
        elif frame_tokens > (largest := graphs[-1].plan.capacity.tokens):
            cause = f"the largest holds {largest:,}; raise max_tokens, or add a larger budget"
        else:
            limit = self.planner.padding_limit
            cause = f"each would pad it by {limit:,} tokens or more; add a nearer budget"
        if cause not in self._logged_causes:
            self._logged_causes.add(cause)
            logger.log(level, "%s runs without a graph: %s", frame, cause)

    @staticmethod
    def idle_info() -> dict[str, Any]:
        return {"kernels": None, "recorder": "none", "tuning": None, "graphs": []}

    def info(self) -> dict[str, Any]:
        recorder = self.engine.recorder
        return {
            "kernels": self.engine.kernels_at(0).name,
            "recorder": recorder.name if recorder else "none",
            "tuning": self._tuning and str(self._tuning),
            "graphs": [
                {
                    "budgets": list(plan.budgets),
                    "capacity": plan.capacity.tokens,
                    "kernels": dict(kernels.choice),
                }
                for plan, kernels, _, _ in self.engine.graphs
            ],
        }

    def describe(self) -> str:
        info, graphs = self.info(), self.engine.graphs
        text = f"{info['kernels']} kernels"
        if self._tuning:
            text += f" from the table {info['tuning']!r}"
        elif info["kernels"] == "triton":
            text += " (defaults; `mm-encoder-graphs tune` may find faster kernels)"
        if not graphs:
            return f"{text}, no graphs"
        budgets = [budget for graph in graphs for budget in graph.plan.budgets]
        return (
            f"{text}, {len(graphs)} {info['recorder']} graphs "
            f"on {graphs[-1].buffers.nbytes / 2**20:.0f} MiB of buffers, budgets {budgets}"
        )


def _is_first_part(item: Item) -> bool:
    """A video that is split over several calls is counted only in the first."""
    return item.part_of is None or item.part_of.first_frame == 0
