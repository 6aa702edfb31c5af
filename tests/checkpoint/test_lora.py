"""peft's adapters, against its own `merge_and_unload()` on the whole model."""

import json
import pickle
import shutil
import sys
from copy import deepcopy
from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mm_encoder_graphs import VisionEncoder, accelerate, load_output
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.cli import main
from mm_encoder_graphs.errors import CheckpointError
from tests.support import tiled_models
from tests.support.checkpoint_files import Trap, assert_loads, edit_json
from tests.support.lora import assert_has_merged_weights, perturb, train
from tests.support.models import assert_matches, expected, random_pixels, tiny_model
from tests.support.other_models import OtherCheckpoint
from tests.support.pipelines import save_processor
from tests.support.refusals import assert_refused
from tests.support.whole_checkpoints import picture

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QKV = "base_model.model.model.visual.blocks.0.attn.qkv"
BOTH = {"target_modules": ["qkv", "linear_fc1", "q_proj"]}
LANGUAGE = {"target_modules": ["q_proj"]}
FAMILY = "qwen3_vl"
base_model = cache(tiny_model)  # `train` leaves it unchanged


@pytest.fixture
def tune(checkpoint, tmp_path):
    """tune(**options) saves an adapter alone in `tmp_path`, and returns the merged tower."""

    def run(config=None, **options):
        model = base_model(FAMILY)
        return train(model, tmp_path, checkpoint(FAMILY), config, **options).model.visual

    return run


