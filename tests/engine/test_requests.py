from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_encoder_graphs import Prepared
from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.engine.graphs import Capacity
from mm_encoder_graphs.engine.requests import Request, next_round
from mm_encoder_graphs.output import Origin
from tests.support.models import VISION

SPEC = adapter_for("qwen2_vl", VISION["qwen2_vl"]).spec
grids = st.tuples(st.integers(1, 9), st.sampled_from([2, 4, 10]), st.sampled_from([2, 6]))
capacities = st.builds(Capacity, st.integers(1, 40), st.integers(1, 8), st.integers(1, 5))


def blank_video(grid):
    frames, height, width = grid
    pixels = torch.empty(frames, 2, 14 * height, 14 * width, 3, dtype=torch.uint8, device="meta")
    return Prepared(pixels, grid, Origin("video"))


@settings(max_examples=200)
@given(st.lists(st.lists(grids, max_size=4), min_size=1, max_size=6), capacities)
def test_every_frame_runs_once_in_order_and_every_round_fits(requests, capacity):
    waiting, wanted = [], {}
    for each in requests:
        waiting.append(request := Request(SimpleNamespace(spec=SPEC)))
        for grid in each:
            request.add(blank_video(grid))
        wanted[request] = [(item, n) for item, grid in enumerate(each) for n in range(grid[0])]
    seen = {request: [] for request in waiting}
    while waiting:
        chosen, head = next_round(waiting, capacity), waiting[0]
        assert next(iter(chosen)) is head
        taken = [item.grid for items in chosen.values() for item in items]
        frame_count = sum(t for t, _, _ in taken)
        assert frame_count <= capacity.frames
        assert len(taken) <= capacity.items
        assert sum(map(SPEC.tokens, taken)) <= capacity.tokens or frame_count == 1
        waiting.append(waiting.pop(0))
        for request, items in chosen.items():
            for item in items:
                seen[request] += [(item.number, n) for n in range(99)[item.extent]]
            result = torch.zeros(1, sum(SPEC.tokens(item.grid) for item in items), 1)
            request.advance(items, result, stamp=0, mark=None)
            if request.is_finished:
                waiting.remove(request)
            else:
                assert request is head
                assert items
    assert seen == wanted
