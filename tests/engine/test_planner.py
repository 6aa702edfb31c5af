import math
import random
import sys
from functools import partial
from itertools import pairwise, product
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_encoder_graphs import CaptureConfig
from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.engine import planner
from mm_encoder_graphs.engine.graphs import Capacity, graph_sizes
from mm_encoder_graphs.engine.items import Item
from mm_encoder_graphs.engine.planner import Planner

PADDING_LIMIT, REPLAY_COST = 1024, 64  # in tokens of four rows
# A stand-in for a spec, in which a grid (t, 1, n) is t frames of n tokens of four rows each.
SPEC = SimpleNamespace(
    smallest_frame=(1, 1, 1), tokens=math.prod, rows=lambda grid: 4 * math.prod(grid)
)


def plan(capacities, grids):
    return Planner(capacities, capacities[-1].tokens, SPEC).plan(tuple(grids))


def roomy(*budgets):
    return [Capacity(budget, 64, 64) for budget in budgets]


def summary(capacities, grids):
    return [(step.graph, step.tokens) for step in plan(capacities, grids)]


def test_one_replay_in_the_smallest_graph_that_holds_the_call():
    assert summary(roomy(64, 128, 256), [(1, 1, 40), (2, 1, 30)]) == [(1, 100)]


def test_two_even_replays_beat_a_full_one_and_an_eager_rest():
    steps = plan(roomy(4096), [(26, 1, 256)])
    assert [(step.graph, step.tokens) for step in steps] == [(0, 3328), (0, 3328)]
    assert [step.first_frame for step in steps] == [0, 13]


def test_frame_slots_can_call_for_a_larger_graph():
    capacities = [Capacity(64, 2, 2), Capacity(512, 64, 64)]
    assert summary(capacities, [(3, 1, 8)]) == [(0, 16), (0, 8)]


def test_the_padding_limit_is_exact():
    assert summary(roomy(2048), [(1, 1, 1025)]) == [(0, 1025)]
    assert summary(roomy(2048), [(1, 1, 1024)]) == [(None, 1024)]


def test_only_the_oversized_frame_is_eager():
    grids = [(1, 1, 10), (2, 1, 100), (1, 1, 10)]
    assert summary(roomy(64), grids) == [(0, 10), (None, 100), (None, 100), (0, 10)]


def test_without_graphs_steps_are_still_bounded():
    steps = Planner([], 100, SPEC).plan(((7, 1, 30),))
    assert [(step.graph, step.tokens) for step in steps] == [(None, 90), (None, 90), (None, 30)]


def cost_of_run(capacities, frames):
    """Returns (eager tokens, work in replays) for one step over these (item, tokens) frames."""
    need = (sum(size for _, size in frames), len(frames), len({item for item, _ in frames}))
    for capacity in capacities:
        holds = all(has >= wants for has, wants in zip(capacity, need, strict=True))
        if holds and capacity.tokens - need[0] < PADDING_LIMIT:
            return 0, capacity.tokens + REPLAY_COST
    return need[0], 0


def frames_of(step, grids):
    """The (item, frame, tokens) of each frame that a step takes."""
    taken = step.take_from([Item(None, grid, number) for number, grid in enumerate(grids)])
    assert tuple(item.grid for item in taken) == step.grids
    return [(x.number, x.first_frame + n, x.grid[2]) for x in taken for n in range(x.grid[0])]


def total(costs):
    return tuple(map(sum, zip(*costs, strict=True)))


