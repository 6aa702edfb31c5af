"""The sizes of the graphs that a capture config asks for, and a graph once it is recorded."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..adapters.base import Adapter, CaptureInputs
from ..kernels.registry import Kernels
from ..tower.layout import LayoutFormat
from ..tower.spec import TowerSpec
from .buffers import Buffers
from .config import CaptureConfig
from .recorders import Replay

# Further frames go into another replay. Unused slots slow down the fallback attention kernel.
# Tiles are all alike, so each has a slot.
FRAME_SLOTS = 64


class Capacity(NamedTuple):
    tokens: int
    frames: int
    items: int


class GraphSize(NamedTuple):
    budgets: tuple[int, ...]
    capacity: Capacity
    format: LayoutFormat
    dummy: CaptureInputs


class Graph(NamedTuple):
    budgets: tuple[int, ...]
    capacity: Capacity
    kernels: Kernels
    buffers: Buffers
    replay: Replay


def graph_size(adapter: Adapter, budget: int, items: int | None) -> GraphSize:
    """One graph for exactly these numbers. `items=None` gives as many as can fit."""
    spec, frame = adapter.spec, adapter.spec.smallest_frame
    dummy = adapter.prepare_capture_inputs(budget, items or _frames_to_fill(spec, budget))
    most_frames = len(dummy.pixel_values) // math.prod(frame)
    tokens = most_frames * spec.tokens(frame)
    if not budget <= tokens == dummy.token_capacity:
        raise ValueError(
            f"{type(adapter).__name__} made {tokens} tokens of dummy pixels, with a capacity "
            f"of {dummy.token_capacity}, for a budget of {budget}"
        )
    frames = most_frames if spec.tile else min(most_frames, max(FRAME_SLOTS, items or 0))
    capacity = Capacity(tokens, frames, len(dummy.grid_thw))
    return GraphSize((budget,), capacity, LayoutFormat(spec, tokens, frames), dummy)


def graph_sizes(adapter: Adapter, config: CaptureConfig) -> list[GraphSize]:
    """The graphs, smallest first. Budgets that round up to one capacity share a graph."""
    graphs: list[GraphSize] = []
    for budget in config.budgets(adapter.spec):
        # A graph gets no more item slots than its budget can fill; more would only add padding.
        items_that_fit = _frames_to_fill(adapter.spec, budget)
        if config.item_tokens:
            items_that_fit = budget // config.item_tokens
        items = None if config.max_items is None else min(config.max_items, items_that_fit)
        graph = graph_size(adapter, budget, items)
        if graphs and graphs[-1].capacity.tokens == graph.capacity.tokens:
            graph = graph._replace(budgets=(*graphs.pop().budgets, budget))
        graphs.append(graph)
    return graphs


def _frames_to_fill(spec: TowerSpec, budget: int) -> int:
    return -(-budget // spec.tokens(spec.smallest_frame))
