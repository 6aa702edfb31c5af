"""What every adapter in the registry must do, each against transformers' own classes."""

import json
import pickle

import peft
import pytest
import torch
from PIL import Image

from mm_encoder_graphs import (
    CaptureConfig,
    VisionEncoder,
    accelerate,
    cli,
    save_output,
    transformers_inputs,
)
from mm_encoder_graphs.adapters import MODEL_TYPES
from mm_encoder_graphs.adapters.base import transformers_release
from mm_encoder_graphs.bench.comparison import TransformersReference
from mm_encoder_graphs.bench.reference import exact_float32, process_images
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.kernels.registry import CANDIDATES, REFERENCE
from tests.support.accelerated import assert_same_output, our_warnings, with_exhaustive
from tests.support.bench import measure_here, results_of, shrink
from tests.support.families import FAMILIES, PICTURES, each_family
from tests.support.models import assert_matches, errors, stacked
from tests.support.recipes import RECIPES
from tests.support.tuning import add_candidates
from tests.support.whole_checkpoints import picture

ODD_PICTURES = [picture(3, 5, 5), picture(4, 8, 700), Image.new("RGB", (120, 90))]
EVERY_RECIPE = list(dict.fromkeys([*FAMILIES, *RECIPES]))
CHAT_MODELS = [name for name in EVERY_RECIPE if MODEL_TYPES[name].takes_results]


def small_graphs(recorder, budgets=(8, 50)):
    return CaptureConfig(token_budgets=budgets, recorder=recorder)


@pytest.fixture
def load(target):
    def load(folder, dtype="fp32", kernels=None, budgets=(8, 50)):
        kernels = kernels or ("triton" if target[0] == "cuda" else "torch")
        return VisionEncoder.from_pretrained(
            folder, target[0], dtype, kernels, small_graphs(target[1], budgets)
        )

    return load


@pytest.mark.parametrize("model_type", EVERY_RECIPE)
def test_pictures_and_the_processors_pixels_match_the_model(family, load, model_type):
    saved, pictures = family(model_type), PICTURES + ODD_PICTURES
    wanted = saved.features(pictures)
    with load(saved.folder) as encoder:
        assert_matches(out := encoder.encode_images(pictures), wanted)
        assert_matches(out.split()[1], saved.features(pictures[1:2]))
        assert_matches(encoder(*saved.pixel_arguments(pictures)), wanted)
        prepared = pickle.loads(pickle.dumps(encoder.preprocessor)).prepare_images(pictures)
        assert_matches(encoder.submit(prepared).result(), wanted)
        assert (encoder.info()["model_type"], encoder.stats().replays > 2) == (model_type, True)


@each_family
@pytest.mark.usefixtures("no_start_up_check")
def test_the_triton_kernels_match_with_padding(family, load, device, model_type):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    saved, pictures = family(model_type), [picture(0, 60, 190)]
    wanted = saved.features(pictures)
    with load(saved.folder, kernels="triton", budgets=[wanted.shape[1] + 1]) as encoder:
        assert_matches(encoder.encode_images(pictures), wanted)
        assert encoder.stats().padded_tokens > 0


@each_family
def test_bf16_is_as_near_to_fp32_as_transformers(family, load, model_type):
    checkpoint = open_checkpoint(family(model_type).folder)
    with load(family(model_type).folder, "bf16") as encoder:
        pixels = process_images(encoder.adapter, encoder.preprocessor.image_processor, PICTURES)
        reference = TransformersReference(encoder, checkpoint)
        comparison = reference.compare("bf16", encoder.encode_images(PICTURES), *pixels)
    assert comparison.error <= comparison.allowed < 0.05


@each_family
def test_a_nan_reaches_no_other_item_and_no_later_call(family, load, model_type):
    with load(family(model_type).folder) as encoder:
        processor = encoder.preprocessor.image_processor
        pixels, grids = process_images(encoder.adapter, processor, PICTURES)
        clean, spoilt = encoder(pixels, grids), pixels.clone()
        spoilt.view(-1)[0] = torch.nan
        first, *others = encoder(spoilt, grids).split()
        assert first.embeddings.isnan().any()
        for item, wanted in zip(others, clean.split()[1:], strict=True):
            assert_matches(item, stacked(wanted))
        assert_matches(encoder.encode_images(PICTURES[2:]), stacked(clean.split()[2]))


