"""The shared engine: capture graphs on one set of buffers, then stage, replay and copy out.

It holds no lock. Its owner makes one call at a time, inside `transfer.turn()`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..adapters.base import Adapter
from ..kernels import Kernels
from ..tower.layers import Tower
from ..tower.layout import LayoutFormat
from ..tower.spec import Grid
from .buffers import Buffers
from .graphs import GraphPlan
from .overflow import refuse_overflow
from .pixel_sources import Piece, PixelSource
from .planner import Planner
from .recorder import Recorder, Run
from .transfer import Transfer


@dataclass(frozen=True)
class Stats:
    """Counts since start-up, without start-up's own runs."""

    graphs: int = 0
    replays: int = 0
    eager_items: int = 0  # items of which any frame ran without a graph
    real_tokens: int = 0  # tokens returned, replayed or eager
    padded_tokens: int = 0  # tokens that replays computed beyond those


class Graph(NamedTuple):
    plan: GraphPlan
    buffers: Buffers
    replay: Run


class Engine:
    def __init__(
        self,
        adapter: Adapter,
        tower: Tower,
        kernels: Kernels,
        transfer: Transfer,
        eager_tokens: int,
    ) -> None:
        self.adapter, self.tower, self.kernels, self.transfer = adapter, tower, kernels, transfer
        self._eager_tokens = eager_tokens
        self.recorder: Recorder | None = None
        self.stats = Stats()
        self._route_to([])

    def _route_to(self, graphs: list[Graph]) -> None:
        self.graphs = graphs
        capacities = [graph.plan.capacity for graph in graphs]
        self.planner = Planner(capacities, self._eager_tokens, self.tower.spec.patches_per_token)

    def capture(
        self, recorder: Recorder, plans: Sequence[GraphPlan], progress: bool = False
    ) -> None:
        """Record every graph, largest first, so that the smaller ones reuse its pool."""
        tower, self.recorder = self.tower, recorder
        formats = [LayoutFormat(tower.spec, p.capacity.tokens, p.capacity.frames) for p in plans]
        shared = Buffers.allocate(formats[-1], tower.device, tower.dtype)
        largest_first = list(zip(plans, formats, strict=True))[::-1]
        graphs = [
            self._record(recorder, plan, shared.prefix(layout))
            for plan, layout in tqdm(largest_first, "capturing", unit="graph", disable=not progress)
        ]
        self._route_to(graphs[::-1])

    def _record(self, recorder: Recorder, plan: GraphPlan, buffers: Buffers) -> Graph:
        # Dummy items past the frame slots are left as padding.
        grids = [(t, h, w) for t, h, w in plan.dummy.grid_thw[: plan.capacity.frames].tolist()]
        rows = sum(t * h * w for t, h, w in grids)
        self.stage(buffers, [Piece(plan.dummy.pixel_values[:rows].flatten(1), None)], grids)
        return Graph(plan, buffers, recorder.record(lambda: buffers.run(self.tower, self.kernels)))

    def release(self) -> None:
        """Drop all graphs and their buffers. Later calls run eagerly."""
        self.transfer.wait()
        if self.recorder is not None:
            self.recorder.release()
        self.recorder = None
        self._route_to([])

    def encode(self, source: PixelSource, grids: tuple[Grid, ...]) -> Tensor:
        """[outputs, tokens, out width], in memory that the caller owns."""
        tower, spec, steps = self.tower, self.tower.spec, self.planner.plan(grids)
        tokens = sum(step.tokens for step in steps)
        result = torch.empty(
            spec.outputs, tokens, spec.out_width, device=tower.device, dtype=tower.dtype
        )
        replays, padding, eager_items = 0, 0, set[int]()
        for step in steps:
            out = result[:, step.first_token : step.first_token + step.tokens]
            pieces, step_grids = source.pieces(step), [span.grid for span in step.spans]
            if step.graph is None:
                self._run_eagerly(pieces, step_grids, out)
                eager_items.update(span.item for span in step.spans)
            else:
                graph = self.graphs[step.graph]
                self.stage(graph.buffers, pieces, step_grids)
                graph.replay()
                out.copy_(graph.buffers.out[:, : step.tokens])
                replays, padding = replays + 1, padding + graph.plan.capacity.tokens - step.tokens
            if tower.dtype == torch.float16:
                refuse_overflow(spec, step, pieces, out)
        self.stats = Stats(
            len(self.graphs),
            self.stats.replays + replays,
            self.stats.eager_items + len(eager_items),
            self.stats.real_tokens + tokens,
            self.stats.padded_tokens + padding,
        )
        return result

    def _run_eagerly(self, pieces: list[Piece], grids: list[Grid], out: Tensor) -> None:
        tower = self.tower
        layout = LayoutFormat(tower.spec, out.shape[1], sum(grid[0] for grid in grids))
        longest = max(tower.spec.tokens((1, height, width)) for _, height, width in grids)
        buffers = Buffers.allocate(layout, tower.device, tower.dtype, longest, out)
        self.stage(buffers, pieces, grids)
        buffers.run(tower, self.kernels)

    def stage(self, buffers: Buffers, pieces: list[Piece], grids: list[Grid]) -> None:
        """Write pixels and layout. Nothing of an earlier call stays within the graph's reach."""
        spec, row = self.tower.spec, 0
        on_device = self.transfer.upload([piece.data for piece in pieces], self.tower.dtype)
        for data, (_, table) in zip(on_device, pieces, strict=True):
            if table is None:
                rows = len(data)
                buffers.pixels[row : row + rows].copy_(data)
            else:
                patches = Piece(data, table).as_patches(spec)
                rows = patches.numel() // spec.patch_features
                self.kernels.write_pixels(patches, table, buffers.pixels[row : row + rows])
            row += rows
        if row < len(buffers.pixels):
            buffers.pixels[row:].zero_()

        packed = self.transfer.layout_array(buffers.format.size)
        self.adapter.prepare_replay_inputs(grids, buffers.format, packed.numpy())
        buffers.layout.copy_(packed, non_blocking=True)
