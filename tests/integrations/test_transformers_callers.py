"""Ordinary ways to hold and call a model use the graphs, and any stock call is reported."""

import copy
import logging
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate.hooks import remove_hook_from_module

from mm_encoder_graphs import accelerate
from tests.support.accelerated import (
    GRID,
    assert_replays_like,
    assert_same_output,
    assert_takes_stock_path_like,
    logits,
    our_warnings,
    prompt,
    tower_arguments,
    with_exhaustive,
)
from tests.support.models import (
    FAMILIES,
    MODEL_TYPES,
    assert_matches,
    expected,
    tiny_config,
    tiny_model,
)
from tests.support.whole_checkpoints import IMAGE, clip, picture


def tower_outputs(model, inputs):
    """The tower's image and video outputs, which the model returns only from transformers 5.24."""
    outputs = []
    with model.model.visual.register_forward_hook(lambda *call: outputs.append(call[2])):
        model(**inputs, output_hidden_states=True)
    return outputs


@pytest.mark.parametrize("model_type", with_exhaustive(MODEL_TYPES, *FAMILIES, "qwen3_5"))
@torch.no_grad()
def test_the_tower_returns_transformers_whole_output(twins, model_type):
    model, encoder, stock = twins(model_type, budgets=[16, 32])
    # Ragged windows, a frame beyond the largest graph, and a video that takes several replays.
    arguments = tower_arguments(model, [(1, 10, 12), (1, 12, 18), (5, 4, 10), (1, 2, 2)])
    ours, theirs = model.model.visual(*arguments), stock.model.visual(*arguments)
    assert list(ours) == list(theirs)
    assert ours[0] is ours.last_hidden_state
    tuples = [each.model.visual(*arguments, return_dict=False) for each in (model, stock)]
    model.model.visual(*tower_arguments(model))  # must not change what was returned before
    assert_same_output(ours, theirs)
    assert_same_output(*tuples)
    assert (encoder.stats().eager_items, encoder.stats().stock_calls) == (2, 0)


@torch.no_grad()
def test_the_tower_takes_what_the_stock_one_takes(twins):
    model, encoder, stock = twins("qwen2_vl")
    pixels, grid = tower_arguments(model)
    for given in (pixels[None], pixels.flatten(), (pixels.abs() * 2).to(torch.uint8)):
        ours, theirs = (m.model.visual(hidden_states=given, grid_thw=grid) for m in (model, stock))
        assert_same_output(ours, theirs)
    padded = torch.cat([grid, 0 * grid])
    assert_same_output(model.model.visual(pixels, padded), stock.model.visual(pixels, padded))
    with pytest.raises(ValueError, match="has 56 rows, but grid_thw describes 60"):
        model.model.visual(pixels[4:], grid)
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (4, 0)


def test_a_frame_beyond_our_limit_takes_the_stock_path(twins, monkeypatch):
    model, encoder, stock = twins("qwen2_vl")
    monkeypatch.setattr("mm_encoder_graphs.media.limits.MAX_FRAME_TOKENS", 5)
    assert_takes_stock_path_like(model, encoder, stock)


@pytest.mark.parametrize(
    ("model_type", "in_config"), [*((name, False) for name in FAMILIES), ("qwen3_vl", True)]
)
@torch.no_grad()
def test_a_model_that_is_asked_for_hidden_states_replays(twins, model_type, in_config):
    model, encoder, stock = twins(model_type, strict=True)
    for each in (model, stock) if in_config else ():
        for config in (each.config, each.config.vision_config, each.config.text_config):
            config.output_hidden_states = True
    options = {} if in_config else {"output_hidden_states": True}
    ours, theirs = (each(**prompt(each), **options) for each in (model, stock))
    assert_same_output(ours.hidden_states, theirs.hidden_states)
    assert encoder.stats().replays == 2


@torch.no_grad()
def test_the_towers_hidden_states_are_there_for_whoever_reads_them(twins):
    model, encoder, stock = twins("qwen3_vl")
    ours, theirs = (tower_outputs(each, prompt(each)) for each in (model, stock))
    assert list(ours[0]) == list(theirs[0])
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (2, 0)
    states = ours[0].hidden_states
    assert_same_output(states[-2], theirs[0].hidden_states[-2])
    assert_same_output(torch.stack(states), torch.stack(theirs[0].hidden_states))
    assert len((None,) + states + (None,)) == len(states) + 2 == 6  # noqa: RUF005
    for whole in (
        type(states)(states),
        tuple(states.to(model.device)),
        copy.deepcopy(states),
        pickle.loads(pickle.dumps(states)),
    ):
        assert_same_output(whole, theirs[0].hidden_states)
    assert encoder.stats().stock_calls == 1
    encoder.close()
    assert_same_output(ours[1].hidden_states[:], theirs[1].hidden_states)