@each_family
def test_weights_load_under_their_names_in_memory(family, tmp_path, model_type):
    """By default transformers saves the names of the published checkpoints."""
    saved = family(model_type)
    saved.model.save_pretrained(tmp_path, save_original_format=False)
    saved.processor.save_pretrained(tmp_path)
    with VisionEncoder.from_pretrained(tmp_path, "cpu") as encoder:
        assert_matches(encoder.encode_images(PICTURES[:1]), saved.features(PICTURES[:1]))


@pytest.mark.parametrize("model_type", EVERY_RECIPE)
@pytest.mark.usefixtures("no_start_up_check")
@torch.no_grad()
def test_an_accelerated_model_replays_and_is_left_untouched(family, target, caplog, model_type):
    saved, calls = family(model_type), []
    model = saved.copy_of_model(target[0])
    tower, pictures = saved.tower_of(model), PICTURES[:2]
    state = {name: (x.data_ptr(), x.clone()) for name, x in model.state_dict().items()}
    with (
        exact_float32(),
        tower.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True),
    ):
        wanted = saved.features(pictures, model)
    ((args, kwargs, _),), attributes = calls, set(vars(tower))
    with exact_float32():
        theirs = tower(*args, **kwargs)

    config = small_graphs(target[1])
    with accelerate(model, config, processor=saved.processor, strict=True) as encoder:
        assert errors(saved.features(pictures, model), wanted).max() <= 5e-5
        assert encoder.stats().real_tokens == wanted.shape[1]
        assert_matches(encoder.encode_images(pictures), wanted)
        assert (encoder.info()["model_type"], encoder.stats().eager_items) == (model_type, 0)
        ours = tower(*args, **kwargs)
        assert (type(ours), list(ours)) == (type(theirs), list(theirs))
        for name in ours.keys() - {"hidden_states"}:
            assert_same_output(ours[name], theirs[name])
    assert our_warnings(caplog) == []
    assert set(vars(tower)) == attributes
    for name, now in model.state_dict().items():
        assert now.data_ptr() == state[name][0]
        assert torch.equal(now, state.pop(name)[1])
    assert state == {}


@pytest.mark.parametrize("model_type", CHAT_MODELS)
@torch.no_grad()
def test_an_accelerated_model_generates_the_same_tokens(family, model_type):
    saved = family(model_type)
    model, inputs = saved.copy_of_model(), saved.inputs(PICTURES[:2], PICTURES[2:])
    options = {"max_new_tokens": 4, "output_hidden_states": True, "return_dict_in_generate": True}
    with accelerate(model, strict=True) as encoder:
        ours = model.generate(**inputs, **options).sequences
        states = model(**inputs, output_hidden_states=True).hidden_states
        assert encoder.stats().real_tokens == 2 * saved.features(PICTURES).shape[1]
    assert torch.equal(ours, saved.model.generate(**inputs, **options).sequences)
    wanted = saved.model(**inputs, output_hidden_states=True).hidden_states
    torch.testing.assert_close(states, wanted, rtol=1e-4, atol=1e-4)


@each_family
@pytest.mark.usefixtures("no_start_up_check")
def test_the_graphs_see_weights_that_are_edited_in_place(family, target, model_type):
    saved = family(model_type)
    model, edited = saved.copy_of_model(target[0]), saved.copy_of_model()
    with accelerate(model, small_graphs(target[1]), processor=saved.processor, strict=True) as ours:
        for each in (model, edited):
            for weight in each.parameters():
                weight.data.copy_(weight.flip(0))
        assert_matches(ours.encode_images(PICTURES[:1]), saved.features(PICTURES[:1], edited))


