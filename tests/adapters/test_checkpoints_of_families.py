"""Each family's checkpoints as they are published, their own settings, and what is refused."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mm_encoder_graphs import BatchEncoder, CaptureConfig, VisionEncoder, accelerate, load_output
from mm_encoder_graphs.adapters import MODEL_TYPES
from tests.support.families import PICTURES, Family
from tests.support.media_jobs import encode
from tests.support.models import assert_matches
from tests.support.recipes import tiny_model
from tests.support.refusals import assert_refused
from tests.support.whole_checkpoints import picture

WIDE = [picture(0, 260, 700), picture(1, 1400, 270), picture(2, 300, 310)]


def load(folder, **options):
    return VisionEncoder.from_pretrained(folder, "cpu", **options)


def edit_json(path, edit):
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))


def nested_as_published(key):
    """The published checkpoints are from a time when these towers had one more level."""
    flat = key.replace("vision_tower.vision_model.", "vision_tower.")
    return flat.replace("vision_tower.", "vision_tower.vision_model.")


@pytest.fixture
def copied(family, tmp_path):
    return lambda model_type: shutil.copytree(family(model_type).folder, tmp_path / "model")


@pytest.mark.parametrize("model_type", ["gemma3", "paligemma", "llava"])
def test_the_published_names_of_a_projected_tower(family, copied, model_type):
    weights = load_file(path := copied(model_type) / "model.safetensors")
    weights = {nested_as_published(key).removeprefix("model."): x for key, x in weights.items()}
    assert "vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight" in weights
    save_file(weights, path)
    with load(path.parent) as encoder:
        assert_matches(encoder.encode_images(PICTURES), family(model_type).features(PICTURES))


@pytest.mark.parametrize("model_type", ["gemma3", "llava"])
def test_a_lora_that_was_trained_under_the_published_names(family, tmp_path, model_type):
    saved, pattern = family(model_type), r".*vision_tower.{}encoder.*fc1"
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=pattern.format(""), r=2, init_lora_weights=False)
    adapted = peft.get_peft_model(saved.copy_of_model(), config)
    adapted.save_pretrained(tmp_path)
    old = {
        "target_modules": pattern.format("vision_model."),
        "base_model_name_or_path": str(saved.folder),
    }
    edit_json(tmp_path / "adapter_config.json", lambda config: config | old)
    weights = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({nested_as_published(key): x for key, x in weights.items()}, path)
    with load(tmp_path) as encoder:
        wanted = saved.features(PICTURES, adapted.merge_and_unload())
        assert_matches(encoder.encode_images(PICTURES), wanted)


def test_paddleocrs_flat_config_unused_tensors_and_old_settings(family, copied):
    saved, folder = family("paddleocr_vl"), copied("paddleocr_vl")

    def flat(config):
        config["vision_config"] |= {"model_type": "paddleocr_vl", "temporal_patch_size": 2}
        del config["vision_config"]["rope_parameters"]
        return config.pop("text_config") | config

    edit_json(folder / "config.json", flat)
    weights = load_file(path := folder / "model.safetensors")
    assert "mlp_AR.linear_1.weight" in weights
    for name in ("head.probe", "embeddings.packing_position_embedding.weight"):
        weights[f"visual.vision_model.{name}"] = torch.zeros(3, 144)
    save_file(weights, path)
    settings = saved.processor.image_processor.to_dict()
    size = settings.pop("size")
    settings |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    (folder / "processor_config.json").unlink()
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    with load(folder) as encoder:
        assert_matches(encoder.encode_images(PICTURES), saved.features(PICTURES))


def test_glms_flat_config_whose_tower_has_the_models_type(family, copied):
    def flat(config):
        config["vision_config"]["model_type"] = "glm4v"
        del config["vision_config"]["rope_parameters"]
        return config.pop("text_config") | config

    edit_json((folder := copied("glm4v")) / "config.json", flat)
    with load(folder) as encoder:
        assert_matches(encoder.encode_images(PICTURES), family("glm4v").features(PICTURES))


@pytest.mark.parametrize(
    ("model_type", "top", "vision"),
    [
        ("gemma3", {"mm_tokens_per_image": 17}, {"vision_use_head": True}),
        ("glm4v", {}, {"rms_norm_eps": 0.01, "hidden_act": "gelu", "image_size": 14}),
        ("glm_ocr", {}, {"attention_bias": False, "rms_norm_eps": 0.01}),
        ("llava", {"vision_feature_layer": -1, "multimodal_projector_bias": False}, {}),
        ("llava", {"vision_feature_layer": 1, "projector_hidden_act": "silu"}, {}),
        ("mistral3", {"multimodal_projector_bias": True}, {"hidden_act": "gelu"}),
        ("mistral3", {}, {"text": {"rms_norm_eps": 0.5}}),
    ],
)
def test_options_of_the_config(tmp_path, model_type, top, vision):
    saved = Family(tmp_path, model_type, tiny_model(model_type, top=top, **vision))
    wanted = saved.features(PICTURES)
    with load(tmp_path) as encoder:
        assert_matches(encoder.encode_images(PICTURES), wanted)
    with accelerate(saved.model, processor=saved.processor, strict=True) as encoder:
        assert_matches(encoder.encode_images(PICTURES), wanted)
        torch.testing.assert_close(saved.features(PICTURES), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3", {"resample": 3, "do_normalize": False}),
        ("paligemma", {"resample": 2, "rescale_factor": 0.01}),
        ("glm4v", {"size": {"shortest_edge": 50_001, "longest_edge": 90_001}, "resample": 2}),
        ("paddleocr_vl", {"min_pixels": 20_000, "max_pixels": 30_000}),
        ("llava", {"do_pad": True}),
        ("llava", {"do_pad": False, "size": {"shortest_edge": 80}}),
        ("mistral3", {"size": {"longest_edge": 100}}),
    ],
)
def test_the_checkpoints_own_settings_are_followed(tmp_path, model_type, settings):
    saved = Family(tmp_path, model_type, **settings)
    with load(tmp_path) as encoder:
        assert_matches(encoder.encode_images(PICTURES), saved.features(PICTURES))


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        ({}, [3, 5, 1]),
        ({"pan_and_scan_max_num_crops": 2}, [3, 3, 1]),
        (
            {"pan_and_scan_min_crop_size": 100, "pan_and_scan_min_ratio_to_activate": 1.01},
            [4, 5, 3],
        ),
    ],
)
def test_pan_and_scan_by_the_checkpoint_or_the_caller(family, tmp_path, options, tiles):
    options = options | {"do_pan_and_scan": True}
    wanted = family("gemma3").features(WIDE, **options)
    by_checkpoint = load(Family(tmp_path, "gemma3", **options).folder)
    for encoder in (by_checkpoint, load(family("gemma3").folder, processor_kwargs=options)):
        with encoder:
            assert_matches(out := encoder.encode_images(WIDE), wanted)
            assert out.grid_thw[:, 0].tolist() == tiles


def test_a_stored_result_is_reused_only_with_the_same_pan_and_scan(
    family, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    WIDE[0].save("a.png")
    saved, option = family("gemma3"), '--processor-kwargs={"do_pan_and_scan": true}'
    assert encode(saved.folder, "a.png", option) == 0
    assert encode(saved.folder, "a.png", option) == 0
    assert encode(saved.folder, "a.png") == 1
    with pytest.raises(SystemExit):
        encode(saved.folder, "a.png", "--processor-kwargs=do_pan_and_scan=1")
    assert "'do_pan_and_scan=1' is not JSON" in capsys.readouterr().err
    wanted = saved.features(WIDE[:1], do_pan_and_scan=True)
    assert_matches(load_output("out/a.png.safetensors"), wanted)
    rows = BatchEncoder(saved.folder, device="cpu", processor_kwargs={"do_pan_and_scan": True})
    assert_matches(load_output(rows({"image": ["a.png"]})["result"][0]), wanted)
    rows.close()


@pytest.mark.parametrize(
    ("model_type", "given", "message"),
    [
        ("gemma3", {"do_pan_scan": True}, "not among gemma3's processor_kwargs: do_pan_and_scan, "),
        ("gemma3", {"do_pan_and_scan": "false"}, "must be true or false, not 'false'"),
        ("gemma3", {"pan_and_scan_max_num_crops": 0}, "kwargs are not usable: .* positive"),
        ("gemma3", ["do_pan_and_scan"], "must be a dict"),
        ("glm4v", {"do_pan_and_scan": True}, "processor_kwargs: none"),
        ("llava", {"do_pad": True}, "do_pad needs image_processor_type"),
    ],
)
def test_wrong_processor_kwargs_are_refused(family, model_type, given, message):
    with pytest.raises(ValueError, match=message):
        load(family(model_type).folder, processor_kwargs=given)


@pytest.mark.parametrize("model_type", ["glm4v", "paddleocr_vl", "mistral3"])
def test_max_pixels_bounds_an_images_own_area(family, model_type):
    with load(family(model_type).folder) as encoder:
        (small,) = encoder.prepare_images([picture(0, 280, 560)], max_pixels=8 * 28**2)
        assert small.grid == (1, 4, 8)
        if model_type != "mistral3":
            (large,) = encoder.prepare_images([picture(0, 28, 56)], min_pixels=200 * 28**2)
            assert large.grid == (1, 20, 40)


@pytest.mark.parametrize(
    ("model_type", "call", "message"),
    [
        ("mistral3", lambda e: e.encode_images(PICTURES, min_pixels=9), "pictures only shrink"),
        ("mistral3", lambda e: e(torch.zeros(1, 3, 28, 28)), "pictures their image_sizes"),
        ("mistral3", lambda e: e(torch.zeros(1, 3, 28, 28), [(28, 56)]), r"needs \[3, 28, 56\]"),
        ("mistral3", lambda e: e(torch.zeros(1, 3, 28, 28), [(28, 28)] * 2), "there are 2 sizes"),
        ("mistral3", lambda e: e(torch.zeros(1, 3, 42, 28), [(42, 28)]), "multiples of 2"),
        ("llava", lambda e: e.encode_images([picture(0, 2, 900)]), "aspect ratio limit"),
        ("gemma3", lambda e: e.encode_images(PICTURES, max_pixels=9), "tiles have a fixed size"),
        ("glm_ocr", lambda e: e.encode_videos([PICTURES]), "glm_ocr is supported for images only"),
    ],
)
def test_what_a_family_cannot_do_is_refused_by_name(family, model_type, call, message):
    with load(family(model_type).folder) as encoder, pytest.raises(ValueError, match=message):
        call(encoder)


def test_padding_to_a_square_keeps_to_the_limit_on_pixels(tmp_path):
    encoder = load(Family(tmp_path, "llava", do_pad=True).folder)
    with encoder, pytest.raises(ValueError, match="20000×20000 is over the limit"):
        encoder.encode_images([picture(0, 100, 20_000)])


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.usefixtures("no_start_up_check")
def test_raster_patches_in_uint8_and_in_frames_that_are_cut_apart(family, target, kernels):
    if kernels == "triton" and target[0] == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    saved, pictures = (
        family("paddleocr_vl"),
        [picture(0, 56, 84), picture(1, 56, 84), picture(2, 84, 56)],
    )
    raw = saved.processor.image_processor(
        pictures, do_rescale=False, do_normalize=False, return_tensors="pt"
    )
    config = CaptureConfig([6, 12], recorder=target[1])
    with VisionEncoder.from_pretrained(saved.folder, target[0], "fp32", kernels, config) as encoder:
        for grids in (raw["image_grid_thw"], [(2, 4, 6), (1, 6, 4)]):
            assert_matches(encoder(raw["pixel_values"].byte(), grids), saved.features(pictures))


@pytest.mark.parametrize(
    ("model_type", "top", "vision", "message"),
    [
        ("gemma3", {"mm_tokens_per_image": 9}, {}, "8×8 patches do not pool into 9"),
        ("gemma3", {}, {"num_hidden_layers": 10**6}, "num_hidden_layers .* limit"),
        ("glm4v", {}, {"attention_bias": True}, "attention_bias is on"),
        ("llava", {"vision_feature_layer": [-2, -1]}, {}, "must name one block's output"),
        ("llava", {"vision_feature_select_strategy": "full"}, {}, "must be 'default'"),
        ("llava", {}, {"model_type": "pixtral"}, "tower is a pixtral.*; use a checkpoint of qwen"),
        ("mistral3", {"vision_feature_layer": -2}, {}, "is -2, and not the last"),
        (
            "gemma3",
            {"model_type": "gemma4"},
            {"model_type": "gemma4_vision"},
            ", ".join(MODEL_TYPES),
        ),
        ("gemma3", {"model_type": "aya_vision"}, {}, ", ".join(MODEL_TYPES)),
        ("llava", {"model_type": "llava_next"}, {}, ", ".join(MODEL_TYPES)),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copied, model_type, top, vision, message):
    path = copied(model_type) / "config.json"
    edit_json(
        path, lambda config: config | top | {"vision_config": config["vision_config"] | vision}
    )
    assert_refused(path.parent, message)


def test_accelerate_refuses_another_model_that_holds_the_same_tower(family):
    config = family("llava").model.config
    parts = {"vision_config": config.vision_config, "text_config": config.text_config}
    model = transformers.LlavaNextModel(transformers.LlavaNextConfig(**parts))
    with pytest.raises(ValueError, match=f"has 0 supported .* {', '.join(MODEL_TYPES)}"):
        accelerate(model)
