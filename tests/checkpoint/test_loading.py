import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mm_encoder_graphs import VisionEncoder
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.errors import CheckpointError
from tests.support.checkpoint_files import Trap, assert_loads, edit_json, split_off_tower
from tests.support.models import FAMILIES, MODEL_TYPES, VISION, stock_tower, tiny_model
from tests.support.refusals import assert_refused

QKV = "visual.blocks.0.attn.qkv"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "model")


def edit_weights(folder, edit):
    """`edit` gets the tensors with the tower under `visual.`, and may return new ones."""
    stored = load_file(folder / "model.safetensors")
    weights = {key.replace("model.visual.", "visual."): x.clone() for key, x in stored.items()}
    save_file(edit(weights) or weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    "prefix", ["visual.", "model.visual.", "model.language_model.visual.", "thinker.eyes.", ""]
)
def test_renamed_keys(folder, prefix):
    edit_weights(
        folder,
        lambda w: {
            k.replace("visual.", prefix): x for k, x in w.items() if prefix or "visual" in k
        },
    )
    assert_loads(folder)


@pytest.mark.parametrize(
    "key", ["visual.patch_embed.proj.weight", f"{QKV}.bias", "visual.merger.mlp.2.weight"]
)
def test_a_missing_tensor_is_named(folder, key):
    edit_weights(folder, lambda weights: {k: x for k, x in weights.items() if k != key})
    assert_refused(folder, f"lacks the tower's {key};")


def test_the_same_numbers_in_another_shape_are_refused(folder):
    key = "visual.patch_embed.proj.weight"
    edit_weights(folder, lambda w: w.update({key: w[key].permute(0, 2, 3, 4, 1).contiguous()}))
    assert_refused(folder, rf"{key} .* shape \[160, 2, 14, 14, 3\].* \[160, 3, 2, 14, 14\]")


def test_a_tensor_that_the_config_has_no_place_for_is_refused(folder):
    edit_weights(folder, lambda w: w.update({"visual.blocks.3.norm1.weight": torch.ones(160)}))
    assert_refused(folder, r"visual\.blocks\.3\.norm1\.weight .* has no place")


def test_no_tower_and_two_towers(folder):
    edit_weights(folder, lambda w: w | {f"ema.{k}": x.clone() for k, x in w.items()})
    assert_refused(folder, r"several towers \(ema\.visual\., visual\.\)")
    edit_weights(folder, lambda w: {k: x for k, x in w.items() if "visual" not in k})
    assert_refused(folder, "has no tower")


@pytest.mark.parametrize("method", ["fp8", "awq"])
def test_a_quantised_language_model_leaves_the_tower_alone(folder, method):
    def quantise(weights):
        in_bf16 = {key: value.bfloat16() for key, value in weights.items()}
        return in_bf16 | {"model.layers.0.mlp.qweight": torch.ones(4, 4, dtype=torch.int32)}

    edit_weights(folder, quantise)
    edit_json(folder / "config.json", quantization_config={"quant_method": method}, dtype="float16")
    stored = load_file(folder / "model.safetensors")
    assert open_checkpoint(folder).dtype == torch.bfloat16
    with VisionEncoder.from_pretrained(folder, "cpu", torch.bfloat16) as encoder:
        assert all(torch.equal(x, stored[f"visual.{k}"]) for k, x in encoder.engine.weights.items())


@pytest.mark.parametrize(
    ("name", "dtype", "form"),
    [
        ("weight", torch.float8_e4m3fn, "FP8, stored as F8_E4M3"),
        ("weight", torch.uint8, "packed, stored as U8"),
        ("qweight", torch.int32, "packed, stored as I32"),
        ("weight_scale_inv", torch.float32, "weight_scale_inv of an FP8"),
    ],
)
def test_a_quantised_tower_is_named_with_its_format(folder, name, dtype, form):
    edit_weights(
        folder, lambda w: w.update({f"{QKV}.{name}": w[f"{QKV}.weight"].to(dtype).clone()})
    )
    assert_refused(folder, rf"{QKV}\.{name} in .*model\.safetensors .* quantised tower \({form}")


