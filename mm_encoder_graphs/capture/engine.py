"""The shared engine: one tower, the kernels for each size, and graphs on one set of buffers."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tqdm.auto import tqdm

from ..kernels.registry import Kernels
from ..tower.layers import Tower
from ..tower.layout import LayoutFormat
from .buffers import Buffers
from .pixel_slices import FillBuffers, PixelSlice
from .plans import GraphPlan
from .recorders import Recorder, Run


class Graph(NamedTuple):
    plan: GraphPlan
    kernels: Kernels
    buffers: Buffers
    replay: Run


class Engine:
    """`kernels` maps a size in tokens to the checked kernels for runs of up to that size."""

    def __init__(self, tower: Tower, kernels: Mapping[int, Kernels], fill: FillBuffers) -> None:
        self.tower, self.fill = tower, fill
        self._kernels, self._sizes = kernels, sorted(kernels)
        self.recorder: Recorder | None = None
        self.graphs: list[Graph] = []

    def kernels_at(self, tokens: int) -> Kernels:
        index = min(bisect_left(self._sizes, tokens), len(self._sizes) - 1)
        return self._kernels[self._sizes[index]]

    def capture(
        self, recorder: Recorder, plans: Sequence[GraphPlan], progress: bool = False
    ) -> None:
        """Record every graph, largest first, so that the smaller ones reuse its pool."""
        tower = self.tower
        self.recorder = recorder
        formats = [LayoutFormat(tower.spec, p.capacity.tokens, p.capacity.frames) for p in plans]
        shared = Buffers.allocate(formats[-1], tower.device, tower.dtype)
        largest_first = list(zip(plans, formats, strict=True))[::-1]
        self.graphs = [
            self._record(recorder, plan, shared.prefix(layout))
            for plan, layout in tqdm(largest_first, "capturing", unit="graph", disable=not progress)
        ][::-1]

    def _record(self, recorder: Recorder, plan: GraphPlan, buffers: Buffers) -> Graph:
        # Dummy items past the frame slots are left as padding.
        grids = [(t, h, w) for t, h, w in plan.dummy.grid_thw[: plan.capacity.frames].tolist()]
        rows = sum(t * h * w for t, h, w in grids)
        kernels = self.kernels_at(plan.budgets[-1])
        self.fill(
            buffers, kernels, [PixelSlice(plan.dummy.pixel_values[:rows].flatten(1), None)], grids
        )
        replay = recorder.record(lambda: buffers.run(self.tower, kernels))
        return Graph(plan, kernels, buffers, replay)

    def release(self) -> None:
        """Drop all graphs and their buffers. The device must have finished with them."""
        if self.recorder is not None:
            self.recorder.release()
        self.recorder, self.graphs = None, []