@pytest.fixture(scope="module")
def _usual_adapter(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, train(base_model(FAMILY), folder, checkpoint(FAMILY), **BOTH).model.visual


@pytest.fixture
def tuned(_usual_adapter, tmp_path):
    """What `tune(**BOTH)` does, from one training for all tests."""
    folder, tower = _usual_adapter
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    return tower


def assert_weights(folder, tower, base=None):
    assert_has_merged_weights(folder, tower, base or base_model(FAMILY).model.visual)


def edit_tensors(folder, edit):
    save_file(
        edit({k: x.clone() for k, x in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS
    )


@pytest.mark.parametrize("is_alone", [True, False], ids=["alone", "beside the weights"])
def test_the_encoder_gives_the_merged_models_result(tuned, checkpoint, tmp_path, is_alone):
    grids = [(1, 6, 10)]
    if not is_alone:
        shutil.copytree(checkpoint(FAMILY), tmp_path, dirs_exist_ok=True)
        edit_json(tmp_path / CONFIG, base_model_name_or_path="nobody/nothing")
    pixels, state = random_pixels(FAMILY, grids), torch.get_rng_state()
    with VisionEncoder.from_pretrained(tmp_path, "cpu") as encoder:
        assert torch.equal(state, torch.get_rng_state())
        assert_matches(encoder(pixels, grids), expected(tuned, pixels, grids))


OPTIONS = {
    "patterns": BOTH
    | {
        "rank_pattern": {"blocks.1.attn.qkv": 2, "q_proj": 3},
        "alpha_pattern": {r"^model\.visual\.blocks\.[02]\..*": 20, r"^blocks.*": 1},
    },
    "rslora": BOTH | {"use_rslora": True, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
    "dora": {"target_modules": ["qkv", "proj", "pos_embed"], "use_dora": True},
    "lora_bias": {"target_modules": ["qkv", "proj"], "lora_bias": True},
    "all biases": BOTH | {"bias": "all"},
    "own biases": BOTH | {"bias": "lora_only"},
    "biases alone": LANGUAGE | {"bias": "all"},
    "merger": BOTH | {"modules_to_save": ["merger", "lm_head"]},
    "merger and biases": BOTH | {"modules_to_save": ["merger"], "bias": "all"},
    "merger alone": LANGUAGE | {"modules_to_save": ["merger", "deepstack_merger_list.1"]},
    "whole tower": BOTH | {"modules_to_save": ["visual"]},
    "whole tower and biases": BOTH | {"modules_to_save": ["visual"], "bias": "all"},
    "convolution": {"target_modules": ["patch_embed.proj"]},
    "embedding": {"target_modules": ["pos_embed", "embed_tokens"]},
    "parameters": {"target_parameters": ["qkv.weight", "q_proj.weight"], "target_modules": []},
    "regex": {"target_modules": r"model\.visual\.blocks\.[12]\.mlp\..*fc\d"},
    "all-linear": {"target_modules": "all-linear"},
    "excluded": {"target_modules": "all-linear", "exclude_modules": r".*\.blocks\.1\..*"},
    "layers": BOTH | {"layers_to_transform": [1]},
    "layers by name": BOTH | {"layers_to_transform": 2, "layers_pattern": "blocks"},
    "tokens": BOTH | {"trainable_token_indices": [1, 2], "ensure_weight_tying": True},
    "velora": BOTH | {"velora_config": peft.VeloraConfig(num_groups=4)},
    "kasa": BOTH | {"kasa_config": peft.KasaConfig()},
    **{
        f"init {start}": BOTH | {"init_lora_weights": start}
        for start in (False, "gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora")
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(tune, tmp_path, name):
    assert_weights(tmp_path, tune(**OPTIONS[name]))


@pytest.mark.parametrize(("outer", "path"), [("base_model.model.", "visual"), ("", "model.visual")])
def test_key_layouts(tune, tmp_path, outer, path):
    def options(path):
        return {"target_modules": rf"{path}\..*qkv", "alpha_pattern": {f"^{path}.blocks.1.*": 30}}

    tower = tune(**options("model.visual"), modules_to_save=["merger"])
    old = "base_model.model.model.visual"
    edit_tensors(tmp_path, lambda w: {k.replace(old, outer + path): x for k, x in w.items()})
    edit_json(tmp_path / CONFIG, **options(path))
    assert_weights(tmp_path, tower)


@pytest.mark.parametrize("peft_format", [True, False])
def test_an_adapter_that_transformers_saved(checkpoint, tmp_path, peft_format):
    options = BOTH | {"r": 4, "lora_alpha": 6, "modules_to_save": ["merger"]}
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint(FAMILY))
    model.add_adapter(peft.LoraConfig(**options))
    perturb(model)
    model.save_pretrained(tmp_path, save_peft_format=peft_format)
    pixels, grids = random_pixels(FAMILY, [(1, 4, 6)]), [(1, 4, 6)]
    with VisionEncoder.from_pretrained(tmp_path, "cpu") as encoder:
        assert_matches(encoder(pixels, grids), expected(model.model.visual, pixels, grids))


@pytest.mark.parametrize(
    ("model_type", "of_tower"),
    [("qwen2_vl", True), ("qwen2_5_vl", False), ("qwen3_vl_moe", False), ("qwen3_5", True)],
)
def test_qwens_families(checkpoint, tmp_path, model_type, of_tower):
    model = tiny_model(model_type)
    tuned = model.model.visual if of_tower else model
    merged = train(tuned, tmp_path, checkpoint(model_type), target_modules="all-linear")
    assert_weights(tmp_path, merged if of_tower else merged.model.visual, model.model.visual)


@pytest.mark.parametrize(
    "case",
    [
        "qwen2_5_omni-thinker",
        "qwen3_omni_moe-thinker",
        "colqwen2-qwen2_5_vl",
        "cosmos3_omni",
        "cohere_compass",
        *(
            pytest.param(case, marks=pytest.mark.exhaustive)
            for case in ("colqwen2-qwen2_vl", "qwen4_exp", "qwen4", "qwen4_moe")
        ),
    ],
)
def test_wrappers(tmp_path, case):
    base = OtherCheckpoint(tmp_path / "base", case)
    merged = train(base.model, tmp_path, base.folder, target_modules=["proj", "q_proj", "fc1"])
    (tower,) = (module for name, module in merged.named_modules() if name.endswith("visual"))
    assert_weights(tmp_path, tower, base.tower)


@pytest.mark.parametrize(
    "model_type", ["siglip", "smolvlm", pytest.param("idefics3", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "patch_embedding"], "modules_to_save": ["connector", "head"]},
    ],
    ids=["all-linear", "saved head"],
)
def test_families_with_tiles(checkpoint, tmp_path, model_type, options):
    merged = train(tiled_models.tiny_model(model_type), tmp_path, checkpoint(model_type), **options)
    tiles = tiled_models.random_tiles(model_type, 2)
    with VisionEncoder.from_pretrained(tmp_path, "cpu") as encoder:
        assert_matches(encoder(tiles), tiled_models.features(merged, tiles))


@pytest.mark.parametrize("has_version", [True, False])
def test_siglips_attention_head_as_each_peft_saved_it(checkpoint, tmp_path, has_version):
    model = tiled_models.tiny_model("siglip")
    train(model, tmp_path, checkpoint("siglip"), target_modules=["attention"])
    if not has_version:
        config = json.loads((tmp_path / CONFIG).read_text())
        del config["peft_version"]
        (tmp_path / CONFIG).write_text(json.dumps(config))
    merged = peft.PeftModel.from_pretrained(deepcopy(model), tmp_path).merge_and_unload()
    assert_weights(tmp_path, merged.vision_model, model.vision_model)


def test_siglips_two_towers_are_told_apart(checkpoint, tmp_path):
    model, base = tiled_models.tiny_model("siglip"), checkpoint("siglip")
    train(model.text_model, tmp_path, base, **LANGUAGE)
    ours = dict(open_checkpoint(tmp_path).weights())
    torch.testing.assert_close(ours, dict(model.vision_model.state_dict()), rtol=0, atol=0)
    merged = train(model.vision_model, tmp_path, base, **LANGUAGE)
    assert_weights(tmp_path, merged, model.vision_model)
    edit_json(tmp_path / CONFIG, auto_mapping=None)
    assert_refused(tmp_path, "whether it is for the vision or the text tower")


def test_an_adapter_for_smolvlms_tower_alone_is_not_ignored(checkpoint, tmp_path):
    tower = tiled_models.tiny_model("smolvlm").model.vision_model
    train(tower, tmp_path, checkpoint("smolvlm"), **LANGUAGE)
    assert_refused(tmp_path, r"encoder\.layers\.0.* has no place in the tower")


def test_half_precision_is_rounded_as_peft_rounds_it(tmp_path):
    model = tiny_model(FAMILY).bfloat16()
    model.save_pretrained(tmp_path)
    theirs = train(model, tmp_path, tmp_path, **BOTH).model.visual.state_dict()
    assert open_checkpoint(tmp_path).dtype == torch.bfloat16
    ours = {name: weight.bfloat16() for name, weight in open_checkpoint(tmp_path).weights()}
    torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=0)


def test_only_the_towers_adapters_need_peft(tuned, tune, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        assert_refused(tmp_path, r"needs peft; pip install 'mm-encoder-graphs\[lora\]'")
    tune(peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]))
    monkeypatch.setitem(sys.modules, "peft", None)
    assert_loads(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_left_beside_merged_weights_is_not_merged_twice(checkpoint, tmp_path, dtype):
    merged = train(base_model(FAMILY), tmp_path, checkpoint(FAMILY), **BOTH).to(dtype)
    merged.save_pretrained(tmp_path)
    assert_weights(tmp_path, merged.model.visual)


@pytest.mark.parametrize("seed", [0, 1], ids=["the base's", "others"])
def test_unmerged_weights_beside_an_adapter_take_it(checkpoint, tmp_path, seed):
    model = tiny_model(FAMILY, seed)
    model.save_pretrained(tmp_path)
    merged = train(model, tmp_path, checkpoint(FAMILY), **BOTH)
    assert_weights(tmp_path, merged.model.visual, model.model.visual)


def test_the_bases_own_adapter_is_left_out_as_in_transformers(tuned, checkpoint, tmp_path):
    base = shutil.copytree(checkpoint(FAMILY), tmp_path / "base")
    train(base_model(FAMILY), base, base, target_modules=["proj"])
    tiny_model(FAMILY).config.save_pretrained(tmp_path)  # as some trainers do
    edit_json(tmp_path / CONFIG, base_model_name_or_path=str(base), revision="main")
    assert_weights(tmp_path, tuned)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({"init_lora_weights": start}, f"init_lora_weights='{start}' changed the base weights")
            for start in ("pissa_niter_4", "corda", "astra", "loftq", "lora_ga", "new")
        ),
        ({"alora_invocation_tokens": [1]}, "it sets alora_invocation_tokens"),
        ({"monteclora_config": {"num_samples": 2}}, "it sets monteclora_config"),
        ({"arrow_config": {"top_k": 1}}, "it sets arrow_config"),
        ({"megatron_config": {"a": 1}, "megatron_core": "custom"}, "it sets megatron_config"),
        ({"use_novelty": True}, "does not know use_novelty; upgrade peft"),
        ({"peft_type": "LOHA"}, "its peft_type is LOHA"),
        ({"r": 5}, r"size mismatch for .*qkv\.lora_A"),
        ({"r": 10**12}, "size mismatch"),
        ({"target_modules": ["linear_fc1"]}, r"qkv\.lora_A\.weight has no place"),
        ({"target_modules": [*BOTH["target_modules"], "proj"]}, r"lacks .*proj\.lora_A\.weight"),
        ({"modules_to_save": ["pos_embed"]}, r"lacks .*pos_embed\.weight"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path .* it names none"),
        ({"base_model_name_or_path": "/no/such/base"}, "/no/such/base is not a folder"),
    ],
    ids=str,
)
def test_refusals_come_before_any_weight_is_read(tuned, tmp_path, change, message):
    edit_json(tmp_path / CONFIG, **change)
    with pytest.raises(CheckpointError, match=message):
        _ = open_checkpoint(tmp_path).dtype


def test_a_newer_pefts_options_that_are_off_do_not_matter(tuned, tmp_path):
    edit_json(tmp_path / CONFIG, use_novelty=False, novelty_config=None)
    assert_weights(tmp_path, tuned)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w | {f"{QKV}.lora_B.weight": w[f"{QKV}.lora_B.weight"] / 0}, "NaN .*0.attn.qkv"),
        (lambda w: {k.replace("blocks.0", "blocks.9"): x for k, x in w.items()}, "9.* no place"),
        (lambda w: {"model.visual.new.weight": torch.ones(1)}, r"new\.weight has no place"),
        (lambda w: w | {"ema.blocks.0.norm1.bias": torch.ones(144)}, "cannot be merged"),
    ],
    ids=["NaN", "another depth", "another layer", "two towers"],
)
def test_broken_tensors_are_refused(tuned, tmp_path, edit, message):
    edit_tensors(tmp_path, edit)
    assert_refused(tmp_path, message)


