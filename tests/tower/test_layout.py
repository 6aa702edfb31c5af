import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import vision_utils

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.tower.layout import LayoutFormat

SPEC = adapter_for("qwen2_5_vl", {}).spec
sides = st.integers(1, 13).map(lambda tokens: 2 * tokens)


@given(
    grids=st.lists(st.tuples(st.integers(1, 3), sides, sides), min_size=1, max_size=4),
    padding=st.integers(0, 9),
)
def test_the_layout_is_transformers_own_and_fits_the_tightest_slots(grids, padding):
    tokens, grid_thw = sum(map(SPEC.tokens, grids)), torch.tensor(grids)
    form = LayoutFormat(SPEC, tokens + padding, sum(grid[0] for grid in grids))
    packed = np.full(form.size, -7, np.int32)
    form.write(grids, packed)
    layout = form.view(torch.from_numpy(packed))

    order, windows = vision_utils.get_vision_window_index(grid_thw, 2, 112, 14)
    first_patches = vision_utils.get_vision_position_ids(grid_thw, 2)[::4]
    assert layout.to_window_order.tolist() == [*order.tolist(), *range(tokens, tokens + padding)]
    assert layout.to_caller_order.tolist() == layout.to_window_order.argsort().tolist()
    assert (2 * layout.cells[:tokens]).tolist() == first_patches[order].tolist()
    assert layout.windows.offsets.unique_consecutive().tolist() == windows.tolist()
    assert layout.frames.offsets.tolist() == vision_utils.get_vision_cu_seqlens(grid_thw).tolist()
    assert (layout.cells[tokens:] == 0).all()
    assert (layout.sizes > 0).all()


def test_a_layout_for_known_grids_has_no_spare_window_slot():
    spec, grids = adapter_for("qwen2_5_vl", {}).spec, [(1, 1098, 1100), (2, 2, 18)]
    layout = LayoutFormat(spec, sum(map(spec.tokens, grids)), 3, grids)
    layout.write(grids, packed := np.empty(layout.size, np.int32))
    lengths = layout.view(torch.from_numpy(packed)).windows.offsets.diff()
    assert (len(lengths), lengths.min() > 0, lengths.sum()) == (138**2 + 6, True, layout.rows)


def test_a_graph_allows_for_one_frame_of_all_its_rows_and_an_eager_run_for_its_longest():
    spec, grids = adapter_for("qwen2_vl", {}).spec, [(2, 2, 4), (1, 4, 6), (3, 2, 2)]
    for form, longest in ((LayoutFormat(spec, 13, 6), 52), (LayoutFormat(spec, 13, 6, grids), 24)):
        assert form.view(torch.zeros(form.size, dtype=torch.int32)).frames.longest == longest