@pytest.fixture(scope="module")
def _saved_in_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    tiny_model("qwen2_5_vl").save_pretrained(folder, max_shard_size="60KB")
    return folder


@pytest.fixture
def sharded(_saved_in_shards, tmp_path):
    shutil.copytree(_saved_in_shards, tmp_path, dirs_exist_ok=True)
    return tmp_path, json.loads((tmp_path / INDEX).read_text())["weight_map"]


def test_weight_and_bias_in_different_shards_and_other_shards_unopened(sharded):
    folder, shard_of = sharded
    tower = {shard for key, shard in shard_of.items() if "visual" in key}
    others = set(shard_of.values()) - tower
    assert others
    assert len({shard for key, shard in shard_of.items() if QKV in key}) == 2
    for shard in others:
        (folder / shard).write_bytes(b"never read")
    assert_loads(folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is cut off .* download it again"),
        (lambda path: path.write_bytes(b""), "is cut off"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"),
            "is a Git LFS pointer; run `git lfs pull`",
        ),
        (
            Path.unlink,
            f", which its {INDEX} names; download it, or replace {INDEX} if that is stale",
        ),
    ],
)
def test_a_spoiled_shard_is_named(sharded, spoil, message):
    folder, shard_of = sharded
    shard = next(shard for key, shard in shard_of.items() if QKV in key)
    spoil(folder / shard)
    assert_refused(folder, rf"{shard} ?{message}")


def test_an_index_cannot_reach_outside_its_folder(sharded):
    folder, shard_of = sharded
    outside = dict.fromkeys(shard_of, "../model.safetensors")
    edit_json(folder / INDEX, weight_map=outside)
    assert_refused(folder, "points outside the checkpoint")


def test_an_index_that_leaves_out_a_stored_tensor_is_blamed(sharded):
    folder, shard_of = sharded
    kept = {key: shard for key, shard in shard_of.items() if "0.norm1.weight" not in key}
    edit_json(folder / INDEX, weight_map=kept)
    assert_refused(folder, rf"{INDEX} .* lacks the tower's .*0\.norm1\.weight; restore the index")


def test_an_index_of_another_split_is_called_stale(sharded):
    folder, shard_of = sharded
    edit_json(folder / INDEX, weight_map=dict.fromkeys(shard_of, min(shard_of.values())))
    assert_refused(folder, r"is stale: it puts .*visual.* which does not hold it(?!.*download)")


def test_an_index_without_a_map_of_the_weights(sharded):
    edit_json(sharded[0] / INDEX, weight_map=["model.safetensors"])
    assert_refused(sharded[0], "has no weight_map")


def test_shards_without_their_index(sharded):
    (sharded[0] / INDEX).unlink()
    assert_refused(sharded[0], "has neither .*; nothing says which of .* such as model-00001")


@pytest.mark.parametrize("max_shard_size", ["60KB", "1GB"])
def test_a_variant_is_read_if_it_is_the_only_one(tmp_path, max_shard_size):
    model = tiny_model("qwen2_5_vl")
    model.save_pretrained(tmp_path, variant="full", max_shard_size=max_shard_size)
    assert_loads(tmp_path)
    model.save_pretrained(tmp_path, variant="other", max_shard_size=max_shard_size)
    assert_refused(tmp_path, r"nothing says which of 2 files, such as model.*full")


