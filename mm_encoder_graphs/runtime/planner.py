"""Cut a call, at frame boundaries, into replays and eager runs.

Attention never crosses a frame, so every such cut gives the same result. Cuts keep the caller's
order: each step is then one range of rows to copy in, and one to copy out.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate, groupby
from typing import NamedTuple

from ..capture.plans import Capacity
from ..tower.spec import Grid

# From this many tokens of padding on, a replay is taken to be slower than an eager run.
PADDING_LIMIT = 1024
# A replay reads all the weights once more, which takes about as long as computing this many tokens.
REPLAY_COST = 64


class Span(NamedTuple):
    """Consecutive frames of one item."""

    item: int
    first_frame: int
    grid: Grid


class Step(NamedTuple):
    graph: int | None  # None runs eagerly
    first_token: int
    tokens: int
    spans: tuple[Span, ...]


class Planner:
    """`capacities` ascend in every field. Eager steps hold `eager_tokens`, or one larger frame."""

    def __init__(
        self, capacities: Sequence[Capacity], eager_tokens: int, patches_per_token: int
    ) -> None:
        limits = [[capacity[field] for capacity in capacities] for field in range(3)]
        self.plan = lru_cache(maxsize=256)(partial(_plan, limits, eager_tokens, patches_per_token))


def _plan(
    limits: list[list[int]], eager_tokens: int, patches_per_token: int, grids: tuple[Grid, ...]
) -> tuple[Step, ...]:
    items = [item for item, grid in enumerate(grids) for _ in range(grid[0])]
    sizes = [height * width // patches_per_token for _, height, width in grids]
    starts = list(accumulate((sizes[item] for item in items), initial=0))
    first_frames = list(accumulate((grid[0] for grid in grids), initial=0))
    cuts = _best_cuts(limits, starts, items)

    steps, first = [], 0
    while first < len(items):
        end, graph = cuts[first]
        while (
            graph is None
            and end < len(items)
            and cuts[end][1] is None
            and starts[end + 1] - starts[first] <= eager_tokens
        ):
            end += 1
        spans = tuple(
            Span(item, max(0, first - first_frames[item]), (len(list(run)), *grids[item][1:]))
            for item, run in groupby(items[first:end])
        )
        steps.append(Step(graph, starts[first], starts[end] - starts[first], spans))
        first = end
    return tuple(steps)


def _best_cuts(
    limits: list[list[int]], starts: list[int], items: list[int]
) -> list[tuple[int, int | None]]:
    """For each frame, the end and the graph of the step that best starts there.

    Best is first the fewest eager tokens, then the least work in replays.
    """
    token_limits, frame_limits, item_limits = limits
    count = len(items)

    def smallest_graph(first: int, end: int) -> int:
        return max(
            bisect_left(token_limits, starts[end] - starts[first]),
            bisect_left(frame_limits, end - first),
            bisect_left(item_limits, items[end - 1] - items[first] + 1),
        )

    whole = smallest_graph(0, count) if count else len(token_limits)
    if whole < len(token_limits) and token_limits[whole] - starts[-1] <= REPLAY_COST:
        return [(count, whole)]  # a second replay would cost more than all the padding

    cuts: list[tuple[int, int | None]] = [(first + 1, None) for first in range(count)]
    costs = [(0, 0)] * (count + 1)
    for first in reversed(range(count)):
        eager, work = costs[first + 1]
        best = eager + starts[first + 1] - starts[first], work
        for end in range(first + 1, count + 1):
            graph = smallest_graph(first, end)
            if graph == len(token_limits):
                break
            if token_limits[graph] - (starts[end] - starts[first]) < PADDING_LIMIT:
                cost = costs[end][0], costs[end][1] + token_limits[graph] + REPLAY_COST
                if cost <= best:
                    best, cuts[first] = cost, (end, graph)
        costs[first] = best
    return cuts
