"""The model types that reuse a family's tower, each against transformers' own classes."""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from mm_encoder_graphs import (
    CaptureConfig,
    VisionEncoder,
    accelerate,
    load_output,
    transformers_inputs,
    vllm_image_embeds,
    vllm_video_embeds,
)
from mm_encoder_graphs.adapters import MODEL_TYPES, adapter_for
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.cli import main
from tests.support import models
from tests.support.accelerated import assert_same_output, our_warnings
from tests.support.models import assert_matches, expected, random_pixels
from tests.support.other_models import CASES, OtherCheckpoint
from tests.support.recipes import RECIPES
from tests.support.tiled_models import TILED
from tests.support.whole_checkpoints import IMAGE, VIDEO, clip, picture

GRIDS = [(1, 10, 18), (2, 4, 6)]  # the first is cut by Qwen2.5's windows along both axes
IMAGES, CLIP = [picture(0), picture(1, 128, 64)], clip(2)
OMNI = ["qwen2_5_omni-thinker", "qwen3_omni_moe-thinker"]
TAKE_RESULTS = ["qwen4_exp", "qwen4", "qwen4_moe", "cosmos3_omni"]
IS_TOO_OLD = transformers.__version__.startswith("5.17.")
needs_encoder_outputs = pytest.mark.skipif(IS_TOO_OLD, reason="its models take no embeddings")


def but_for_repeats(cases):
    """Leaves to the exhaustive run each case whose tower and processor another one has too."""
    repeats = ("qwen2_5_omni-thinker", "qwen3_omni_moe-thinker", "colqwen2-qwen2_vl", "qwen4_moe")
    return [pytest.param(c, marks=[pytest.mark.exhaustive] * (c in repeats)) for c in cases]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda case: OtherCheckpoint(tmp_path_factory.mktemp(case), case))


def load(folder):
    return VisionEncoder.from_pretrained(folder, "cpu")


def assert_has_tower_of(encoder, checkpoint):
    pixels = random_pixels(checkpoint.family, GRIDS)
    assert_matches(encoder(pixels, GRIDS), expected(checkpoint.tower, pixels, GRIDS))


def inputs_of(checkpoint):
    """What the model's own processor makes of IMAGES, and of CLIP if it takes videos."""
    processor = checkpoint.processor
    if checkpoint.model_type == "colqwen2":
        return processor(images=IMAGES)
    text = f"See {IMAGE}{VIDEO}{IMAGE}?"
    if checkpoint.model_type == "cohere_compass":
        pixels = processor.image_processor(IMAGES[:1], return_tensors="pt")
        ids = torch.tensor([[1, models.VISION_START, *[models.IMAGE_TOKEN] * 15, 5]])
        return {"input_ids": ids, "mm_token_type_ids": (ids == models.IMAGE_TOKEN).int(), **pixels}
    metadata = [VideoMetadata(len(CLIP), 2, frames_indices=list(range(len(CLIP))))]
    video = {"videos": [CLIP], "video_metadata": metadata, "do_sample_frames": False}
    return processor(text=[text], images=IMAGES, return_tensors="pt", **video)


def assert_prepares_as_the_processor(encoder, checkpoint):
    inputs = inputs_of(checkpoint)
    pixels, grids = inputs["pixel_values"], inputs["image_grid_thw"]
    if pixels.ndim == 3:  # ColQwen2 pads each image's patches
        pixels = torch.cat([rows[: grid.prod()] for rows, grid in zip(pixels, grids, strict=True)])
    assert_matches(encoder.encode_images(IMAGES), expected(checkpoint.tower, pixels, grids))
    if "video_grid_thw" in inputs:
        patches = inputs["pixel_values_videos"], inputs["video_grid_thw"]
        assert_matches(encoder.encode_videos([CLIP]), expected(checkpoint.tower, *patches))


def test_every_record_is_tested():
    others = (case.partition("-")[0] for case in CASES)
    assert {*models.MODEL_TYPES, *TILED, *RECIPES, *others} == set(MODEL_TYPES)


@pytest.mark.parametrize("case", CASES)
def test_from_pretrained_replays_transformers_tower(saved, target, case):
    checkpoint, config = saved(case), CaptureConfig(token_budgets=[64], recorder=target[1])
    with VisionEncoder.from_pretrained(
        checkpoint.folder, target[0], "fp32", capture=config
    ) as ours:
        assert_has_tower_of(ours, checkpoint)
        assert (ours.stats().replays, ours.stats().eager_items) == (1, 0)
        assert ours.info()["model_type"] == checkpoint.model_type


def test_separate_q_k_and_v_run_through_triton(saved, device):
    checkpoint = saved("qwen2_5_omni")
    pixels, grids = random_pixels(checkpoint.family, [(1, 2, 4)]), [(1, 2, 4)]
    config = CaptureConfig(recorder="none")
    with VisionEncoder.from_pretrained(checkpoint.folder, device, "fp32", "triton", config) as ours:
        assert_matches(ours(pixels, grids), expected(checkpoint.tower, pixels, grids))