@pytest.mark.parametrize("changed", ["weights", "data", "pixels"])
@torch.no_grad()
def test_hidden_states_are_never_those_of_a_later_tower(twins, changed):
    model, _, _ = twins("qwen2_vl")
    out = tower_outputs(model, inputs := prompt(model))
    weight = model.model.visual.blocks[0].attn.proj.weight
    if changed == "data":
        weight.data.mul_(1.5)
    else:
        (weight if changed == "weights" else inputs["pixel_values"]).add_(1e-8)
    with pytest.raises(RuntimeError, match="have changed since the call"):
        out[0].hidden_states[1]


@torch.no_grad()
def test_get_image_features_gives_the_towers_hidden_states_at_once(twins):
    model, encoder, stock = twins("qwen2_5_vl")
    ours, theirs = (
        each.get_image_features(*tower_arguments(each), output_hidden_states=True)
        for each in (model, stock)
    )
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (0, 1)
    assert type(ours.hidden_states) is tuple
    assert_same_output(ours, theirs)


@torch.no_grad()
def test_a_call_with_its_own_layout_takes_the_stock_path(twins):
    model, encoder, stock = twins("qwen2_vl")
    halves = torch.tensor([0, 30, 60], dtype=torch.int32, device=model.device)
    assert_same_output(
        *(each.model.visual(*tower_arguments(each), cu_seqlens=halves) for each in (model, stock))
    )
    assert encoder.stats().stock_calls == 1


def test_a_device_map_with_the_tower_on_one_device_replays(speed_up, device, checkpoint, tmp_path):
    language = "model.language_model"
    whole = ("model.visual", "lm_head", f"{language}.layers.0")
    whole += tuple(f"{language}.{name}" for name in ("embed_tokens", "norm", "rotary_emb"))
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        checkpoint("qwen2_5_vl"),
        device_map=dict.fromkeys(whole, device) | {f"{language}.layers.1": "disk"},
        offload_folder=tmp_path,
    )
    visual, stock = model.model.visual, tiny_model("qwen2_5_vl")
    assert hasattr(visual.blocks[0].attn.qkv, "_hf_hook")
    dispatching_forward = visual.forward
    encoder = speed_up(model, move=False, strict=True)
    assert_replays_like(model, encoder, stock)
    logits(model, output_hidden_states=True)
    encoder.close()
    assert visual.forward is dispatching_forward
    assert visual._old_forward.__self__ is visual

    remove_hook_from_module(visual, recurse=True)
    assert_replays_like(model, speed_up(model, move=False, strict=True), stock)


def test_stock_calls_are_counted_and_each_cause_is_logged_once(twins, caplog):
    model, encoder, stock = twins("qwen2_vl")
    for _ in range(2):
        model(**prompt(model))
        logits(model, output_attentions=True)
    assert_replays_like(model.double().float(), encoder, stock)
    encoder.close()
    logits(model)
    assert encoder.stats().stock_calls == 8
    ours = our_warnings(caplog)
    assert ["gradients" in line for line in ours] == [True, False]
    assert "output_attentions" in ours[1]


def test_strict_raises_in_place_of_the_stock_path(twins, speed_up):
    model, encoder, stock = twins("qwen2_vl", strict=True)
    with pytest.raises(RuntimeError, match=r"strict=True.*needs gradients"):
        model(**prompt(model))
    hook = model.model.visual.merger.register_forward_hook(lambda *call: None)
    for call in (lambda: logits(model), lambda: speed_up(model, strict=True)):
        with pytest.raises(RuntimeError, match=r"strict=True.*merger has a hook"):
            call()
    hook.remove()
    assert_replays_like(model, encoder, stock)
    assert encoder.stats().stock_calls == 0


def test_a_pipeline_replays_and_its_processor_is_used(speed_up, device, whole_checkpoint):
    folder = whole_checkpoint("qwen2_5_vl").folder
    pipe = transformers.pipeline("image-text-to-text", str(folder), device=device)
    pipe.processor.image_processor.size.longest_edge = 6 * 28**2

    def answer():
        return pipe(picture(0), text=IMAGE, generate_kwargs={"max_new_tokens": 4})

    wanted, encoder = answer(), speed_up(pipe, move=False, strict=True)
    assert answer() == wanted
    assert encoder.stats().replays == 1
    assert encoder.encode_images([picture(0)]).grid_thw.tolist() == [[1, 2, 6]]


def test_colqwen2_replays(speed_up, device):
    config = transformers.ColQwen2Config(vlm_config=tiny_config("qwen2_vl"))
    model = transformers.ColQwen2ForRetrieval(config).eval().to(device)
    model.vlm.load_state_dict(tiny_model("qwen2_vl").model.state_dict())
    inputs = prompt(tiny_model("qwen2_vl").to(device))
    page = {
        "input_ids": inputs["input_ids"][:, :18],
        "pixel_values": inputs["pixel_values"][None],
        "image_grid_thw": inputs["image_grid_thw"],
    }
    with torch.no_grad():
        wanted, encoder = model(**page).embeddings, speed_up(model, strict=True)
        assert_same_output(model(**page, output_hidden_states=True).embeddings, wanted)
    assert encoder.stats().replays == 1