@settings(max_examples=300)
@given(
    budgets=st.sets(st.sampled_from([8, 64, 300, 1500, 4096]), min_size=1),
    slots=st.integers(1, 6),
    items=st.integers(1, 4),
    grids=st.lists(
        st.tuples(st.integers(1, 2), st.just(1), st.sampled_from([1, 7, 60, 290, 1200, 5000])),
        min_size=1,
        max_size=4,
    ),
)
def test_plans_cover_the_call_in_order_and_no_cut_is_better(budgets, slots, items, grids):
    capacities = [Capacity(budget, slots, items) for budget in sorted(budgets)]
    frames = [(item, n, grid[2]) for item, grid in enumerate(grids) for n in range(grid[0])]
    covered, costs = [], []
    for step in plan(capacities, grids):
        own = frames_of(step, grids)
        assert step.first_token == sum(size for *_, size in covered)
        assert step.tokens == sum(size for *_, size in own)
        covered += own
        if step.graph is None:
            assert step.tokens <= capacities[-1].tokens or len(own) == 1
            costs.append((step.tokens, 0))
        else:
            costs.append((0, capacities[step.graph].tokens + REPLAY_COST))
            assert costs[-1] == cost_of_run(capacities, [frame[::2] for frame in own])
    assert covered == frames

    def cost_of_cuts(chosen):
        ends = [0, *(at for at, is_cut in enumerate(chosen, 1) if is_cut), len(frames)]
        runs = ([frame[::2] for frame in frames[a:b]] for a, b in pairwise(ends))
        return total(cost_of_run(capacities, run) for run in runs)

    assert total(costs) == min(map(cost_of_cuts, product([0, 1], repeat=len(frames) - 1)))


def capacities_of(**settings):
    graphs = graph_sizes(adapter_for("qwen2_vl", {}), CaptureConfig(**settings))
    return [graph.capacity for graph in graphs]


SETTINGS = {
    "default": {},
    "many-items": {"max_items": 1024},
    "few-items": {"max_items": 3},
    "item-tokens": {"item_tokens": 256, "max_items": 32},
    "tiny-item-tokens": {"item_tokens": 4, "max_items": 100},
    "sparse": {"token_budgets": [2048, 8192], "max_items": 128},
    "small": {"token_budgets": [3]},
}
CALLS = {
    "tiny": lambda rng: (1, 1, 4),
    "mixed": lambda rng: (1, 1, int(2 ** rng.uniform(0, 12))),
    "videos": lambda rng: (rng.choice([1, 1, 2, 9]), 1, rng.choice([1, 60, 256])),
    "oversized": lambda rng: (1, 1, rng.choice([1, 2, 7, 30, 30, 30, 9000])),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", SETTINGS)
def test_no_cut_of_a_longer_call_is_better(name, call):
    capacities, rng = capacities_of(**SETTINGS[name]), random.Random(0)
    for count in (2, 5, 17, 40):
        grids = [CALLS[call](rng) for _ in range(count)]
        frames = [(item, grid[2]) for item, grid in enumerate(grids) for _ in range(grid[0])]
        best = [(0, 0)]  # for each number of frames from the start
        for end in range(1, len(frames) + 1):
            last_steps = (cost_of_run(capacities, frames[first:end]) for first in range(end))
            best.append(min(map(total, zip(best, last_steps, strict=True))))
        assert best[-1] == total(
            (step.tokens, 0)
            if step.graph is None
            else (0, capacities[step.graph].tokens + REPLAY_COST)
            for step in plan(capacities, grids)
        )


def calls_made(action):
    """Counts the calls of Python and C functions that `action` makes."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        action()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", [*SETTINGS, "no-graphs"])
def test_planning_takes_a_few_operations_a_frame_however_long_the_call(name, call):
    capacities = capacities_of(**SETTINGS[name]) if name in SETTINGS else []
    rng = random.Random(0)
    grids = tuple(CALLS[call](rng) for _ in range(2000))
    made = calls_made(partial(Planner(capacities, 8192, SPEC).plan, grids))
    assert made < 30 * sum(grid[0] for grid in grids)


def test_thirty_thousand_tiny_images_fill_their_replays():
    capacities = capacities_of(max_items=1024)
    steps = plan(capacities, [(1, 1, 4)] * 30_000)
    assert [capacities[step.graph].tokens for step in steps] == [4096] * 29 + [1024, 192]


def test_few_long_plans_are_kept_and_they_push_out_no_short_one():
    plan = Planner(roomy(64), 64, SPEC).plan
    short, long = ((1, 1, 8),), [((300 + n, 1, 8),) for n in range(planner.LONG_PLANS + 1)]
    first_short, first_long = plan(short), [plan(grids) for grids in long]
    assert plan(short) is first_short
    assert plan(long[-1]) is first_long[-1]
    assert plan(long[0]) is not first_long[0]
