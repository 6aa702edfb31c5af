"""Cut a call, at frame boundaries, into replays and eager runs.

Attention never crosses a frame, so every such cut gives the same result. Cuts keep the caller's
order: each step is then one range of rows to copy in, and one to copy out.

The best cuts leave the fewest tokens to eager runs, and then waste the least in replays. Ties go
to the cuts with the longest first step.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..tower.spec import Grid, TowerSpec
from .graphs import Capacity
from .items import Item

# A replay with at least this many rows of padding is assumed to be slower than an eager run.
PADDING_LIMIT = 4096
# A replay reads all the weights once more, which takes about as long as computing this many rows.
REPLAY_COST = 256
# A plan's size grows with its frames, so only a few plans of calls longer than this are cached.
SHORT_CALL_FRAMES = 256
SHORT_PLANS, LONG_PLANS = 256, 4


class Step(NamedTuple):
    """One replay or one eager run: consecutive frames, which may start and end inside an item."""

    graph: int | None  # the graph's index; None for an eager run
    first_token: int
    tokens: int
    first_item: int
    first_frame: int  # within the first item
    grids: tuple[Grid, ...]  # of the frames that it takes from each item

    @property
    def item_indices(self) -> range:
        return range(self.first_item, self.first_item + len(self.grids))

    def take_from(self, items: Sequence[Item]) -> list[Item]:
        taken = [items[index] for index in self.item_indices]
        taken[0] = taken[0].frames(self.first_frame, self.grids[0][0])
        taken[-1] = taken[-1].frames(0, self.grids[-1][0])
        return taken


class Planner:
    """`capacities` must ascend in every field.

    An eager step holds up to `eager_tokens` tokens, or a single larger frame. In the private
    methods, `starts` holds each frame's first token and then the total, and `items` holds the index
    of each frame's item.
    """

    def __init__(self, capacities: Sequence[Capacity], eager_tokens: int, spec: TowerSpec) -> None:
        self._spec, self._eager_tokens = spec, eager_tokens
        self._limits = [list(limits) for limits in zip(*capacities, strict=True)]
        # The search counts tokens, which within one tower are in proportion to rows.
        rows_per_token = spec.rows(spec.smallest_frame) / spec.tokens(spec.smallest_frame)
        self.padding_limit = math.ceil(PADDING_LIMIT / rows_per_token)
        self._replay_cost = math.ceil(REPLAY_COST / rows_per_token)
        if capacities:
            # For each count of tokens, frames and items: the smallest graph for it, by its tokens.
            tokens = np.array(self._limits[0])
            self._capacity_for = [tokens.repeat(np.diff([-1, *limits])) for limits in self._limits]
            self._padding_for_tokens = self._within_limit(
                self._capacity_for[0] - np.arange(tokens[-1] + 1)
            )
            # In most ladders only the largest graph's slots can run out before a graph's tokens.
            frames = tokens // spec.tokens(spec.smallest_frame)
            self._has_few_slots = any(
                (slots < frames.clip(max=slots[-1])).any() for slots in self._limits[1:]
            )
        self._short = lru_cache(SHORT_PLANS)(self._plan)
        self._long = lru_cache(LONG_PLANS)(self._plan)

    def plan(self, grids: tuple[Grid, ...]) -> tuple[Step, ...]:
        is_short = sum([grid[0] for grid in grids]) <= SHORT_CALL_FRAMES
        return self._short(grids) if is_short else self._long(grids)

    def _plan(self, grids: tuple[Grid, ...]) -> tuple[Step, ...]:
        items = [item for item, grid in enumerate(grids) for _ in range(grid[0])]
        sizes = [self._spec.tokens((1, height, width)) for _, height, width in grids]
        starts = list(accumulate(map(sizes.__getitem__, items), initial=0))
        first_frames = list(accumulate((grid[0] for grid in grids), initial=0))
        cuts = self._best_cuts(starts, items)

        steps, first = [], 0
        while first < len(items):
            if (end := cuts[first]) is not None:
                graph = self._smallest_graph(starts, items, first, end)
            else:
                graph, end = None, first + 1
                while (
                    end < len(items)
                    and cuts[end] is None
                    and starts[end + 1] - starts[first] <= self._eager_tokens
                ):
                    end += 1
            taken = tuple(
                (min(end, first_frames[i + 1]) - max(first, first_frames[i]), *grids[i][1:])
                for i in range(items[first], items[end - 1] + 1)
            )
            tokens, skipped = starts[end] - starts[first], first - first_frames[items[first]]
            steps.append(Step(graph, starts[first], tokens, items[first], skipped, taken))
            first = end
        return tuple(steps)

    def _smallest_graph(self, starts: list[int], items: list[int], first: int, end: int) -> int:
        """The index of the smallest graph for frames `first:end`; the graph count if none fits."""
        needed = starts[end] - starts[first], end - first, items[end - 1] - items[first] + 1
        return max(map(bisect_left, self._limits, needed))

    def _best_cuts(self, starts: list[int], items: list[int]) -> list[int | None]:
        """For each frame, the end of the best replay that starts there; None for an eager run.

        The result may omit the frames after the start of the last step.
        """
        if not self._limits or not items:
            return [None] * len(items)
        capacities, whole = self._limits[0], self._smallest_graph(starts, items, 0, len(items))
        if whole < len(capacities) and capacities[whole] - starts[-1] <= self._replay_cost:
            return [len(items)]  # a second replay would cost more than all the padding
        return self._search(starts, items)

    def _search(self, starts: list[int], items: list[int]) -> list[int | None]:
        """A shortest path, by dynamic programming from the last frame."""
        count, (most_tokens, most_frames, most_items) = len(items), (x[-1] for x in self._limits)
        # One eager token costs more than all that the call's replays can waste.
        eager_cost = count * (self.padding_limit + self._replay_cost) + 1
        cuts: list[int | None] = [None] * count
        # The arrays run backwards, so that `argmin` finds the longest of equally good replays.
        ends, last_items = np.array(starts[::-1]), np.array(items[::-1])
        costs, best = np.zeros(count + 1), 0.0
        for first in reversed(range(count)):
            best += eager_cost * (starts[first + 1] - starts[first])
            furthest = min(
                bisect_right(starts, starts[first] + most_tokens, first) - 1,
                first + most_frames,
                bisect_right(items, items[first] + most_items - 1, first),
            )
            if furthest > first:
                replays = slice(count - furthest, count - first)  # all that start here and fit
                tokens = ends[replays] - starts[first]
                if self._has_few_slots:
                    paddings = self._paddings(tokens, last_items[replays] - (items[first] - 1))
                else:
                    paddings = self._padding_for_tokens.take(tokens)
                totals = paddings + costs[replays]
                index = int(totals.argmin())
                if (cost := totals.item(index) + self._replay_cost) <= best:
                    best, cuts[first] = cost, furthest - index
            costs[count - first] = best
        return cuts

    def _paddings(self, tokens: np.ndarray, item_counts: np.ndarray) -> np.ndarray:
        """The paddings of replays that are each one frame shorter, down to a single frame."""
        for_tokens, for_frames, for_items = self._capacity_for
        capacities = np.maximum(for_frames[len(tokens) : 0 : -1], for_items.take(item_counts))
        return self._within_limit(np.maximum(capacities, for_tokens.take(tokens)) - tokens)

    def _within_limit(self, paddings: np.ndarray) -> np.ndarray:
        return np.where(paddings < self.padding_limit, paddings, np.inf)