@pytest.mark.skipif(transformers_release() < (5, 21), reason="its models take no embeddings")
@pytest.mark.parametrize("model_type", CHAT_MODELS)
@torch.no_grad()
def test_stored_results_stand_in_for_pictures(family, tmp_path, model_type):
    saved, prompts = family(model_type), (PICTURES[:2], PICTURES[2:])
    model, theirs = saved.model, saved.inputs(*prompts)
    with VisionEncoder.from_pretrained(saved.folder, "cpu") as encoder:
        save_output(tmp_path / "out", encoder.encode_images(PICTURES))
    texts = [saved.text(own) for own in prompts]
    ours = transformers_inputs(saved.processor, texts, images=tmp_path / "out", model=model)
    about_pixels = {"pixel_values", "pixel_attention_mask", "image_sizes", "mm_encoder_outputs"}
    assert ours.keys() - about_pixels == theirs.keys() - about_pixels
    for name in ours.keys() - about_pixels:
        assert torch.equal(ours[name], theirs[name]), name
    torch.testing.assert_close(model(**ours).logits, model(**theirs).logits, rtol=0, atol=1e-4)
    beams = {"max_new_tokens": 3, "num_beams": 2}
    assert torch.equal(model.generate(**ours, **beams), model.generate(**theirs, **beams))

    other = saved.copy_of_model()
    for weight in saved.tower_of(other).parameters():
        weight.neg_()
    with pytest.raises(ValueError, match="whose tower has other weights"):
        transformers_inputs(saved.processor, texts, images=tmp_path / "out", model=other)


@each_family
def test_a_lora_adapter_is_merged_as_peft_merges_it(family, tmp_path, model_type):
    saved = family(model_type)
    torch.manual_seed(0)
    model = saved.copy_of_model()
    layers = [name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear)]
    layers = [name for name in layers if "head." not in name and "lm_head" not in name]
    config = peft.LoraConfig(target_modules=layers, r=2, lora_alpha=1, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.peft_config["default"].base_model_name_or_path = str(saved.folder)
    adapted.save_pretrained(tmp_path)
    wanted = saved.features(PICTURES[:1], adapted.merge_and_unload())
    assert errors(wanted, saved.features(PICTURES[:1])).min() > 1e-2
    with VisionEncoder.from_pretrained(tmp_path, "cpu") as encoder:
        assert_matches(encoder.encode_images(PICTURES[:1]), wanted)


@pytest.mark.parametrize("model_type", EVERY_RECIPE)
def test_check_passes(family, device, tmp_path, capsys, model_type):
    (config := tmp_path / "small.toml").write_text("token_budgets = [50]")
    options = ["--device", device, "--dtype=float32", f"--config={config}"]
    assert cli.main(["check", str(family(model_type).folder), *options]) == 0
    assert capsys.readouterr().out.count(" ok") == 3 + bool(
        MODEL_TYPES[model_type].processors.video_class
    )


@each_family
def test_the_benchmark_checks_and_times_every_implementation(
    family, device, monkeypatch, model_type
):
    shrink(monkeypatch)
    measure_here(monkeypatch)
    record, names = MODEL_TYPES[model_type], ("ours", "transformers", "transformers-matmul")
    names += ("graph",) * (not record.adapter.takes_pictures)
    workloads = ("batch", "jpeg", "concurrent") + ("video",) * bool(record.processors.video_class)
    folder = family(model_type).folder
    results = results_of(folder, device=device, implementations=names, workloads=workloads)
    assert results["failures"] == []
    timed = [tuple(workload["contenders"]) for workload in results["workloads"].values()]
    assert timed == [names] * (len(workloads) - 1)


@pytest.mark.parametrize("model_type", with_exhaustive(FAMILIES, "glm4v", "gemma3", "siglip"))
def test_an_encoder_follows_what_tune_found(
    family, load, monkeypatch, tmp_path, device, model_type
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (config := tmp_path / "small.toml").write_text("token_budgets = [2]")
    kernels, dtype, folder = "triton", "bf16", family(model_type).folder
    if device == "cpu":  # the interpreter is slow, so PyTorch competes with itself
        kernels, dtype = "torch", "fp32"
        measure_here(monkeypatch)
        for stage in CANDIDATES:
            add_candidates(monkeypatch, stage, other=getattr(REFERENCE, stage))
    options = ["--device", device, "--dtype", dtype, "--kernels", kernels, f"--config={config}"]
    assert cli.main(["tune", str(folder), *options]) == 0
    (path,) = tmp_path.glob("**/*.json")
    size = json.loads(path.read_text())["sizes"][0]
    with load(folder, dtype, kernels, budgets=[2]) as encoder:
        info = encoder.info()
    assert (info["tuning"], info["graphs"][0]["kernels"]) == (str(path), size["kernels"])
    assert size["tokens"] == info["graphs"][0]["capacity"]
