"""vLLM's options, with our tower in place."""

import weakref
from unittest import mock

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import get_model
from vllm_test_platform.worker import Worker

from mm_encoder_graphs.integrations.vllm import models
from tests.support.models import errors, expected, random_pixels
from tests.support.vllm_engine import engine, prompt_for, save_lora
from tests.support.whole_checkpoints import Request, clip, picture

IMAGE, VIDEO = Request([picture(0)]), Request(video=clip(1))
OTHER_FOR_VIDEO = {"image_mean": [0.7, 0.2, 0.4], "image_std": [0.5, 0.3, 0.2]}


def assert_as_stock(checkpoint, profile, request, **options):
    with engine(checkpoint, "0", **options) as stock:
        (wanted,) = stock.answers(request)
        assert stock.stats() is None
    with engine(checkpoint, profile, **options) as llm:
        llm.answers(request)[0].assert_equals(wanted)
        assert llm.stats()["replays"] > 0
    return wanted


def test_vllms_budgets_are_captured_before_the_memory_profile(served, profile):
    measure, graphs_then = Worker.determine_available_memory, []

    def note_and_measure(worker):
        graphs_then.append(worker.encoder_stats()["graphs"])
        return measure(worker)

    settings = {
        "encoder_cudagraph_token_budgets": [24, 48, 96],
        "encoder_cudagraph_max_vision_items_per_batch": 2,
        "encoder_cudagraph_max_frames_per_batch": 2,
    }
    with (
        mock.patch.object(Worker, "determine_available_memory", note_and_measure),
        engine(served("qwen3_vl"), profile, compilation_config=settings) as llm,
    ):
        assert graphs_then == [3]
        assert llm.model.visual.encoder.budgets == [24, 48, 96]
        assert llm.model.visual._largest_image_tokens == 100
        assert "does not need encoder_cudagraph_max_frames" in " ".join(llm.logged("INFO"))
        request = Request([picture(seed, 64, 64) for seed in range(3)])
        llm.answers(request)[0].assert_equals(served("qwen3_vl").answer(request))
        assert llm.stats()["replays"] == 2


@pytest.mark.exhaustive
def test_the_switch_alone_takes_vllms_largest_budget(served):
    checkpoint = served("qwen2_vl")
    with engine(checkpoint, "1") as llm:
        assert llm.model.visual.encoder.config.max_tokens == 5120
        llm.answers(IMAGE)[0].assert_equals(checkpoint.answer(IMAGE))
        assert llm.stats()["eager_items"] == 1  # a CPU has no graphs of its own


def test_vllms_own_encoder_graphs_stop_start_up(served, profile):
    with (
        pytest.raises(ValueError, match="Take cudagraph_mm_encoder out of --compilation-config"),
        engine(served("qwen3_vl"), profile, compilation_config={"cudagraph_mm_encoder": True}),
    ):
        pass


def test_pixels_normalised_on_the_host_follow_each_processor(served, profile):
    checkpoint = served("qwen2_vl", video_normalisation=OTHER_FOR_VIDEO)
    with engine(checkpoint, profile, mm_device_do_normalize=False) as llm:
        for request in (IMAGE, VIDEO):
            llm.answers(request)[0].assert_equals(checkpoint.answer(request))
        assert llm.stats()["replays"] == 2


@pytest.mark.exhaustive
def test_on_the_device_videos_take_the_image_settings_as_in_stock_vllm(served, profile):
    checkpoint = served("qwen2_vl", video_normalisation=OTHER_FOR_VIDEO)
    assert_as_stock(checkpoint, profile, VIDEO).assert_equals(served("qwen2_vl").answer(VIDEO))


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.exhaustive
def test_video_pruning(served, profile, model_type):
    pruned = assert_as_stock(served(model_type), profile, VIDEO, video_pruning_rate=0.3)
    assert pruned.logprobs != pytest.approx(served(model_type).answer(VIDEO).logprobs, abs=1e-3)


