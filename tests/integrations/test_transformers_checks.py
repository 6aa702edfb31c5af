"""`transformers_inputs` takes only results that the model's own tower would have given."""

import copy
import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers

from mm_encoder_graphs import (
    VisionEncoder,
    accelerate,
    load_output,
    save_output,
    transformers_inputs,
    vllm_image_embeds,
)
from mm_encoder_graphs.output import serialized
from tests.support.accelerated import with_exhaustive
from tests.support.media_files import write_image
from tests.support.media_jobs import encode
from tests.support.whole_checkpoints import IMAGE, picture

pytestmark = pytest.mark.skipif(
    transformers.__version__.startswith("5.17."), reason="its models take no embeddings"
)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(scope="module")
def base(whole_checkpoint):
    return whole_checkpoint("qwen3_vl")


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """The folder of a checkpoint that differs from `base` by 1% in one matrix."""
    folder = shutil.copytree(base.folder, tmp_path_factory.mktemp("x") / "tuned")
    model = copy.deepcopy(base.model)
    weight = model.model.visual.blocks[1].attn.qkv.weight.data
    weight += torch.randn(weight.shape, generator=torch.manual_seed(0)) * weight.std() / 100
    model.save_pretrained(folder)
    return folder


def load(folder, **options):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)


def result_of(folder, dtype=None):
    with VisionEncoder.from_pretrained(folder, "cpu", dtype) as encoder:
        return encoder.encode_images([picture(0)])


def is_accepted(base, result, model):
    try:
        transformers_inputs(base.processor, IMAGE, result, model=model)
    except ValueError as error:
        assert "other weights" in str(error)  # noqa: PT017
        return False
    return True


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_checkpoint_is_known_in_every_dtype(base, tuned, dtype):
    result = result_of(base.folder, dtype)
    for model_dtype in DTYPES:
        assert is_accepted(base, result, load(base.folder, dtype=model_dtype))
        assert not is_accepted(base, result, load(tuned, dtype=model_dtype))
    if dtype == torch.float32:
        assert is_accepted(base, result, load(base.folder, dtype=torch.bfloat16).half())


def test_every_way_to_a_result_keeps_its_checkpoint(base, tuned, tmp_path):
    patches = base.processor.image_processor([picture(0)], return_tensors="pt")
    with VisionEncoder.from_pretrained(tuned, "cpu") as encoder:
        results = [encoder(*patches.values()), encoder.submit([picture(0)]).result()]
    save_output(tmp_path / "saved", results[0].split()[0].to(torch.bfloat16))
    assert encode(tuned, write_image(tmp_path / "a.png"), out=tmp_path) == 0
    with accelerate(load(tuned)) as encoder:
        results.append(encoder.encode_images([picture(0)]))
    for result in (*results, tmp_path / "saved", tmp_path / "a.png.safetensors"):
        with pytest.raises(ValueError, match=f"from {tuned} .* model is {base.folder} "):
            transformers_inputs(base.processor, IMAGE, result, model=load(base.folder))


def test_a_result_follows_weights_that_change(base):
    model = load(base.folder)
    bias = model.model.visual.merger.norm.bias
    with VisionEncoder.from_pretrained(base.folder, "cpu") as own, accelerate(model) as borrowing:
        before = [encoder.encode_images([picture(0)]) for encoder in (own, borrowing)]
        bias.data *= 1.5  # torch does not count this edit
        own.load_weights([("merger.norm.bias", bias)])
        after = [encoder.encode_images([picture(0)]) for encoder in (own, borrowing)]
    assert [is_accepted(base, each, model) for each in before + after] == [False, False, True, True]


@pytest.mark.parametrize("how", ["deleted", "offloaded"])
def test_a_model_without_its_towers_weights_is_known_by_its_folder(base, tuned, how, tmp_path):
    places = {"model.visual": "disk", "model.language_model": "cpu", "lm_head": "cpu"}
    model = load(base.folder, device_map=places, offload_folder=tmp_path)
    if how == "deleted":
        del model.model.visual
    assert is_accepted(base, result_of(base.folder), model)
    assert not is_accepted(base, result_of(tuned), model)


