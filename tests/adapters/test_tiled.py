"""The families that take tiles, from a checkpoint and a picture to embeddings."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from mm_encoder_graphs import CaptureConfig, VisionEncoder, load_output, save_output
from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.bench.comparison import TransformersReference
from mm_encoder_graphs.bench.reference import exact_float32
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.checkpoint.geometries import GEOMETRIES
from mm_encoder_graphs.engine.graphs import graph_sizes
from mm_encoder_graphs.engine.planner import Planner
from tests.support import tiled_models
from tests.support.models import assert_matches, stacked
from tests.support.refusals import assert_refused
from tests.support.tiled_models import (
    CHAT_MODELS,
    TILE_TOKENS,
    TILED,
    expected,
    expected_of_pictures,
    features,
    image_processor,
    random_tiles,
    tiny_model,
)
from tests.support.whole_checkpoints import clip, picture

PICTURES = [picture(0, 96, 160), picture(1, 300, 70), picture(2, 33, 33)]
ODD_PICTURES = [
    picture(3, 1, 1),
    picture(4, 2, 900),
    Image.new("RGB", (120, 90)),
    picture(5, 181, 180).convert("L"),
]
each_family = pytest.mark.parametrize("model_type", TILED)


@pytest.fixture
def tiled_encoder(make_encoder):
    """An encoder with graphs for two and for five tiles."""

    def make(model_type, **options):
        budgets = [tiles * TILE_TOKENS[model_type] for tiles in (2, 5)]
        return make_encoder(model_type, token_budgets=budgets, **options)

    return make


@each_family
def test_pictures_of_any_shape_match_the_processor_and_the_model(tiled_encoder, model_type):
    encoder, pictures = tiled_encoder(model_type), PICTURES + ODD_PICTURES
    out = encoder.encode_images(pictures)
    assert_matches(out, expected_of_pictures(model_type, pictures))
    assert len(out.split()) == len(pictures)
    assert_matches(out.split()[1], expected_of_pictures(model_type, pictures[1:2]))
    assert_matches(encoder.submit(pictures).result(), stacked(out))
    assert (encoder.stats().eager_items, encoder.stats().replays > 2) == (0, True)


@each_family
def test_bf16_is_as_near_to_fp32_as_transformers(tiled_encoder, checkpoint, model_type):
    encoder, tiles = tiled_encoder(model_type, dtype=torch.bfloat16), random_tiles(model_type, 8)
    reference = TransformersReference(encoder, open_checkpoint(checkpoint(model_type)))
    out = encoder(tiles)
    comparison = reference.compare("bf16", out, tiles, out.grid_thw)
    assert comparison.error <= comparison.allowed < 0.02


def test_positions_follow_transformers_where_rounding_moves_them(tmp_path, device):
    """On a CPU, a side of 25 patches does not get plain indices."""
    model = tiny_model("idefics3", image_size=125, scale=5).to(device)
    model.save_pretrained(tmp_path)
    tiles = torch.randn(1, 3, 125, 125, generator=torch.Generator().manual_seed(0))
    config = CaptureConfig(recorder="none")
    with (
        VisionEncoder.from_pretrained(tmp_path, device, capture=config) as encoder,
        exact_float32(),
    ):
        assert_matches(encoder(tiles), features(model, tiles))


@each_family
def test_a_nan_reaches_no_other_tile_and_no_later_call(tiled_encoder, model_type):
    encoder, tiles = tiled_encoder(model_type), random_tiles(model_type, 5)
    spoilt = tiles.clone()
    spoilt[[1, 4], 0, 0, 0] = torch.nan
    finite = [bool(item.embeddings.isfinite().all()) for item in encoder(spoilt).split()]
    assert finite == [True, False, True, True, False]
    assert_matches(encoder(tiles[:4]), expected(model_type, tiles[:4]))


@pytest.mark.parametrize("model_type", CHAT_MODELS)
def test_a_processors_batch_gives_an_item_for_each_prompt_without_padding(
    tiled_encoder, model_type
):
    batch = image_processor(model_type)([PICTURES[:2], [], PICTURES[2:]], return_tensors="pt")
    out = tiled_encoder(model_type)(batch["pixel_values"])
    assert out.grid_thw[:, 0].tolist() == [7 + 4, 10]
    assert_matches(out, expected_of_pictures(model_type, PICTURES))


def test_uint8_tiles_are_normalised_and_grids_group_them(tiled_encoder):
    encoder = tiled_encoder("smolvlm")
    raw = image_processor("smolvlm", do_rescale=False, do_normalize=False, do_pad=False)
    tiles = torch.cat([tiled_models.tiles_of(raw, each) for each in PICTURES[:2]])
    out = encoder(tiles, [(7, 6, 6), (4, 6, 6)])
    assert_matches(out.split()[1], expected_of_pictures("smolvlm", PICTURES[1:2]))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("smolvlm", {"do_resize": False}),
        ("smolvlm", {"size": {"longest_edge": 90}, "resample": 2}),
        ("siglip", {"size": {"shortest_edge": 80}, "do_center_crop": True, "crop_size": 75}),
    ],
)
def test_the_checkpoints_own_settings_are_followed(tmp_path, model_type, settings):
    tiled_models.save(tmp_path, model_type, **settings)
    with VisionEncoder.from_pretrained(tmp_path, "cpu") as encoder:
        prepared = pickle.loads(pickle.dumps(encoder.preprocessor)).prepare_images(PICTURES)
        out = encoder.encode_images(prepared)
    assert_matches(out, expected_of_pictures(model_type, PICTURES, **settings))


@pytest.mark.parametrize(("tiles", "edge"), [(100, 270), (6, 270), (5, 180), (3, 90), (0.1, 90)])
def test_max_pixels_shortens_the_longest_edge_until_the_tiles_fit(checkpoint, tiles, edge):
    with VisionEncoder.from_pretrained(checkpoint("smolvlm"), "cpu") as encoder:
        out = encoder.encode_images(PICTURES[:1], max_pixels=int(tiles * 90**2))
    assert_matches(out, expected_of_pictures("smolvlm", PICTURES[:1], size={"longest_edge": edge}))


def test_a_prepared_tile_does_not_alias_the_callers_array(checkpoint):
    array = np.array(picture(0, 75, 75))
    with VisionEncoder.from_pretrained(checkpoint("siglip"), "cpu") as encoder:
        prepared = encoder.prepare_images([array])
        array[:] = 0
        out = encoder.encode_images(prepared)
    assert_matches(out, expected_of_pictures("siglip", [picture(0, 75, 75)]))


def test_a_file_keeps_each_pictures_tile_layout(checkpoint, tmp_path):
    with VisionEncoder.from_pretrained(checkpoint("smolvlm"), "cpu") as encoder:
        save_output(tmp_path / "out", out := encoder.encode_images(PICTURES))
    loaded = load_output(tmp_path / "out")
    assert [item.origins[0].tiles for item in loaded.split()] == [(2, 3), (3, 1), (3, 3)]
    assert torch.equal(loaded.embeddings, out.embeddings)


@pytest.mark.parametrize(
    ("model_type", "call", "message"),
    [
        ("smolvlm", lambda e: e.encode_videos([clip(0)]), "smolvlm is supported for images only"),
        ("siglip", lambda e: e.encode_videos([clip(0)]), "siglip is supported for images only"),
        ("smolvlm", lambda e: e.encode_images(PICTURES, min_pixels=9), "min_pixels does not apply"),
        ("siglip", lambda e: e.encode_images(PICTURES, max_pixels=9), "max_pixels does not apply"),
        ("siglip", lambda e: e(torch.zeros(1, 3, 60, 75)), r"tiles are \[3, 60, 75\]"),
        ("siglip", lambda e: e(torch.zeros(25, 588)), "without grid_thw it must be"),
        ("siglip", lambda e: e(torch.zeros(20, 588), [(1, 4, 5)]), "h and w must be 5"),
        ("siglip", lambda e: e(torch.zeros(2, 3, 75, 75), [(3, 5, 5)]), "2 tiles, but .* 3"),
        ("smolvlm", lambda e: e(torch.zeros(1, 2, 3, 90, 90).byte()), "told from black ones"),
        ("qwen2_vl", lambda e: e(torch.zeros(4, 1176)), "need their grid_thw"),
    ],
)
def test_what_a_family_cannot_do_is_refused_by_name(checkpoint, model_type, call, message):
    encoder = VisionEncoder.from_pretrained(checkpoint(model_type), "cpu")
    with encoder, pytest.raises(ValueError, match=message):
        call(encoder)


def test_a_size_that_does_not_apply_is_refused_at_the_start(checkpoint):
    with pytest.raises(ValueError, match="max_pixels does not apply to siglip"):
        VisionEncoder.from_pretrained(checkpoint("siglip"), "cpu", max_pixels=10**6)


@pytest.mark.parametrize(
    ("model_type", "settings", "options", "message"),
    [
        ("smolvlm", {"max_image_size": {"longest_edge": 45}}, {}, r"tiles are \[3, 45, 45\], but"),
        ("smolvlm", {"do_resize": False}, {"max_pixels": 9000}, "max_pixels needs settings"),
        (
            "siglip",
            {
                "size": {"height": 60, "width": 60},
                "do_pad": True,
                "pad_size": {"height": 75, "width": 75},
            },
            {},
            r"tiles are \[3, 60, 60\]",
        ),
    ],
)
def test_settings_that_we_cannot_follow_are_refused(
    tmp_path, model_type, settings, options, message
):
    encoder = VisionEncoder.from_pretrained(
        tiled_models.save(tmp_path, model_type, **settings), "cpu"
    )
    with encoder, pytest.raises(ValueError, match=message):
        encoder.encode_images(PICTURES, **options)


def test_a_siglip_tower_saved_alone_loads_with_its_stored_position_ids(tmp_path):
    tiny_model("siglip").vision_model.save_pretrained(tmp_path)
    weights = load_file(path := tmp_path / "model.safetensors")
    key = next(key for key in weights if "position_embedding" in key)
    ids = {key.replace("position_embedding.weight", "position_ids"): torch.arange(25)[None]}
    save_file(weights | ids, path)
    with VisionEncoder.from_pretrained(tmp_path, "cpu") as encoder:
        assert_matches(encoder(tiles := random_tiles("siglip", 2)), expected("siglip", tiles))
        assert encoder.encode_images(PICTURES).embeddings.shape == (3, 144)


@pytest.mark.parametrize(
    ("model_type", "vision", "top", "message"),
    [
        ("siglip", {"vision_use_head": False}, {}, "vision_use_head is off"),
        ("siglip", {"image_size": 10**6}, {}, "image_size is 1,000,000, over the limit"),
        ("siglip", {"image_size": 13}, {}, "smaller than one patch"),
        ("siglip", {"num_hidden_layers": 1}, {}, "layers.1.* has no place"),
        ("smolvlm", {"num_hidden_layers": 10**6}, {}, "num_hidden_layers .* limit"),
        ("smolvlm", {}, {"scale_factor": 4}, "6 patches a side cannot be cut into tokens of 4"),
        ("smolvlm", {}, {"scale_factor": 2}, "proj.weight .* has shape"),
        ("smolvlm", {}, {"model_type": "smolvlm_vision"}, "a tower without its head"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, model_type, vision, top, message):
    config = json.loads(
        (path := tiled_models.save(tmp_path, model_type) / "config.json").read_text()
    )
    config["vision_config"] |= vision
    path.write_text(json.dumps(config | top))
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("geometry", "settings", "tiles"),
    [
        ("smolvlm-256m", {}, [*range(1, 17), *range(18, 33, 2)]),
        ("smolvlm-256m", {"max_tokens": 200}, [1, 2, 3, 4]),
        ("smolvlm-256m", {"token_budgets": [8, 64, 65]}, [1, 2]),
        ("smolvlm-256m", {"item_tokens": 832, "max_items": 3}, [13, 26, 39]),
        ("smolvlm-256m", {"token_budgets": [128, 832], "max_items": 4}, [2, 16]),
        ("siglip-base-224", {"max_patches": 600}, [1, 2, 3]),
        ("siglip-base-224", {"token_budgets": [8192]}, [8192]),
    ],
)
def test_graphs_hold_whole_tiles_with_a_slot_for_each(geometry, settings, tiles):
    adapter = adapter_for(*GEOMETRIES[geometry])
    capacities = [plan.capacity for plan in graph_sizes(adapter, CaptureConfig(**settings))]
    assert [capacity.frames for capacity in capacities] == tiles
    tile_tokens = 1 if "siglip" in geometry else 64
    assert [capacity.tokens for capacity in capacities] == [tile_tokens * n for n in tiles]


@pytest.mark.parametrize("profile", ["latency", "throughput"])
def test_a_profile_takes_about_the_same_rows_in_every_family(profile):
    config = CaptureConfig.from_file(profile)
    for geometry in GEOMETRIES.values():
        spec = adapter_for(*geometry).spec
        assert 0.9 < spec.rows_for(config.budgets(spec)[-1]) / (4 * config.budgets()[-1]) <= 1


@pytest.mark.parametrize(("pictures", "tokens"), [(20, [20]), (17, [16, 1]), (40, [32, 8])])
def test_the_planner_weighs_padding_in_rows(pictures, tokens):
    """One padded picture costs nearly as much as another replay, though it is only one token."""
    adapter = adapter_for(*GEOMETRIES["siglip-base-224"])
    plans = graph_sizes(adapter, CaptureConfig([1, 8, 16, 21, 32, 64]))
    planner = Planner([plan.capacity for plan in plans], 64, adapter.spec)
    assert [step.tokens for step in planner.plan(((1, 14, 14),) * pictures)] == tokens