@pytest.mark.exhaustive
def test_the_model_converted_for_pooling(served, profile):
    vectors = []
    for switch in ("0", profile):
        with engine(served("qwen3_vl"), switch, runner="pooling", convert="embed") as llm:
            vectors.append(llm.llm.embed(prompt_for(IMAGE))[0].outputs.embedding)
            stats = llm.stats()
    assert stats["replays"] == 1
    assert vectors[1] == pytest.approx(vectors[0], abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.exhaustive
def test_half_precision_servers_run_the_tower_in_bfloat16(served, profile, dtype):
    checkpoint, grids = served("qwen3_vl"), [(1, 4, 6)]
    pixels = random_pixels("qwen3_vl", grids)
    wanted = torch.cat(list(expected(checkpoint.model.model.visual, pixels, grids)), dim=1)
    with engine(checkpoint, profile, dtype=dtype, mm_device_do_normalize=False) as llm:
        out = llm.model.visual(pixels, grid_thw=grids)
        assert (out.dtype, llm.model.visual.encoder.dtype) == (dtype, torch.bfloat16)
        assert errors(out, wanted).max() < 0.05
        # Compare the logprob, not the token: in half precision, rounding may swap the top two.
        first = llm.answers(IMAGE)[0].logprobs[0]
        assert first == pytest.approx(checkpoint.answer(IMAGE).logprobs[0], abs=0.05)


def test_an_adapter_for_the_language_model_that_also_names_the_tower(served, profile, tmp_path):
    save_lora(tmp_path)
    answers = []
    for switch in ("0", profile):
        with engine(served("qwen3_vl"), switch, enable_lora=True) as llm:
            answers += llm.answers(IMAGE, lora_request=LoRARequest("a", 1, str(tmp_path)))
            stats = llm.stats()
    assert stats["replays"] == 1
    answers[1].assert_equals(answers[0])
    assert answers[1].tokens != served("qwen3_vl").answer(IMAGE).tokens


@pytest.mark.exhaustive
def test_a_quantisation_config_that_leaves_the_tower_out(served, profile):
    # It leaves the language model out too: the test platform has no quantised operators.
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"}}
    config = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"all": scheme},
        "ignore": ["re:.*visual.*", "re:.*_proj", "re:.*lm_head"],
    }
    with engine(served("qwen3_vl"), profile, hf_overrides={"quantization_config": config}) as llm:
        assert llm.llm.llm_engine.vllm_config.quant_config is not None
        llm.answers(IMAGE)[0].assert_equals(served("qwen3_vl").answer(IMAGE))
        assert llm.stats()["replays"] == 1


def test_the_stock_tower_is_freed(served, profile, monkeypatch):
    replace, stock_weights = models.replace_tower, []

    def note_and_replace(model, *rest):
        stock_weights.extend(map(weakref.ref, model.visual.parameters()))
        replace(model, *rest)

    monkeypatch.setattr(models, "replace_tower", note_and_replace)
    with engine(served("qwen2_5_vl"), profile):
        assert stock_weights
        assert not any(weight() is not None for weight in stock_weights)


def test_a_server_without_pictures_builds_no_tower(served, profile):
    with engine(served("qwen3_vl"), profile, language_model_only=True) as llm:
        llm.answers(Request())[0].assert_equals(served("qwen3_vl").answer(Request()))
        assert llm.stats() is None
        (line,) = llm.logged("INFO")
        assert line.startswith("mm_encoder_graphs has nothing to do here")
        assert llm.logged("WARNING") == []


@pytest.mark.exhaustive
def test_a_model_without_the_language_model(served, profile):
    checkpoint = served("qwen3_vl")
    inputs = checkpoint.processor.image_processor(IMAGE.images, return_tensors="pt")
    wanted = expected(checkpoint.model.model.visual, inputs.pixel_values, inputs.image_grid_thw)
    raw = checkpoint.processor.image_processor(
        IMAGE.images, do_rescale=False, do_normalize=False, return_tensors="pt"
    )
    with engine(checkpoint, profile) as llm:
        # vLLM's CPU runner refuses --mm-encoder-only, so only the model is loaded that way.
        config = llm.llm.llm_engine.vllm_config
        config.model_config.multimodal_config.mm_encoder_only = True
        config.compilation_config.static_forward_context.clear()
        with set_current_vllm_config(config):
            model = get_model(vllm_config=config)
        assert all(name.startswith("visual.") for name, _ in model.named_parameters())
        for pixels in (raw.pixel_values.to(torch.uint8), raw.pixel_values.float()):
            (out,) = model.embed_multimodal(pixel_values=pixels, image_grid_thw=raw.image_grid_thw)
            assert errors(out, torch.cat(list(wanted), dim=1)).max() < 5e-5
        assert model.visual.encoder.stats().replays == 2
