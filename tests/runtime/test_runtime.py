import torch

from mm_encoder_graphs import CaptureConfig
from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.adapters.model_types import MODEL_TYPES
from mm_encoder_graphs.runtime.planner import Planner
from mm_encoder_graphs.runtime.runtime import Runtime
from mm_encoder_graphs.runtime.staging import Item, items_of_patches, slices_of
from tests.support.models import VISION, assert_matches, expected, random_pixels, stock_tower

SPEC = adapter_for("qwen2_vl", {}).spec
TABLES = [torch.linspace(-1, 1, 256).repeat(3, 1), torch.linspace(2, 0, 256).repeat(3, 1)]


def test_items_of_different_callers_share_a_replay_on_three_qkv_tensors(target):
    adapter = adapter_for("qwen2_5_vl", VISION["qwen2_5_vl"])
    adapter.record, weights = MODEL_TYPES["qwen2_5_omni"], {}
    for name, weight in stock_tower("qwen2_5_vl").state_dict().items():
        parts = zip("qkv", weight.chunk(3), strict=True) if "qkv" in name else [("", weight)]
        weights |= {name.replace("qkv", letter): part for letter, part in parts}
    config = CaptureConfig(token_budgets=[16], recorder=target[1])
    runtime = Runtime(
        adapter, TABLES, torch.empty(0, device=target[0]).device, torch.float32, config=config
    )
    runtime.load_weights(weights.items())
    runtime.capture()

    floats = random_pixels("qwen2_5_vl", grids := [(1, 2, 4), (2, 2, 2)])
    raw = (40 * floats[:12].abs()).to(torch.uint8)
    items = [*items_of_patches(floats, grids), Item(raw, (1, 2, 6), is_video=True)]
    out = runtime.encode(items)
    pixels = torch.cat([floats, TABLES[1][0][raw.int()]])
    assert_matches(out, expected("qwen2_5_vl", pixels, [item.grid for item in items]))
    assert runtime.stats().replays == 1
    runtime.close()


def test_only_neighbours_in_one_tensor_are_copied_together():
    ours, theirs = torch.arange(16.0)[:, None], torch.ones(4, 1)
    a, b, c, d = items_of_patches(ours, [(1, 2, 2)] * 4)
    items = [a, b, d, c, Item(theirs, (1, 2, 2))]
    (step,) = Planner([], 64, SPEC).plan(tuple(item.grid for item in items))
    slices = [pixel_slice.data[::4, 0].tolist() for pixel_slice in slices_of(items, step, TABLES)]
    assert slices == [[0, 4], [12], [8], [1]]


def test_an_image_and_a_video_in_one_tensor_keep_their_own_normalisation():
    pixels = torch.zeros(8, 1, dtype=torch.uint8)
    items = [Item(pixels, (1, 2, 2)), Item(pixels, (1, 2, 2), is_video=True, first_row=4)]
    (step,) = Planner([], 64, SPEC).plan(tuple(item.grid for item in items))
    slices = slices_of(items, step, TABLES)
    assert [(len(data), table[0, 0].item()) for data, table in slices] == [(4, -1), (4, 2)]