def test_the_weights_that_the_config_names_win(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    tiny_model("qwen2_5_vl", seed=1).save_pretrained(folder)
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_loads(folder)
    edit_json(folder / "config.json", transformers_weights="absent.safetensors")
    assert_refused(folder, r"lacks absent\.safetensors, which its config\.json names")


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_tower_saved_alone(tmp_path, model_type):
    stock_tower(model_type).save_pretrained(tmp_path)
    assert open_checkpoint(tmp_path).adapter.model_type == model_type
    assert_loads(tmp_path)
    edit_json(tmp_path / "config.json", model_type=model_type)  # as transformers 4 saved it
    assert_loads(tmp_path)


def test_a_tower_alone_with_a_part_that_its_config_lacks(tmp_path):
    stock_tower("qwen3_vl").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", deepstack_visual_indexes=[])
    assert_refused(tmp_path, "deepstack_merger_list.* has no place")


def test_a_whole_model_saved_under_its_language_models_type(folder):
    edit_json(folder / "config.json", model_type="qwen2_5_vl_text")
    assert_loads(folder)
    (folder / "config.json").write_text('{"model_type": "qwen2_5_vl_text"}')
    assert_refused(folder, "model_type is 'qwen2_5_vl_text'")


def test_pickles_are_never_loaded(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(folder / "ran")))
    assert_refused(folder, r"only pickled weights \(pytorch_model\.bin\).*convert them")
    assert not (folder / "ran").exists()


def test_a_checkpoints_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    auto_map = {f"Auto{kind}": "custom.Custom" for kind in ("Config", "Model", "ImageProcessor")}
    edit_json(folder / "config.json", auto_map=auto_map)
    (folder / "preprocessor_config.json").write_text(json.dumps({"auto_map": auto_map}))
    assert_loads(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("has_config", [True, False])
def test_an_adapter_alone_that_names_no_base(folder, has_config):
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    if not has_config:
        (folder / "config.json").unlink()
    assert_refused(folder, r"base_model_name_or_path in adapter_config\.json .* names none")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"model_type": "gemma4"}', r"config\.json .* 'gemma4'; use a checkpoint of qwen2_vl"),
        ('{"model_type": "qwen2_vl",', r"config\.json is not valid JSON"),
        ("[]", r"config\.json does not hold a JSON object"),
        (
            '{"model_type": "qwen2_vl", "vision_config": {"hidden_act": "relu"}}',
            "hidden_act 'relu'",
        ),
        ('{"model_type": "qwen2_vl", "vision_config": {"depth": "deep"}}', r"config\.json .*depth"),
        ('{"model_type": "qwen3_vl", "vision_config": {"num_heads": 7}}', "over 7 heads"),
    ],
)
def test_a_bad_config(folder, content, message):
    (folder / "config.json").write_text(content)
    assert_refused(folder, message)


def test_what_is_not_a_checkpoint_folder(folder):
    assert_refused(folder / "config.json", "is a file; pass the folder")
    assert_refused(str(folder / "absent"), "absent is not a folder")
    assert_refused(folder.parent, r"has no config\.json")
    with pytest.raises(CheckpointError, match="no revisions"):
        open_checkpoint(folder, revision="main")


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        (
            "qwen2_vl",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
            "'linear' is not",
        ),
        ("qwen2_vl", {"embed_dim": 12}, "12 over 2 heads .* multiple of 4"),
        ("qwen2_5_vl", {"window_size": 27}, "window_size 27 is smaller than one token"),
        ("qwen3_vl", {"num_position_embeddings": 37}, "37 is not a square"),
    ],
    ids=["rope type", "head size", "window", "position table"],
)
def test_a_geometry_that_the_tower_cannot_compute_is_refused(tmp_path, family, fields, message):
    config = {"model_type": family, "vision_config": VISION[family] | fields}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("matrices", "wanted"), [(torch.bfloat16, torch.bfloat16), (torch.float64, torch.float32)]
)
def test_the_dtype_is_that_of_most_values_and_at_most_fp32(folder, matrices, wanted):
    """Norms and biases are most of the tensors."""
    edit_weights(folder, lambda w: {k: x.to(matrices) if x.ndim > 1 else x for k, x in w.items()})
    assert open_checkpoint(folder).dtype == wanted