@pytest.mark.parametrize(
    "case", but_for_repeats(case for case in CASES if case != "cohere_compass")
)
def test_pictures_are_prepared_as_the_models_own_processor_does(saved, case):
    with load(saved(case).folder) as encoder:
        assert_prepares_as_the_processor(encoder, saved(case))


@pytest.mark.parametrize("case", OMNI)
def test_omnis_published_file_holds_audio_settings_and_limits_that_videos_ignore(
    saved, tmp_path, monkeypatch, case
):
    checkpoint = saved(case)
    folder = shutil.copytree(checkpoint.folder, tmp_path / "model")
    (folder / "processor_config.json").unlink()
    settings = transformers.WhisperFeatureExtractor().to_dict() | {
        "processor_class": type(checkpoint.processor).__name__,
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": checkpoint.tower.config.patch_size,
        "min_pixels": 3136,
        "max_pixels": 12845056,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    # transformers 5.17 writes this file's limits into the defaults of its classes.
    for cls in (transformers.Qwen2VLImageProcessor, transformers.Qwen2VLVideoProcessor):
        monkeypatch.setattr(cls, "size", dict(cls.size))
    processor = type(checkpoint.processor).from_pretrained(folder)
    preprocessor = open_checkpoint(folder).preprocessor()
    for frames in (CLIP, CLIP.repeat(12, 1).repeat(12, 2)):
        theirs = processor(text=[IMAGE + VIDEO], images=[frames[0]], videos=[frames])
        assert preprocessor.prepare_videos([frames])[0].grid == tuple(theirs["video_grid_thw"][0])
        assert preprocessor.prepare_images([frames[0]])[0].grid == tuple(
            theirs["image_grid_thw"][0]
        )


@pytest.mark.parametrize("case", but_for_repeats(CASES))
@torch.no_grad()
def test_an_accelerated_model_replays_and_answers_as_the_stock_one(saved, case, caplog):
    checkpoint = saved(case)
    model, inputs = checkpoint.model, inputs_of(checkpoint)
    arguments = random_pixels(checkpoint.family, GRIDS), torch.tensor(GRIDS)

    def answer():
        out = getattr(model, "thinker", model)(**inputs, output_hidden_states=True)
        return out.embeddings if checkpoint.model_type == "colqwen2" else out.logits

    wanted, wanted_of_tower = answer(), checkpoint.tower(*arguments)
    config = CaptureConfig(token_budgets=[64, 320], recorder="tape")
    with accelerate(model, config, processor=checkpoint.processor, strict=True) as encoder:
        torch.testing.assert_close(answer(), wanted, rtol=0, atol=5e-5)
        assert encoder.stats().replays == 1 + ("video_grid_thw" in inputs)
        assert_same_output(checkpoint.tower(*arguments), wanted_of_tower)
        assert encoder.info()["model_type"] == checkpoint.model_type
        if case != "cohere_compass":
            assert_prepares_as_the_processor(encoder, checkpoint)
    assert our_warnings(caplog) == []


@pytest.mark.parametrize("case", [case for case in CASES if "thinker" not in case])
def test_a_tower_saved_alone(saved, tmp_path, case):
    saved(case).tower.save_pretrained(tmp_path)
    with load(tmp_path) as encoder:
        assert_has_tower_of(encoder, saved(case))


def test_a_type_that_transformers_lacks_asks_for_an_upgrade(tmp_path, monkeypatch):
    monkeypatch.setitem(MODEL_TYPES, "qwen9", MODEL_TYPES["qwen4"]._replace(name="qwen9"))
    (tmp_path / "config.json").write_text('{"model_type": "qwen9"}')
    with pytest.raises(ValueError, match=r"transformers 5\..* does not know qwen9; upgrade"):
        load(tmp_path)


def test_colqwen2_takes_its_family_from_a_vision_config():
    fields = models.VISION["qwen2_5_vl"]
    named = fields | {"model_type": "qwen2_5_vl_vision"}
    assert adapter_for("colqwen2", named).spec == adapter_for("qwen2_5_vl", fields).spec
    assert adapter_for("colqwen2", {}).spec == adapter_for("qwen2_vl", {}).spec


@pytest.mark.parametrize("has_settings", [True, False])
def test_another_processors_pictures_are_refused_with_the_cause(
    saved, tmp_path, caplog, has_settings
):
    checkpoint = saved("cohere_compass")
    folder = shutil.copytree(checkpoint.folder, tmp_path / "model")
    if not has_settings:
        (folder / "processor_config.json").unlink()
    inputs = inputs_of(checkpoint)
    pixels, grid = inputs["pixel_values"], inputs["image_grid_thw"]
    for encoder in (load(folder), accelerate(checkpoint.model)):
        with encoder:
            assert_matches(encoder(pixels, grid), expected(checkpoint.tower, pixels, grid))
            with pytest.raises(ValueError, match=r"CohereCompassImageProcessor.*pixel_values"):
                encoder.encode_images(IMAGES)
            with pytest.raises(ValueError, match=r"CohereCompassVideoProcessor.*pixel_values"):
                encoder.encode_videos([CLIP])
            with pytest.raises(ValueError, match="uint8"):
                encoder(pixels.to(torch.uint8), grid)
    assert our_warnings(caplog) == []


@needs_encoder_outputs
@pytest.mark.parametrize("case", TAKE_RESULTS)
@torch.no_grad()
def test_results_give_the_pictures_logits(saved, case):
    checkpoint = saved(case)
    with load(checkpoint.folder) as encoder:
        results = encoder.encode_images(IMAGES), encoder.encode_videos([CLIP], frame_rate=2)
    model, text = checkpoint.model, f"See {IMAGE}{VIDEO}{IMAGE}?"
    ours = transformers_inputs(checkpoint.processor, text, *results, model=model)
    wanted = model(**inputs_of(checkpoint)).logits
    torch.testing.assert_close(model(**ours).logits, wanted, rtol=0, atol=5e-5)


@needs_encoder_outputs
def test_results_of_cosmos_tower_alone_fit_it_but_not_the_reverse(saved, tmp_path):
    checkpoint = saved("cosmos3_omni")
    checkpoint.tower.save_pretrained(tmp_path)
    with load(tmp_path) as encoder:
        result = encoder.encode_images(IMAGES[:1])
    inputs = transformers_inputs(checkpoint.processor, IMAGE, result, model=checkpoint.model)
    assert torch.equal(inputs["mm_encoder_outputs"]["image"].pooler_output[0], result.embeddings)
    result, qwen = replace(result, model_type="cosmos3_omni"), models.tiny_model("qwen3_vl")
    with pytest.raises(ValueError, match="are cosmos3_omni's, but the model is qwen3_vl"):
        transformers_inputs(checkpoint.processor, IMAGE, result, model=qwen)


@pytest.mark.parametrize("case", [*OMNI, "colqwen2-qwen2_5_vl", "cohere_compass"])
def test_results_are_refused_where_we_cannot_build_the_models_inputs(saved, case):
    checkpoint = saved(case)
    with load(checkpoint.folder) as encoder:
        result = encoder(random_pixels(checkpoint.family, GRIDS[:1]), GRIDS[:1])
    cause = f"{checkpoint.model_type} cannot be given results"
    for helper in (vllm_image_embeds, vllm_video_embeds):
        with pytest.raises(ValueError, match=cause):
            helper(result)
    if not IS_TOO_OLD:
        with pytest.raises(ValueError, match=cause):
            transformers_inputs(checkpoint.processor, IMAGE, result)


@needs_encoder_outputs
def test_colqwen2_would_ignore_even_its_inner_models_results(saved, whole_checkpoint):
    inner = whole_checkpoint("qwen2_vl")
    with load(inner.folder) as encoder:
        result = encoder.encode_images(IMAGES[:1])
    with pytest.raises(ValueError, match="colqwen2 cannot be given results"):
        transformers_inputs(inner.processor, IMAGE, result, model=saved("colqwen2-qwen2_vl").model)


@pytest.mark.parametrize(
    "case", ["qwen2_5_omni", "qwen3_omni_moe", "colqwen2-qwen2_5_vl", "cohere_compass"]
)
def test_check_and_plan(saved, case, capsys):
    checkpoint = saved(case)
    assert main(["check", str(checkpoint.folder), "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count("  ok\n") == 4
    assert main(["plan", str(checkpoint.folder)]) == 0
    assert f": {checkpoint.model_type} in " in capsys.readouterr().out


def test_encode_stores_the_model_type_or_refuses_at_once(saved, tmp_path, capsys):
    IMAGES[0].save(path := tmp_path / "a.png")
    arguments = [str(path), "--out", str(tmp_path / "out"), "--device", "cpu"]
    assert main(["encode", str(saved("cohere_compass").folder), *arguments]) == 2
    assert "CohereCompassImageProcessor, not Qwen2VLImageProcessor" in capsys.readouterr().err
    checkpoint = saved("qwen3_omni_moe")
    assert main(["encode", str(checkpoint.folder), *arguments]) == 0
    stored = load_output(tmp_path / "out" / "a.png.safetensors")
    patches = checkpoint.processor.image_processor(IMAGES[:1], return_tensors="pt")
    assert_matches(stored, expected(checkpoint.tower, *patches.values()))
    assert stored.model_type == "qwen3_omni_moe"