def test_subclasses_replay(speed_up, device):
    class Retriever(transformers.Qwen2_5_VLModel):
        """Written in the style of colpali-engine's models."""

        def forward(self, **inputs):
            return super().forward(**inputs, use_cache=False, output_hidden_states=True)[0]

    stock = tiny_model("qwen2_5_vl").to(device)
    model = Retriever(stock.config).eval()
    model.load_state_dict(stock.model.state_dict())
    model.visual.__class__ = type("MyTower", (type(model.visual),), {})
    encoder = speed_up(model, strict=True)
    with torch.no_grad():
        assert_same_output(model(**prompt(stock)), stock.model(**prompt(stock))[0])
    assert encoder.stats().replays == 2


@pytest.mark.parametrize(
    "hold",
    [
        lambda model: model.model.visual,
        lambda model: torch.nn.ModuleDict({"a": model, "again": model}),
        lambda model: SimpleNamespace(text_encoder=model, image_processor=object()),
        lambda model: SimpleNamespace(pipe=SimpleNamespace(model=model)),
    ],
    ids=["tower", "module", "diffusers", "nested"],
)
def test_whatever_holds_one_tower_is_taken(speed_up, device, hold):
    model = tiny_model("qwen2_vl").to(device)
    assert_replays_like(model, speed_up(hold(model), move=False), tiny_model("qwen2_vl"))


@pytest.mark.parametrize(
    ("holder", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "Linear has 0 supported vision towers"),
        (lambda: "Qwen/Qwen2-VL-2B", "str has 0 supported vision towers"),
        (lambda: torch.nn.ModuleList(map(tiny_model, FAMILIES[:2])), "ModuleList has 2 supported"),
    ],
)
def test_what_does_not_hold_one_tower_is_refused(holder, message):
    with pytest.raises(ValueError, match=message):
        accelerate(holder())


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_processor_gives_its_settings(speed_up, whole_checkpoint, model_type, caplog):
    processor = transformers.AutoProcessor.from_pretrained(
        whole_checkpoint(model_type).folder, min_pixels=1024, max_pixels=8 * 1024
    )
    processor.video_processor.image_mean = [0.1, 0.2, 0.9]
    encoder = speed_up(tiny_model(model_type).model.visual, processor=processor)
    image = processor.image_processor([picture(0)], return_tensors="pt")
    video = processor.video_processor([clip(0)], do_sample_frames=False, return_tensors="pt")
    assert_matches(encoder.encode_images([picture(0)]), expected(model_type, *image.values()))
    assert_matches(encoder.encode_videos([clip(0)]), expected(model_type, *video.values()))
    assert our_warnings(caplog) == []


@pytest.mark.parametrize("name", ["Qwen2VLImageProcessor", "Qwen2VLImageProcessorPil"])
def test_an_image_processor_alone_is_taken(name):
    processor = getattr(transformers, name)(size={"shortest_edge": 784, "longest_edge": 4 * 784})
    with accelerate(tiny_model("qwen2_vl"), processor=processor) as encoder:
        assert encoder.encode_images([picture(0, 200, 200)]).grid_thw.tolist() == [[1, 4, 4]]


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda: transformers.Qwen2VLImageProcessor(patch_size=16), "patch_size is 16"),
        (lambda: transformers.CLIPImageProcessor(), "holds a CLIPImageProcessor"),
    ],
)
def test_another_models_processor_is_refused(processor, message):
    with pytest.raises(ValueError, match=f"does not fit qwen2_vl: .*{message}"):
        accelerate(tiny_model("qwen2_vl"), processor=processor())


@pytest.mark.parametrize(
    ("source", "level", "words", "side"),
    [
        ("folder", logging.INFO, "the preprocessor settings of /", 4),
        ("hub", logging.WARNING, "org/model at main, whatever was loaded", 4),
        ("tower", logging.WARNING, "default preprocessor settings of qwen2_vl", 14),
    ],
)
def test_without_a_processor_the_log_says_which_settings_are_used(
    tmp_path, monkeypatch, caplog, source, level, words, side
):
    size = {"shortest_edge": 784, "longest_edge": 4 * 784}
    snapshot = tmp_path / "models--org--model" / "snapshots" / ("0" * 40)
    transformers.Qwen2VLImageProcessor(size=size).save_pretrained(snapshot)
    model = tiny_model("qwen2_vl")
    model.config.save_pretrained(snapshot)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model.name_or_path = str(snapshot) if source == "folder" else "org/model"

    with accelerate(model.model.visual if source == "tower" else model) as encoder:
        caplog.set_level(logging.INFO, "mm_encoder_graphs")
        encoder(*tower_arguments(model, GRID))
        assert "settings" not in caplog.text
        for _ in range(2):
            out = encoder.encode_images([picture(0, 200, 200)])
    assert out.grid_thw.tolist() == [[1, side, side]]
    (record,) = (record for record in caplog.records if "settings" in record.message)
    assert record.levelno == level
    assert words in record.message