def test_stored_rotary_frequencies_are_ignored(folder):
    edit_weights(folder, lambda w: w | {"visual.rotary_pos_emb.inv_freq": torch.zeros(20)})
    assert_loads(folder)


def test_a_single_file_wins_over_shards_from_an_earlier_save(folder):
    old = {key: torch.zeros_like(x) for key, x in load_file(folder / "model.safetensors").items()}
    save_file(old, folder / (shard := "model-00001-of-00001.safetensors"))
    index = {"weight_map": dict.fromkeys(old, shard)}
    (folder / INDEX).write_text(json.dumps(index))
    assert_loads(folder)


@pytest.mark.parametrize("part", ["visual", "merger"])
def test_the_index_places_the_tower_beside_a_single_file_that_holds_the_rest(folder, part):
    split_off_tower(folder, part)
    assert_loads(folder)
    (folder / "model_visual.safetensors").unlink()
    assert_refused(folder, r"lacks model_visual\.safetensors")


def test_a_whole_model_saved_over_such_a_split_wins(tmp_path, checkpoint):
    tiny_model("qwen2_5_vl", seed=1).save_pretrained(tmp_path)
    split_off_tower(tmp_path)
    shutil.copy(checkpoint("qwen2_5_vl") / "model.safetensors", tmp_path)
    assert_loads(tmp_path)
    weights = load_file(checkpoint("qwen2_5_vl") / "model.safetensors")
    save_file({k: x for k, x in weights.items() if QKV not in k}, tmp_path / "model.safetensors")
    assert_refused(tmp_path, f"lacks the tower's .*{QKV}")


@pytest.mark.parametrize("model_type", [*FAMILIES, "qwen3_5"])
def test_a_model_under_another_name_has_the_tower_that_its_vision_config_settles(
    checkpoint, tmp_path, model_type
):
    folder = shutil.copytree(checkpoint(model_type), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    for own_name in (config["vision_config"]["model_type"], "retriever", None):
        vision = config["vision_config"] | {"model_type": own_name}
        edit_json(folder / "config.json", model_type="retriever", vision_config=vision)
        assert open_checkpoint(folder).adapter.model_type == model_type
        assert_loads(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "col", "vlm_config": config}))
    assert_loads(folder)


@pytest.mark.parametrize(
    ("family", "model_type", "vision", "candidates"),
    [
        ("qwen3_vl", "colqwen3", {"model_type": "new_vit"}, "qwen3_vl or qwen3_5"),
        ("qwen2_5_vl", "new", {"model_type": None, "use_qk_norm": True}, "qwen2_5_vl"),
        ("qwen2_5_vl", "llava_next", {}, "qwen2_5_vl"),
        ("siglip", "new_llava", {}, "siglip"),
    ],
)
def test_a_tower_that_only_resembles_ours_is_refused_with_the_candidates(
    checkpoint, tmp_path, family, model_type, vision, candidates
):
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": model_type, "vision_config": config["vision_config"] | vision}
    (folder / "config.json").write_text(json.dumps(config))
    assert_refused(
        folder, f"'{model_type}', whose vision config resembles that of {candidates} .if"
    )


def test_an_adapters_file_is_no_variant_of_the_weights(folder):
    (folder / "model.safetensors").rename(folder / "model.full.safetensors")
    save_file({"lora_A.weight": torch.ones(2, 2)}, folder / "adapter_model.safetensors")
    assert_loads(folder)


@pytest.mark.parametrize("index", ["", "{}", "version https://git-lfs.github.com/spec/v1"])
def test_a_whole_single_file_needs_no_readable_index(folder, index):
    (folder / "model.safetensors.index.json").write_text(index)
    assert_loads(folder)


def test_a_single_file_may_hold_a_key_that_its_index_omits(folder):
    split_off_tower(folder)
    rest = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    save_file(rest | {"tied.weight": torch.ones(1)}, folder / "model.safetensors")
    assert_loads(folder)