def test_a_model_without_a_tower_may_come_from_a_subfolder(base, tuned, tmp_path):
    shutil.copytree(tuned, shutil.copytree(base.folder, root := tmp_path / "run") / "checkpoint-5")
    model = load(root, subfolder="checkpoint-5")
    del model.model.visual
    assert is_accepted(base, result_of(tuned), model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_file_without_a_fingerprint_is_known_by_its_digest(base, tuned, tmp_path, dtype):
    encode(base.folder, write_image(tmp_path / "a.png"), "--dtype", dtype, out=tmp_path)
    stored = load_output(path := tmp_path / "a.png.safetensors")
    metadata = dict(stored.metadata)
    assert json.loads(metadata.pop("weights_fingerprint"))["dtype"] == dtype
    path.write_bytes(serialized(replace(stored, identity=None), metadata))
    assert all(is_accepted(base, path, load(base.folder, dtype=each)) for each in DTYPES)
    assert not any(is_accepted(base, path, load(tuned, dtype=each)) for each in {dtype, "float32"})


@pytest.mark.parametrize("use_dora", with_exhaustive([False, True], True))
def test_an_adapters_result_fits_its_merge_in_any_dtype_and_nothing_else(base, tmp_path, use_dora):
    for seed, folder in enumerate(("ours", "other")):
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=["qkv"], use_dora=use_dora)
        model = peft.get_peft_model(load(base.folder), config)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.02)
        model.save_pretrained(tmp_path / folder)

    def merged(folder, dtype):
        model = peft.PeftModel.from_pretrained(load(base.folder, dtype=dtype), tmp_path / folder)
        return model.merge_and_unload()

    save_output(stored := tmp_path / "stored", result_of(tmp_path / "ours", torch.bfloat16))
    for dtype in DTYPES:
        assert is_accepted(base, stored, merged("ours", dtype))
        assert not is_accepted(base, stored, merged("other", dtype))
        assert not is_accepted(base, stored, load(base.folder, dtype=dtype))
    assert not is_accepted(base, result_of(base.folder), merged("ours", torch.float32))


def test_results_of_two_checkpoints_are_not_mixed(base, tuned):
    ours = [result_of(base.folder, dtype) for dtype in DTYPES]
    assert len(vllm_image_embeds(ours)["image_grid_thw"]) == 3
    with pytest.raises(ValueError, match="different checkpoints"):
        transformers_inputs(base.processor, IMAGE * 2, [ours[0], result_of(tuned)])


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_merger_that_is_being_trained_is_refused(base, mode):
    result, model = result_of(base.folder), getattr(load(base.folder), mode)()
    visual = model.model.visual.requires_grad_(False)
    assert is_accepted(base, result, model)
    visual.merger.requires_grad_(True)
    with pytest.raises(ValueError, match=r"merger.* is being trained, but would get no gradient"):
        transformers_inputs(base.processor, IMAGE, result, model=model)
    with torch.no_grad():
        assert is_accepted(base, result, model)


def test_a_whole_tower_counts_as_trained_only_with_a_sign_of_training(base):
    result, model = result_of(base.folder), load(base.folder)
    assert is_accepted(base, result, model)
    frozen_language_model = load(base.folder)
    frozen_language_model.model.language_model.requires_grad_(False)
    for trained in (model.train(), frozen_language_model):
        with pytest.raises(ValueError, match="is being trained"):
            transformers_inputs(base.processor, IMAGE, result, model=trained)


def test_a_loaders_worker_cannot_know_the_mode_and_so_needs_a_frozen_tower(base):
    result, model = result_of(base.folder), load(base.folder)

    def collate(prompts):
        return transformers_inputs(base.processor, prompts, result, model=model)["input_ids"]

    loader = torch.utils.data.DataLoader([IMAGE], num_workers=1, collate_fn=collate)
    with pytest.raises(ValueError, match="is being trained"):
        list(loader)
    model.model.visual.requires_grad_(False)
    assert torch.equal(*loader, collate([IMAGE]))
