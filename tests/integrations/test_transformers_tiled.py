"""`accelerate` and `transformers_inputs` on the families that take tiles."""

import copy
from functools import cache
from types import SimpleNamespace

import peft
import pytest
import torch

from mm_encoder_graphs import (
    CaptureConfig,
    VisionEncoder,
    accelerate,
    save_output,
    transformers_inputs,
    vllm_image_embeds,
)
from mm_encoder_graphs.adapters.base import transformers_release
from tests.support import models
from tests.support.accelerated import assert_same_output
from tests.support.models import assert_matches
from tests.support.tiled_models import (
    CHAT_MODELS,
    TILE_TOKENS,
    TILED,
    expected_of_pictures,
    features,
    image_processor,
    random_tiles,
    tiny_model,
    whole_processor,
)
from tests.support.whole_checkpoints import picture

PICTURES = [picture(0, 96, 160), picture(1, 300, 70), picture(2, 33, 33)]
TEXT = ["See <image> and <image>?", "Nothing", "<image>Why?"]
NESTED = [PICTURES[:2], [], PICTURES[2:]]
needs_transformers = pytest.mark.skipif(
    transformers_release() < (5, 21), reason="its models take no list of embeddings"
)


@pytest.fixture
def twins(target, no_start_up_check):
    """twins(model_type) is an accelerated model, its encoder, and a stock twin on the CPU."""
    made = []

    def make(model_type, strict=True, **vision):
        model = tiny_model(model_type, **vision).to(target[0])
        budgets = [tiles * TILE_TOKENS[model_type] for tiles in (2, 5)]
        config = CaptureConfig(token_budgets=budgets, recorder=target[1])
        made.append(accelerate(model, config, strict=strict, processor=image_processor(model_type)))
        return model, made[-1], tiny_model(model_type, **vision)

    yield make
    for encoder in made:
        encoder.close()


def tower_of(model):
    return getattr(model, "model", model).vision_model


def assert_same_features(model, stock, tiles):
    assert models.errors(features(model, tiles), features(stock, tiles)).max() <= 5e-5


@pytest.mark.parametrize("model_type", TILED)
@torch.no_grad()
def test_the_tower_returns_transformers_own_output(twins, device, model_type):
    (model, encoder, stock), tiles = twins(model_type), random_tiles(model_type, 6)
    for options in ({}, {"return_dict": False}):
        ours = tower_of(model)(pixel_values=tiles.to(device), **options)
        theirs = tower_of(stock)(tiles, **options)
        assert type(ours) is type(theirs)
        assert len(ours) == len(theirs)
    assert_same_output(tuple(x.cpu() for x in ours), theirs)
    assert_same_features(model, stock, tiles)
    assert encoder.stats().real_tokens == 3 * 6 * TILE_TOKENS[model_type]
    assert_matches(encoder.encode_images(PICTURES), expected_of_pictures(model_type, PICTURES))


@pytest.mark.parametrize("model_type", CHAT_MODELS)
def test_a_padded_batch_generates_the_same_tokens(model_type):
    model, stock = tiny_model(model_type), tiny_model(model_type)
    inputs = whole_processor(model_type)(
        text=TEXT, images=NESTED, padding=True, return_tensors="pt"
    )
    config = CaptureConfig(max_tokens=8 * TILE_TOKENS[model_type], recorder="tape")
    with accelerate(model, config, strict=True) as encoder:
        ours = model.generate(**inputs, max_new_tokens=4)
        assert encoder.stats().real_tokens == 21 * TILE_TOKENS[model_type]
    assert torch.equal(ours, stock.generate(**inputs, max_new_tokens=4))


@torch.no_grad()
def test_siglips_whole_model_replays(twins, device):
    model, encoder, stock = twins("siglip")
    inputs = torch.tensor([[1, 2, 3]]), random_tiles("siglip", 2)
    ours = model(*(x.to(device) for x in inputs)).logits_per_image
    torch.testing.assert_close(ours.cpu(), stock(*inputs).logits_per_image, rtol=0, atol=1e-5)
    assert encoder.stats().replays == 1


