import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.capture.plans import Capacity
from mm_encoder_graphs.runtime.rounds import Request, next_round
from mm_encoder_graphs.runtime.staging import Item
from tests.support.models import VISION

SPEC = adapter_for("qwen2_vl", VISION["qwen2_vl"]).spec
grids = st.tuples(st.integers(1, 9), st.sampled_from([2, 4, 10]), st.sampled_from([2, 6]))
capacities = st.builds(Capacity, st.integers(1, 40), st.integers(1, 8), st.integers(1, 5))


@settings(max_examples=200)
@given(st.lists(st.lists(grids, max_size=4), min_size=1, max_size=6), capacities)
def test_every_frame_runs_once_in_order_and_every_round_fits(requests, capacity):
    waiting = [
        Request(None, [Item(None, grid) for grid in each], (), SPEC, None) for each in requests
    ]
    seen = {request: [] for request in waiting}
    while waiting:
        chunks = next_round(waiting, capacity)
        assert chunks[0].request is waiting[0]
        taken = [item.grid for chunk in chunks for item in chunk.items()]
        frame_count = sum(t for t, _, _ in taken)
        assert frame_count <= capacity.frames
        assert len(taken) <= capacity.items
        assert sum(t * h * w // 4 for t, h, w in taken) <= capacity.tokens or frame_count == 1
        waiting.append(waiting.pop(0))
        for chunk in chunks:
            request = chunk.request
            for item in chunk.items():
                index, first = item.part_of.item, item.first_row
                seen[request] += [(index, first + frame) for frame in range(item.grid[0])]
            request.add(chunk, torch.zeros(1, chunk.size.tokens, 1), owns_its_memory=False)
            if request.tokens_done == request.tokens:
                waiting.remove(request)
            else:
                assert chunk is chunks[0]
                assert chunk.size.frames > 0
    for request, frames in seen.items():
        wanted = [(i, f) for i, item in enumerate(request.items) for f in range(item.grid[0])]
        assert frames == wanted
