"""Where to cut a sequence of frames: a shortest path, by dynamic programming from the last frame.

The best cuts leave the fewest tokens to eager runs, and then waste the least in replays. Ties go
to the cuts with the longest first step.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..capture.plans import Capacity

# A replay with at least this many rows of padding is assumed to be slower than an eager run.
PADDING_LIMIT = 4096
# A replay reads all the weights once more, which takes about as long as computing this many rows.
REPLAY_COST = 256
# Up to this many candidate replays, a Python loop takes less time than NumPy's set-up.
LOOP_REPLAYS = 250
BLOCK_FRAMES = 16  # replays are costed for this many start frames at once, to fit the CPU's cache

# For each frame, the end of the best replay that starts there, or None if an eager run is best.
Cuts = list[int | None]


class _Tables(NamedTuple):
    """The token capacity of the smallest graph that holds a given count of tokens, frames or items.

    Each array is indexed by the count. Its last entry is inf, for counts that no graph holds.
    """

    by_tokens: np.ndarray
    by_frames: np.ndarray
    by_items: np.ndarray
    item_reach: int  # a replay of more frames than this needs no larger graph for its items


class CutSearch:
    """Finds the best cuts for one set of graphs.

    In every method, `starts` holds each frame's first token and then the total, and `items` holds
    the index of each frame's item.
    """

    def __init__(self, capacities: Sequence[Capacity], rows_per_token: float) -> None:
        # The search counts tokens, which within one tower are in proportion to rows.
        self.padding_limit = math.ceil(PADDING_LIMIT / rows_per_token)
        self._replay_cost = math.ceil(REPLAY_COST / rows_per_token)
        self._limits = [[capacity[field] for capacity in capacities] for field in range(3)]
        self._tables: _Tables | None = None  # no cached_property, whose lock a fork can leave held

    def smallest_graph(self, starts: list[int], items: list[int], first: int, end: int) -> int:
        """The index of the smallest graph for frames `first:end`; the graph count if none fits."""
        token_limits, frame_limits, item_limits = self._limits
        return max(
            bisect_left(token_limits, starts[end] - starts[first]),
            bisect_left(frame_limits, end - first),
            bisect_left(item_limits, items[end - 1] - items[first] + 1),
        )

    def best_cuts(self, starts: list[int], items: list[int], sizes: list[int]) -> Cuts:
        """`sizes` holds each item's tokens per frame.

        The result may omit the frames after the start of the last step.
        """
        token_limits, frame_limits, _ = self._limits
        count = len(items)
        if not token_limits or not count:
            return [None] * count
        whole = self.smallest_graph(starts, items, 0, count)
        if whole < len(token_limits) and token_limits[whole] - starts[-1] <= self._replay_cost:
            return [count]  # a second replay would cost more than all the padding
        reach = min(count, frame_limits[-1], token_limits[-1] // min(sizes))
        if reach * (count - reach // 2) <= LOOP_REPLAYS:
            return self._search_in_a_loop(starts, items)
        return self._search_with_arrays(starts, items, reach)

    def _search_in_a_loop(self, starts: list[int], items: list[int]) -> Cuts:
        token_limits, count = self._limits[0], len(items)
        cuts: Cuts = [None] * count
        costs = [0] * (count + 1)
        eager_cost = self._eager_cost(count)
        for first in reversed(range(count)):
            best = costs[first + 1] + eager_cost * (starts[first + 1] - starts[first])
            for end in range(first + 1, count + 1):
                graph = self.smallest_graph(starts, items, first, end)
                if graph == len(token_limits):
                    break
                padding = token_limits[graph] - (starts[end] - starts[first])
                cost = costs[end] + padding + self._replay_cost
                if padding < self.padding_limit and cost <= best:
                    best, cuts[first] = cost, end
            costs[first] = best
        return cuts

    def _search_with_arrays(self, starts: list[int], items: list[int], reach: int) -> Cuts:
        """Find the same cuts as the loop, trying all the replays that start at a frame at once.

        No replay has more than `reach` frames.
        """
        count = len(items)
        cuts: Cuts = [None] * count
        # `costs` runs backwards, so that `argmin` finds the longest of equally good replays.
        # Positions past the end of the call cost inf.
        costs = np.full(reach + count, np.inf)
        eager_cost = self._eager_cost(count)
        costs[reach - 1] = best = 0.0
        for done, paddings in enumerate(self._paddings(starts, items, reach)):
            first, length, position = count - 1 - done, len(paddings), reach + done
            best += eager_cost * (starts[first + 1] - starts[first])
            totals = costs[position - length : position] + paddings
            index = int(totals.argmin())
            if (cost := totals.item(index) + self._replay_cost) <= best:
                best, cuts[first] = cost, first + length - index
            costs[position] = best
        return cuts

    def _paddings(self, starts: list[int], items: list[int], reach: int) -> Iterator[np.ndarray]:
        """Yield, from the last frame to the first, the paddings of the replays that start there.

        The longest replay comes first. One that fits no graph, or pads too much, has inf.
        """
        self._tables = self._tables or self._make_tables()
        by_tokens, by_frames, by_items, item_reach = self._tables
        ends = np.array(starts)
        furthest = ends.searchsorted(ends[:-1] + self._limits[0][-1], "right") - 1
        lengths = (furthest - np.arange(len(items))).clip(1, reach)[::-1].tolist()
        end_rows = _reversed_windows(ends, reach)[1:]
        item_rows = _reversed_windows(np.array(items), reach - 1)
        for block_start in range(0, len(items), BLOCK_FRAMES):
            block = slice(block_start, block_start + BLOCK_FRAMES)
            length = max(lengths[block])
            tokens = end_rows[block, -1 - length : -1] - end_rows[block, -1:]
            slots = by_tokens.take(tokens, mode="clip")
            np.maximum(slots, by_frames[length:0:-1].copy(), out=slots)
            if short := min(length, item_reach):
                counts = item_rows[block, -short:] - item_rows[block, -1:] + 1
                nearest = slots[:, -short:]
                np.maximum(nearest, by_items.take(counts, mode="clip"), out=nearest)
            slots -= tokens
            slots[slots >= self.padding_limit] = np.inf
            yield from slots

    def _make_tables(self) -> _Tables:
        tokens = [*self._limits[0], np.inf]
        by_tokens, by_frames, by_items = (
            np.repeat(tokens, np.diff([-1, *limits, limits[-1] + 1])) for limits in self._limits
        )
        binds = by_items.take(np.arange(len(by_frames)), mode="clip") > by_frames
        return _Tables(by_tokens, by_frames, by_items, int(np.flatnonzero(binds).max(initial=0)))

    def _eager_cost(self, frames: int) -> int:
        """The cost of one eager token, which exceeds all that a call's replays can waste."""
        return frames * (self.padding_limit + self._replay_cost) + 1


def _reversed_windows(values: np.ndarray, ahead: int) -> np.ndarray:
    """A row for each value, last first: the `ahead` values after it, furthest first, then itself.

    Beyond the end, the last value repeats.
    """
    return sliding_window_view(np.concatenate((values[-1:].repeat(ahead), values[::-1])), ahead + 1)