@pytest.mark.parametrize("model_type", TILED)
def test_edits_and_casts_are_followed(twins, model_type):
    (model, encoder, stock), tiles = twins(model_type), random_tiles(model_type, 2)
    for each in (model, stock):
        each.load_state_dict(tiny_model(model_type, seed=1).state_dict())
        if model_type == "siglip":
            ids = each.vision_model.embeddings.position_ids
            ids.copy_(ids.flip(1))
    assert_same_features(model, stock, tiles)
    assert_matches(encoder(tiles), features(stock, tiles))
    for each in (model, stock):
        each.half().float()
    assert_same_features(model, stock, tiles)


def test_the_encoder_follows_a_replaced_connector(twins, device):
    (model, encoder, stock), tiles = twins("smolvlm"), random_tiles("smolvlm", 2)
    assert_matches(encoder(tiles), features(stock, tiles))
    stock.model.connector = tiny_model("smolvlm", seed=1).model.connector
    model.model.connector = copy.deepcopy(stock.model.connector).to(device)
    assert_matches(encoder(tiles), features(stock, tiles))


def test_a_replaced_tower_is_not_mixed_with_the_models_head(twins):
    model, encoder, _ = twins("smolvlm")
    model.model.vision_model = copy.deepcopy(model.model.vision_model)
    with pytest.raises(RuntimeError, match="tower has been replaced"):
        encoder(random_tiles("smolvlm", 1))


def test_siglip_replays_under_autocast_to_its_own_dtype(twins, device):
    model, encoder, _ = twins("siglip")
    with torch.autocast(device, torch.bfloat16):
        features(model.bfloat16(), random_tiles("siglip", 1))
    assert encoder.stats().replays == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@torch.no_grad()
def test_tracing_gets_the_stock_tower_though_the_connector_lies_outside_it():
    model, (first, second) = tiny_model("idefics3"), random_tiles("idefics3", 2)[:, None]
    tower, wanted = model.model.vision_model, model.model.vision_model(second).last_hidden_state
    with accelerate(model) as encoder:
        frozen = torch.jit.trace(tower, first, strict=False, check_trace=False)
        assert encoder.stats().real_tokens == 0
    assert_same_output(frozen(second)["last_hidden_state"], wanted)


def test_a_connector_trains_on_a_frozen_tower_that_replays(twins, device):
    model, encoder, stock = twins("smolvlm")
    tiles, gradients = random_tiles("smolvlm", 2)[None], []
    for each in (model, stock):
        each.model.vision_model.requires_grad_(False)
        each.get_image_features(tiles.to(each.device)).pooler_output[0].square().sum().backward()
        gradients.append(each.model.connector.modality_projection.proj.weight.grad.cpu())
    assert models.errors(*gradients).max() < 1e-4
    assert encoder.stats().replays == 1


def partial_mask(device):
    mask = torch.ones(1, 6, 6, dtype=torch.bool, device=device)
    mask[:, 3:] = False
    return {"patch_attention_mask": mask}


@pytest.mark.parametrize(
    ("model_type", "side", "options", "cause"),
    [
        ("smolvlm", 90, partial_mask, "patch_attention_mask hides some patches"),
        ("smolvlm", 42, lambda _: {}, "not tiles of the config's image_size"),
        ("siglip", 98, lambda _: {"interpolate_pos_encoding": True}, "not tiles"),
        ("siglip", 74, lambda _: {"interpolate_pos_encoding": True}, "interpolate_pos_encoding"),
        ("siglip", 75, lambda _: {"output_hidden_states": True}, "output_hidden_states"),
    ],
)
@torch.no_grad()
def test_other_calls_take_the_stock_path(twins, device, caplog, model_type, side, options, cause):
    model, encoder, stock = twins(model_type, strict=False)
    pixels = torch.randn(1, 3, side, max(side, 75), device=device)
    ours, theirs = (tower_of(m.to(device))(pixels, **options(device)) for m in (model, stock))
    assert_same_output(ours, theirs)
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (0, 1)
    assert cause in caplog.text