def test_an_adapter_that_names_itself(tuned, tmp_path):
    edit_json(tmp_path / CONFIG, base_model_name_or_path=str(tmp_path))
    assert_refused(tmp_path, "is only an adapter itself")


def test_half_an_adapter_is_refused_and_nothing_is_unpickled(tuned, checkpoint, tmp_path):
    shutil.copytree(checkpoint(FAMILY), tmp_path, dirs_exist_ok=True)
    (tmp_path / CONFIG).rename(tmp_path / "aside")
    assert_refused(tmp_path, f"{WEIGHTS} has no {CONFIG}")
    (tmp_path / "aside").rename(tmp_path / CONFIG)
    (tmp_path / WEIGHTS).unlink()
    assert_refused(tmp_path, f"{CONFIG} has no {WEIGHTS}")
    (tmp_path / "adapter_model.bin").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    assert_refused(tmp_path, r"adapter_model\.bin is pickled")
    assert not (tmp_path / "ran").exists()


def test_its_own_settings_come_before_its_bases(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "base")
    save_processor(base, 8000)
    model = train(base_model("qwen2_vl"), folder := tmp_path / "lora", base, target_modules=["qkv"])
    model.name_or_path = str(folder)
    for pixels in (8000, 9000):
        with accelerate(model) as encoder:
            for ours in (encoder.preprocessor, open_checkpoint(folder).preprocessor()):
                assert ours.image_processor.size.longest_edge == pixels
        save_processor(folder, 9000)


def test_a_stored_results_identity_includes_the_adapter(checkpoint, tmp_path):
    picture(0).save(path := tmp_path / "a.png")
    base = checkpoint("qwen2_vl")
    for name, target in (("tower", "qkv"), ("language", "q_proj")):
        train(base_model("qwen2_vl"), tmp_path / name, base, target_modules=[target])

    def identity(model):
        out = tmp_path / "out" / model.name
        assert main(["encode", str(model), str(path), "--device=cpu", f"--out={out}"]) == 0
        return load_output(out / "a.png.safetensors").metadata["model_sha256"]

    assert identity(tmp_path / "tower") != identity(base) == identity(tmp_path / "language")


def test_check_and_plan(checkpoint, tmp_path, capsys):
    train(base_model("qwen2_vl"), tmp_path, checkpoint("qwen2_vl"), target_modules=["qkv"])
    assert main(["check", str(tmp_path), "--device=cpu"]) == main(["plan", str(tmp_path)]) == 0
    assert f"{tmp_path}: qwen2_vl" in capsys.readouterr().out
