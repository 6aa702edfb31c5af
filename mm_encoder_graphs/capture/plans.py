"""From a capture config to the plans of the graphs that it needs."""

from __future__ import annotations

from typing import NamedTuple

from ..adapters.base import Adapter, CaptureInputs
from .config import CaptureConfig

# More frames than this become another replay. Spare slots cost the fallback attention time.
FRAME_SLOTS = 64


class Capacity(NamedTuple):
    tokens: int
    frames: int
    items: int


class GraphPlan(NamedTuple):
    budgets: tuple[int, ...]
    dummy: CaptureInputs
    capacity: Capacity


def plan_graph(adapter: Adapter, budget: int, items: int | None) -> GraphPlan:
    """One graph, for exactly these numbers. `items=None` is one item slot for each token."""
    dummy = adapter.prepare_capture_inputs(budget, items or budget)
    tokens = len(dummy.pixel_values) // adapter.spec.patches_per_token
    if not budget <= tokens == dummy.token_capacity:
        raise ValueError(
            f"{type(adapter).__name__} made {tokens} tokens of dummy pixels, with a capacity "
            f"of {dummy.token_capacity}, for a budget of {budget}"
        )
    frames = min(tokens, max(FRAME_SLOTS, items or 0))
    return GraphPlan((budget,), dummy, Capacity(tokens, frames, len(dummy.grid_thw)))


def plan_graphs(adapter: Adapter, config: CaptureConfig) -> list[GraphPlan]:
    """The graphs, ascending. Budgets that round up to one capacity share a graph."""
    graphs: list[GraphPlan] = []
    for budget in config.budgets():
        # No more items than the budget has room for: further slots would only add padding.
        room = budget // (config.item_tokens or 1)
        items = None if config.max_items is None else min(config.max_items, room)
        graph = plan_graph(adapter, budget, items)
        if graphs and graphs[-1].capacity.tokens == graph.capacity.tokens:
            graph = graph._replace(budgets=(*graphs.pop().budgets, budget))
        graphs.append(graph)
    return graphs
