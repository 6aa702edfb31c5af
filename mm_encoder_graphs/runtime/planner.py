"""Cut a call, at frame boundaries, into replays and eager runs.

Attention never crosses a frame, so every such cut gives the same result. Cuts keep the caller's
order: each step is then one range of rows to copy in, and one to copy out.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

from ..capture.plans import Capacity
from ..tower.spec import Grid, TowerSpec
from .cuts import CutSearch

# A plan's size grows with its frames, so only a few plans of calls longer than this are cached.
SHORT_CALL_FRAMES = 256
SHORT_PLANS, LONG_PLANS = 256, 4


class Span(NamedTuple):
    """Consecutive frames of one item."""

    item: int
    first_frame: int
    grid: Grid


class Step(NamedTuple):
    """One replay or one eager run."""

    graph: int | None  # the graph's index; None for an eager run
    first_token: int
    tokens: int
    spans: tuple[Span, ...]


class Planner:
    """Cuts calls into steps, and caches the recent plans.

    `capacities` must ascend in every field. An eager step holds up to `eager_tokens` tokens, or a
    single larger frame.
    """

    def __init__(self, capacities: Sequence[Capacity], eager_tokens: int, spec: TowerSpec) -> None:
        frame = spec.smallest_frame
        search = CutSearch(capacities, spec.rows(frame) / spec.tokens(frame))
        self.padding_limit = search.padding_limit  # in tokens
        plan = partial(_plan, search, eager_tokens, spec)
        self._short, self._long = lru_cache(SHORT_PLANS)(plan), lru_cache(LONG_PLANS)(plan)

    def plan(self, grids: tuple[Grid, ...]) -> tuple[Step, ...]:
        frames = 0
        for grid in grids:
            frames += grid[0]
        return self._short(grids) if frames <= SHORT_CALL_FRAMES else self._long(grids)


def _plan(
    search: CutSearch, eager_tokens: int, spec: TowerSpec, grids: tuple[Grid, ...]
) -> tuple[Step, ...]:
    items = [item for item, grid in enumerate(grids) for _ in range(grid[0])]
    sizes = [spec.tokens((1, height, width)) for _, height, width in grids]
    starts = list(accumulate(map(sizes.__getitem__, items), initial=0))
    first_frames = list(accumulate((grid[0] for grid in grids), initial=0))
    cuts = search.best_cuts(starts, items, sizes)

    steps, first = [], 0
    while first < len(items):
        if (end := cuts[first]) is not None:
            graph = search.smallest_graph(starts, items, first, end)
        else:
            graph, end = None, first + 1
            while (
                end < len(items)
                and cuts[end] is None
                and starts[end + 1] - starts[first] <= eager_tokens
            ):
                end += 1
        spans = []
        for item in range(items[first], items[end - 1] + 1):
            frames, height, width = grids[item]
            skipped = max(0, first - first_frames[item])
            taken = min(frames, end - first_frames[item]) - skipped
            spans.append(Span(item, skipped, (taken, height, width)))
        steps.append(Step(graph, starts[first], starts[end] - starts[first], tuple(spans)))
        first = end
    return tuple(steps)
