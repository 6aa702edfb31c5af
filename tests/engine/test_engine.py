import pytest
import torch

from mm_encoder_graphs import CaptureConfig
from mm_encoder_graphs.adapters import MODEL_TYPES, adapter_for
from mm_encoder_graphs.engine.engine import Engine
from mm_encoder_graphs.engine.items import Item, items_sharing
from tests.support.models import VISION, assert_matches, expected, random_pixels, stock_tower

TABLES = [torch.linspace(-1, 1, 256).repeat(3, 1), torch.linspace(2, 0, 256).repeat(3, 1)]


def test_items_of_different_callers_share_a_replay_on_three_qkv_tensors(target):
    adapter = adapter_for("qwen2_5_vl", VISION["qwen2_5_vl"])
    adapter.record, weights = MODEL_TYPES["qwen2_5_omni"], {}
    for name, weight in stock_tower("qwen2_5_vl").state_dict().items():
        parts = zip("qkv", weight.chunk(3), strict=True) if "qkv" in name else [("", weight)]
        weights |= {name.replace("qkv", letter): part for letter, part in parts}
    config = CaptureConfig(token_budgets=[16], recorder=target[1])
    engine = Engine(
        adapter, TABLES, torch.empty(0, device=target[0]).device, torch.float32, config=config
    )
    engine.load_weights(weights.items())
    engine.capture()

    floats = random_pixels("qwen2_5_vl", grids := [(1, 2, 4), (2, 2, 2)])
    raw = (40 * floats[:12].abs()).to(torch.uint8)
    items = [*items_sharing(floats, grids), Item(raw, (1, 2, 6), is_video=True)]
    out = engine.encode(items)
    pixels = torch.cat([floats, TABLES[1][0][raw.int()]])
    assert_matches(out, expected("qwen2_5_vl", pixels, [item.grid for item in items]))
    assert engine.stats().replays == 1
    engine.close()


@pytest.fixture
def engine():
    adapter = adapter_for("qwen2_vl", VISION["qwen2_vl"])
    config = CaptureConfig(token_budgets=[16], recorder="tape")
    made = Engine(adapter, TABLES, torch.device("cpu"), torch.float32, config=config)
    made.load_weights(stock_tower("qwen2_vl").state_dict())
    made.capture()
    return made


def test_only_neighbours_in_one_tensor_are_copied_together(engine, monkeypatch):
    ours, theirs = (random_pixels("qwen2_vl", [(4, 2, 2)], seed) for seed in (0, 1))
    a, b, c, d = items_sharing(ours, [(1, 2, 2)] * 4)
    copies = []
    monkeypatch.setattr(engine.transfer, "upload", lambda found, _: copies.extend(found) or found)
    out = engine.encode([a, b, d, c, items_sharing(theirs, [(1, 2, 2)] * 4)[3]])
    pixels = torch.cat([ours[:8], ours[12:], ours[8:12], theirs[12:]])
    assert_matches(out, expected("qwen2_vl", pixels, [(1, 2, 2)] * 5))
    assert [len(copy) for copy in copies] == [8, 4, 4, 4]


def test_an_image_and_a_video_in_one_tensor_keep_their_own_normalisation(engine):
    raw = (40 * random_pixels("qwen2_vl", grids := [(1, 2, 2)] * 2).abs()).to(torch.uint8)
    image, video = items_sharing(raw, grids)
    out = engine.encode([image, video._replace(is_video=True)])
    pixels = torch.cat([TABLES[0][0][raw[:4].int()], TABLES[1][0][raw[4:].int()]])
    assert_matches(out, expected("qwen2_vl", pixels, grids))


def test_uint8_is_refused_where_its_normalisation_is_unknown():
    adapter = adapter_for("qwen2_vl", VISION["qwen2_vl"])
    engine = Engine(adapter, [TABLES[0], None], torch.device("cpu"), torch.float32)
    video = Item(torch.zeros(4, 1176, dtype=torch.uint8), (1, 2, 2), is_video=True)
    with pytest.raises(ValueError, match="normalisation of qwen2_vl is not known"):
        engine.encode([video])
