"""Idefics3 and SmolVLM in vLLM: the same tokens with our tower as with vLLM's own."""

import json
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from tests.support import tiled_models
from tests.support.accelerated import with_exhaustive
from tests.support.trained import SMOLVLM, photo, trained_folder
from tests.support.vllm_engine import engine
from tests.support.vllm_server import serve
from tests.support.whole_checkpoints import Request, picture

PICTURES = [[picture(0, 96, 160)], [picture(1, 300, 70), picture(2, 33, 200)]]
TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<image>' }}{% endfor %}{% endfor %}"
)


def prompts(pictures, template="See {}"):
    return [
        {"prompt": template.format("<image>" * len(own)), "multi_modal_data": {"image": own}}
        for own in pictures
    ]


def save(folder, model_type, seed=0):
    tiled_models.tiny_model(model_type, seed).save_pretrained(folder)
    processor = tiled_models.whole_processor(model_type)
    processor.chat_template = TEMPLATE
    processor.save_pretrained(folder)
    return SimpleNamespace(folder=folder)


def assert_same(ours, theirs):
    assert theirs[0].tokens != theirs[1].tokens
    for answer, wanted in zip(ours, theirs, strict=True):
        answer.assert_equals(wanted)


@pytest.mark.parametrize("model_type", with_exhaustive(tiled_models.CHAT_MODELS, "smolvlm"))
def test_pictures_replay_and_a_reload_reaches_the_graphs(tmp_path, profile, model_type):
    old, new = save(tmp_path / "old", model_type), save(tmp_path / "new", model_type, seed=1)
    answers = []
    for switch in ("0", profile):
        with engine(old, switch) as llm:
            answers.append(llm.generate(prompts(PICTURES)))
            llm.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(new.folder)})
            llm.llm.llm_engine.reset_encoder_cache()
            answers[-1] += llm.generate(prompts(PICTURES))
            stats, warnings = llm.stats(), llm.logged("WARNING")
    assert answers[0][0].tokens != answers[0][2].tokens
    assert_same(answers[1], answers[0])
    assert (stats["replays"] > 0, stats["eager_items"], warnings) == (True, 0, [])


@pytest.mark.exhaustive
def test_pixels_normalised_on_the_host_give_the_same_tokens(tmp_path, profile):
    checkpoint, answers = save(tmp_path, "smolvlm"), []
    for switch, options in (("0", {}), (profile, {"mm_device_do_normalize": False})):
        with engine(checkpoint, switch, **options) as llm:
            answers.append(llm.generate(prompts(PICTURES)))
            stats = llm.stats()
    assert_same(answers[1], answers[0])
    assert stats["replays"] > 0


def test_lora_on_the_language_model_ignores_the_adapters_tower_weights(tmp_path, profile):
    checkpoint, generator = save(tmp_path, "smolvlm"), torch.Generator().manual_seed(0)
    layers = {"text_model.layers.0.self_attn.o_proj": 64}
    layers["vision_model.encoder.layers.0.self_attn.out_proj"] = 144
    weights = {
        f"base_model.model.model.{layer}.lora_{side}.weight": torch.randn(
            shape, generator=generator
        )
        / 3
        for layer, width in layers.items()
        for side, shape in (("A", (8, width)), ("B", (width, 8)))
    }
    (adapter := tmp_path / "lora").mkdir()
    save_file(weights, adapter / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj", "out_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    answers = []
    for switch in ("0", profile):
        with engine(checkpoint, switch, enable_lora=True) as llm:
            request = LoRARequest("a", 1, str(adapter))
            answers.append(llm.generate(prompts(PICTURES), lora_request=request))
            stats = llm.stats()
    assert_same(answers[1], answers[0])
    assert stats["replays"] > 0


@pytest.mark.exhaustive
def test_each_of_two_ranks_serves_with_the_whole_tower(tmp_path, profile):
    checkpoint = save(tmp_path / "model", "smolvlm")
    with engine(checkpoint, "0") as llm:
        wanted = llm.generate(prompts(PICTURES))
    with serve(checkpoint, profile, tmp_path / "log", "--tensor-parallel-size", "2") as server:
        assert_same([server.answer(Request(own)) for own in PICTURES], wanted)
        assert all(server.replays())


@pytest.mark.exhaustive
@pytest.mark.trained
def test_trained_smolvlm_gives_the_same_tokens(tmp_path):
    checkpoint = SimpleNamespace(folder=trained_folder(SMOLVLM))
    (profile := tmp_path / "tape.toml").write_text('recorder = "tape"\ntoken_budgets = [64, 128]')
    pictures = [
        [Image.open(photo("chelsea.png")).crop((0, 40, 451, 260))],
        [Image.open(photo("rocket.jpg")).crop((220, 0, 420, 427))],
    ]
    template = "<|im_start|>User:{}Describe it.<end_of_utterance>\nAssistant:"
    options = {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}, "skip_mm_profiling": True}
    answers = []
    for switch in ("0", profile):
        with engine(checkpoint, switch, kv_cache_memory_bytes=128 << 20, **options) as llm:
            answers.append(llm.generate(prompts(pictures, template)))
            stats = llm.stats()
    assert_same(answers[1], answers[0])
    assert (stats["real_tokens"], stats["eager_items"]) == (6 * 64, 0)