def test_dropout_in_training_takes_the_stock_path(twins):
    model, _, stock = twins("siglip", attention_dropout=0.5)
    assert_same_features(model, stock, tiles := random_tiles("siglip", 1))
    with pytest.raises(RuntimeError, match="training mode, and has dropout"):
        features(model.train(), tiles)


def test_a_tower_without_its_head_is_refused():
    with pytest.raises(ValueError, match="head lies beside its tower; pass the whole model"):
        accelerate(tiny_model("idefics3").model.vision_model)


def test_a_pipeline_with_siglip_beside_a_language_model_gets_the_latter():
    pipeline = SimpleNamespace(images=tiny_model("siglip"), text=models.tiny_model("qwen2_vl"))
    with accelerate(pipeline) as encoder:
        assert encoder.info()["model_type"] == "qwen2_vl"


@pytest.fixture(scope="module")
def encoded(checkpoint):
    @cache
    def encode(model_type):
        with VisionEncoder.from_pretrained(checkpoint(model_type), "cpu") as encoder:
            return encoder.encode_images(PICTURES)

    return encode


@needs_transformers
@pytest.mark.parametrize("model_type", CHAT_MODELS)
@torch.no_grad()
def test_stored_results_stand_in_for_pictures(encoded, tmp_path, model_type):
    model, processor = tiny_model(model_type), whole_processor(model_type)
    save_output(tmp_path / "out", encoded(model_type))
    ours = transformers_inputs(processor, TEXT, images=[tmp_path / "out"], model=model)
    theirs = processor(text=TEXT, images=NESTED, padding=True, return_tensors="pt")
    assert torch.equal(ours["input_ids"], theirs["input_ids"])
    torch.testing.assert_close(model(**ours).logits, model(**theirs).logits, rtol=0, atol=1e-4)

    ours = transformers_inputs(processor, TEXT[::2], images=[tmp_path / "out"], model=model)
    theirs = processor(text=TEXT[::2], images=NESTED[::2], padding=True, return_tensors="pt")
    beams = {"max_new_tokens": 3, "num_beams": 2}
    assert torch.equal(model.generate(**ours, **beams), model.generate(**theirs, **beams))


@needs_transformers
def test_results_that_do_not_fit_are_refused(encoded, checkpoint):
    processor, one = whole_processor("smolvlm"), encoded("smolvlm").split()[0]
    with VisionEncoder.from_pretrained(checkpoint("smolvlm"), "cpu") as encoder:
        bare_tiles = encoder(random_tiles("smolvlm", 1))
    config = peft.LoraConfig(target_modules=["modality_projection.proj"])
    adapted = peft.get_peft_model(tiny_model("smolvlm"), config)
    config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["connector"])
    with_a_copy = peft.get_peft_model(tiny_model("smolvlm"), config)
    for text, arguments, message in [
        ("<image>", {"images": one, "model": with_a_copy}, "tower has adapters"),
        ("<image>", {"images": bare_tiles}, "does not say how its tiles lie"),
        ("<image>", {"images": encoded("siglip").split()[0]}, "siglip cannot be given results"),
        ("<image>", {"images": encoded("idefics3").split()[0]}, "image_seq_len makes 28"),
        ("<image>", {"images": one, "model": adapted}, "tower has adapters"),
        ("<image><video>", {"images": one}, "smolvlm is supported for images only"),
        ("<video>", {"videos": one}, "is an image, but was given among the videos"),
    ]:
        with pytest.raises(ValueError, match=message):
            transformers_inputs(processor, text, **arguments)


@pytest.mark.parametrize("model_type", CHAT_MODELS)
def test_a_transformers_that_wants_one_tensor_of_tiles_is_refused(monkeypatch, model_type):
    processor = whole_processor(model_type)
    monkeypatch.setattr("transformers.__version__", "5.20.2")
    with pytest.raises(RuntimeError, match=r"needs transformers 5\.21 or later"):
        transformers_inputs(processor, "Hello")


def test_vllm_cannot_take_tiled_results(encoded):
    with pytest.raises(ValueError, match="prompt of smolvlm, so it cannot take results"):
        vllm_image_embeds(encoded("smolvlm"))
