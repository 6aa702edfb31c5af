"""What single families need of `accelerate` and `transformers_inputs`."""

from types import SimpleNamespace

import pytest
import torch

from mm_encoder_graphs import VisionEncoder, accelerate, transformers_inputs, vllm_image_embeds
from mm_encoder_graphs.adapters.base import transformers_release
from tests.support import tiled_models
from tests.support.accelerated import assert_same_output
from tests.support.families import PICTURES
from tests.support.recipes import tiny_model
from tests.support.whole_checkpoints import picture

needs_transformers = pytest.mark.skipif(
    transformers_release() < (5, 18), reason="its models take no embeddings"
)


def encoded(saved, pictures, **options):
    with VisionEncoder.from_pretrained(saved.folder, "cpu", **options) as encoder:
        return encoder.encode_images(pictures)


def assert_same_inputs(model, ours, theirs):
    for name in theirs.keys() - {"pixel_values"}:
        assert torch.equal(ours[name], theirs[name]), name
    torch.testing.assert_close(model(**ours).logits, model(**theirs).logits, rtol=0, atol=1e-4)


@needs_transformers
@torch.no_grad()
def test_gemmas_prompt_describes_the_crops(family):
    saved, pictures = family("gemma3"), [picture(0, 260, 700), PICTURES[0]]
    out = encoded(saved, pictures, processor_kwargs={"do_pan_and_scan": True})
    ours = transformers_inputs(saved.processor, saved.text(pictures), out, model=saved.model)
    assert_same_inputs(saved.model, ours, theirs := saved.inputs(pictures, do_pan_and_scan=True))
    beams = {"max_new_tokens": 3, "num_beams": 2}
    assert torch.equal(
        saved.model.generate(**ours, **beams), saved.model.generate(**theirs, **beams)
    )


@needs_transformers
@torch.no_grad()
def test_paligemma_trains_on_a_suffix(family):
    saved, suffix = family("paligemma"), ["A cat", "No"]
    out, texts = encoded(saved, PICTURES[:2]), [saved.text([x]) for x in PICTURES[:2]]
    ours = transformers_inputs(saved.processor, texts, out, suffix=suffix)
    assert_same_inputs(saved.model, ours, saved.inputs(PICTURES[:1], PICTURES[1:2], suffix=suffix))
    assert (ours["labels"] >= 0).sum(1).tolist() == [6, 3]


@needs_transformers
@pytest.mark.parametrize(
    ("made_by", "given_to", "message"),
    [
        ("paligemma", "gemma3", "a Gemma3Processor does not fit"),
        ("glm_ocr", "glm4v", "are glm_ocr's"),
    ],
)
def test_another_familys_results_are_refused(family, made_by, given_to, message):
    saved, out = family(given_to), encoded(family(made_by), PICTURES[:1])
    with pytest.raises(ValueError, match=f"{message}|are {made_by}'s, but the model is {given_to}"):
        transformers_inputs(saved.processor, saved.placeholder, out, model=saved.model)


def test_vllm_takes_no_results_of_a_held_tower(family):
    with pytest.raises(ValueError, match="prompt of paddleocr_vl, so it cannot take results"):
        vllm_image_embeds(encoded(family("paddleocr_vl"), PICTURES[:1]))


@pytest.mark.parametrize("model_type", ["llava", "mistral3"])
@torch.no_grad()
def test_other_hidden_states_than_the_heads_come_from_the_stock_tower(family, model_type):
    saved = family(model_type)
    model, inputs = saved.copy_of_model(), saved.inputs(PICTURES[:1])
    arguments = {key: inputs[key] for key in inputs.keys() & {"pixel_values", "image_sizes"}}

    def features(model, **options):
        return model.model.get_image_features(**arguments, **options)

    with accelerate(model) as encoder:
        ours, theirs = (features(each, output_hidden_states=True) for each in (model, saved.model))
        assert_same_output(ours.pooler_output, theirs.pooler_output)
        assert encoder.stats().stock_calls == 0
        assert_same_output(tuple(ours.hidden_states), theirs.hidden_states)
        assert encoder.stats().stock_calls == 1
        ours, theirs = (features(each, vision_feature_layer=1) for each in (model, saved.model))
        assert_same_output(ours.pooler_output, theirs.pooler_output)
        assert encoder.stats().stock_calls == 2


@torch.no_grad()
def test_paddleocrs_hidden_states_are_computed_when_read(family):
    saved = family("paddleocr_vl")
    model, inputs = saved.copy_of_model(), saved.inputs(PICTURES[:2])
    if not hasattr(wanted := saved.model(**inputs, output_hidden_states=True), "image_outputs"):
        pytest.skip("this transformers does not return the tower's output")
    with accelerate(model) as encoder:
        states = model(**inputs, output_hidden_states=True).image_outputs.hidden_states
        assert encoder.stats().stock_calls == 0
        assert_same_output(tuple(states), wanted.image_outputs.hidden_states)


def test_paddleocr_with_aligned_corners_keeps_its_own_tower(family):
    model = family("paddleocr_vl").copy_of_model()
    model.model.visual.vision_model.embeddings.interpolation_align_corners = True
    with pytest.raises(RuntimeError, match="interpolation_align_corners is True"):
        accelerate(model, strict=True)


@torch.no_grad()
def test_a_siglip_tower_that_has_a_pooling_head_still_returns_its_output():
    model = tiny_model("gemma3", vision_use_head=True)
    tower, tiles = model.model.vision_tower, torch.randn(2, 3, 112, 112)
    wanted = tower(tiles)
    with accelerate(model, strict=True):
        assert_same_output(tower(tiles), wanted)


@torch.no_grad()
def test_pixtral_takes_the_stock_path_for_half_a_token(family):
    model = family("mistral3").copy_of_model()
    tower, pixels = model.model.vision_tower, torch.randn(1, 3, 42, 28)
    wanted = tower(pixels)
    with accelerate(model) as encoder:
        assert_same_output(tower(pixels), wanted)
        assert encoder.stats().stock_calls == 1


def test_attention_dropout_in_training_takes_the_stock_path(family):
    saved, model = family("glm4v"), tiny_model("glm4v", attention_dropout=0.5)
    with accelerate(model, strict=True), pytest.raises(RuntimeError, match="has dropout"):
        saved.features(PICTURES, model.train())


def test_a_pipeline_with_other_towers_gets_the_one_whose_head_we_know(family):
    parts = {
        "images": tiled_models.tiny_model("siglip"),
        "clip": tiny_model("llava").model.vision_tower,
    }
    with accelerate(SimpleNamespace(**parts, text=tiny_model("gemma3"))) as encoder:
        assert encoder.info()["model_type"] == "gemma3"
