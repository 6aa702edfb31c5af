"""Each family beside Qwen's and Idefics3's in vLLM: the same tokens with our tower as without."""

import json
import shutil

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

from mm_encoder_graphs import VisionEncoder, vllm_image_embeds
from mm_encoder_graphs.adapters import MODEL_TYPES
from tests.support.accelerated import with_exhaustive
from tests.support.families import PICTURES, Family
from tests.support.recipes import GLM_VIDEO, RECIPES, tiny_model
from tests.support.vllm_engine import engine
from tests.support.vllm_server import serve
from tests.support.whole_checkpoints import CHAT_TEMPLATE, IMAGE, Request, clip, picture

SERVED = [name for name in RECIPES if "vllm" in MODEL_TYPES[name].served_by]
VIDEO = Request(video=clip(0))


def prompts(saved):
    pictures = [PICTURES[:1], [picture(1, 600, 260), PICTURES[2]]]
    if saved.model_type == "paligemma":  # vLLM gives it one picture, and adds the placeholder
        return [{"prompt": "What?", "multi_modal_data": {"image": own[0]}} for own in pictures]
    made = [{"prompt": saved.text(own), "multi_modal_data": {"image": own}} for own in pictures]
    if saved.model_type == "gemma3":
        made[1]["mm_processor_kwargs"] = {"do_pan_and_scan": True}
    if saved.record.processors.video_class:
        video = VIDEO.video, VIDEO.video_metadata | {"do_sample_frames": False}
        made.append({"prompt": f"{GLM_VIDEO}What?", "multi_modal_data": {"video": video}})
    return made


def with_published_names(folder):
    weights = load_file(path := folder / "model.safetensors")
    if not any("vision_tower.vision_model." in key for key in weights):
        nested = "vision_tower." + "vision_model." * any(".encoder." in key for key in weights)
        save_file({key.replace("vision_tower.", nested): x for key, x in weights.items()}, path)


@pytest.mark.parametrize("model_type", with_exhaustive(SERVED, "gemma3", "glm4v", "paddleocr_vl"))
def test_pictures_replay_and_a_reload_reaches_the_graphs(tmp_path, profile, model_type):
    old = Family(tmp_path / "old", model_type)
    new = Family(tmp_path / "new", model_type, tiny_model(model_type, seed=1))
    with_published_names(old.folder)
    # vLLM's own tower takes only the published names. Ours also takes those that are saved today.
    with_published_names(published := shutil.copytree(new.folder, tmp_path / "published"))
    answers = []
    for switch, reloaded in (("0", published), (profile, new.folder)):
        with engine(old, switch) as llm:
            answers.append(llm.generate(prompts(old)))
            # vLLM 0.35 cannot reload this language model's experts on a CPU.
            if not (model_type == "glm4v_moe" and vllm.__version__.startswith("0.35")):
                llm.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(reloaded)})
                llm.llm.llm_engine.reset_encoder_cache()
                answers[-1] += llm.generate(prompts(old))
            stats, warnings = llm.stats(), llm.logged("WARNING")
    assert len({tuple(answer.logprobs) for answer in answers[0]}) == len(answers[0])
    for ours, theirs in zip(answers[1], answers[0], strict=True):
        ours.assert_equals(theirs)
    assert (warnings, stats["replays"] > 0) == ([], True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["glm4v", "glm_ocr"])
def test_glms_results_stand_in_for_pictures(family, model_type):
    saved = family(model_type)
    with VisionEncoder.from_pretrained(saved.folder, "cpu") as encoder:
        embeds = vllm_image_embeds(encoder.encode_images(PICTURES[:2]))
    text = saved.text(PICTURES[:2])
    with engine(saved, "0", enable_mm_embeds=True) as llm:
        requests = [
            {"prompt": text, "multi_modal_data": {"image": x}} for x in (embeds, PICTURES[:2])
        ]
        ours, theirs = llm.generate(requests)
    ours.assert_equals(theirs)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["gemma3", "paddleocr_vl", "glm4v"])
def test_lora_on_the_language_model_ignores_the_adapters_tower_weights(
    tmp_path, profile, model_type
):
    saved = Family(tmp_path / "model", model_type)
    with_published_names(saved.folder)
    targets, weights, generator = (
        ["down_proj", "fc1", "linear_1"],
        {},
        torch.Generator().manual_seed(0),
    )
    for name, layer in saved.model.named_modules():
        if name.endswith(tuple(targets)):
            for side, shape in (("A", (8, layer.in_features)), ("B", (layer.out_features, 8))):
                weight = torch.randn(shape, generator=generator) / 8
                weights[f"base_model.model.{name}.lora_{side}.weight"] = weight
    (adapter := tmp_path / "lora").mkdir()
    save_file(weights, adapter / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    answers = []
    for switch in ("0", profile):
        with engine(saved, switch, enable_lora=True) as llm:
            request = LoRARequest("a", 1, str(adapter))
            answers += llm.generate(prompts(saved)[:1], lora_request=request)
            stats = llm.stats()
    answers[1].assert_equals(answers[0])
    assert stats["replays"] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["paddleocr_vl", "glm4v"])
def test_each_of_two_ranks_serves_with_the_whole_tower(tmp_path, profile, model_type):
    saved = Family(
        tmp_path / "model", model_type, tiny_model(model_type, text={"num_key_value_heads": 2})
    )
    saved.processor.chat_template = CHAT_TEMPLATE.replace(IMAGE, saved.placeholder)
    saved.processor.save_pretrained(saved.folder)
    request = Request(PICTURES[:2])
    with engine(saved, "0") as llm:
        prompt = f"See {saved.placeholder * 2}"
        (wanted,) = llm.generate(
            [{"prompt": prompt, "multi_modal_data": {"image": request.images}}]
        )
    with serve(saved, profile, tmp_path / "log", "--tensor-parallel-size", "2") as server:
        server.answer(request).assert_equals(wanted)
        assert all(server.replays())
