"""What we cannot serve well keeps vLLM's own tower, with one warning."""

from functools import partial, reduce
from types import SimpleNamespace

import pytest
import torch
import vllm
from transformers import Qwen3Config
from vllm.config import LoRAConfig, WeightTransferConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.model_loader import weight_utils

from mm_encoder_graphs.integrations.vllm import models
from tests.support.vllm_engine import engine
from tests.support.whole_checkpoints import Request, picture

# A CPU cannot start with most of these, so they are set on the objects of a running stock engine.
# Each attribute must exist there already.
CHANGES = {
    "config.parallel_config.enable_elastic_ep": (True, "--enable-elastic-ep"),
    "config.lora_config": (LoRAConfig(enable_tower_connector_lora=True), "LoRA"),
    "config.model_config.enable_sleep_mode": (True, "--enable-sleep-mode"),
    "config.model_config.enable_cumem_allocator": (True, "--enable-cumem-allocator"),
    "config.model_config.multimodal_config.mm_encoder_attn_dtype": ("fp8", "attention is quant"),
    "config.model_config.hf_config.vision_config.hidden_act": ("relu", "hidden_act 'relu'"),
    "config.load_config.load_format": ("sharded_state", "--load-format auto"),
    "config.weight_transfer_config": (WeightTransferConfig(backend="sparse_nccl"), "nccl or ipc"),
    "config.device_config.device": (torch.device("xpu"), "xpu devices"),
    "envs.VLLM_BATCH_INVARIANT": (True, "unset VLLM_BATCH_INVARIANT"),
    "tower.merger.linear_fc1.quant_method": (
        object.__new__(Fp8LinearMethod),
        "merger.linear_fc1 uses Fp8LinearMethod",
    ),
    "tower.pos_embed.weight": (torch.nn.Parameter(torch.empty(36, 144, device="meta")), "offload"),
    "tower.merger.norm.bias": (None, "weights, not"),
    "tower.out_hidden_size": (64, "out_hidden_size is 64, not 192"),
    "tower.forward": (lambda x, positions: x, "takes x, positions"),
}


@pytest.fixture
def warnings(monkeypatch):
    given = []
    monkeypatch.setattr(models.logger, "warning_once", lambda text, why: given.append(text % why))
    return given


class TestOnAStockEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def stock(served):
        with engine(served("qwen3_vl"), "") as llm:
            config = llm.llm.llm_engine.vllm_config
            yield SimpleNamespace(tower=llm.model.visual, config=config, envs=vllm.envs)

    @staticmethod
    def tower_chosen(stock):
        model = SimpleNamespace(visual=stock.tower)
        with set_current_vllm_config(stock.config):
            models.replace_tower(model, "qwen3_vl", None, stock.config)
        return model.visual

    def test_unchanged_it_is_replaced(self, stock, warnings):
        assert type(stock.tower).__module__.startswith("vllm.")
        assert type(self.tower_chosen(stock)).__name__ == "VllmTower"
        assert warnings == []

    @pytest.mark.parametrize("path", CHANGES)
    def test_a_change_that_keeps_the_stock_tower(self, stock, warnings, request, path):
        (*owner, name), (value, advice) = path.split("."), CHANGES[path]
        holder = reduce(getattr, owner, stock)
        # monkeypatch would undo this by deleting a module's parameter, which is not in its dict.
        request.addfinalizer(partial(setattr, holder, name, getattr(holder, name)))
        setattr(holder, name, value)
        assert self.tower_chosen(stock) is stock.tower
        (warning,) = warnings
        assert advice in warning

    def test_a_tower_without_an_attribute_that_we_read(self, stock, warnings, monkeypatch):
        monkeypatch.delattr(stock.tower, "input_norm")
        assert self.tower_chosen(stock) is stock.tower
        (warning,) = warnings
        assert "input_norm" in warning
        assert vllm.__version__.rpartition(".")[0] in warning.partition("use vLLM")[2]


def test_a_vllm_without_the_hook_for_capture_keeps_its_registry(warnings, monkeypatch):
    monkeypatch.delattr(weight_utils, "finalize_model_weights")
    before = dict(vllm.ModelRegistry.models)
    models.register_models(None)
    assert vllm.ModelRegistry.models == before
    (warning,) = warnings
    assert "finalize_model_weights" in warning


def test_an_engine_that_keeps_the_stock_tower_warns_once_and_answers(served, profile):
    checkpoint, request = served("qwen2_5_vl"), Request([picture(0)])
    with engine(checkpoint, profile, compilation_config={"compile_mm_encoder": True}) as llm:
        llm.answers(request)[0].assert_equals(checkpoint.answer(request))
        assert llm.stats() is None
        (warning,) = llm.logged("WARNING")
        assert "take compile_mm_encoder out of --compilation-config" in warning


def test_a_model_that_is_not_ours_warns_once_and_answers(served, profile, monkeypatch):
    monkeypatch.delitem(models.MODEL_TYPE_OF, "Qwen2VLForConditionalGeneration")
    checkpoint, request = served("qwen2_vl"), Request([picture(0)])
    with engine(checkpoint, profile) as llm:
        llm.answers(request)[0].assert_equals(checkpoint.answer(request))
        (warning,) = llm.logged("WARNING")
    assert "keeps vLLM's own vision tower: it supports " in warning
    assert warning.endswith(", not Qwen2VLForConditionalGeneration")


@pytest.mark.exhaustive
def test_one_of_our_models_on_the_transformers_backend_warns(served, profile):
    with engine(served("qwen2_5_vl"), profile, model_impl="transformers") as llm:
        (warning,) = llm.logged("WARNING")
    assert "not TransformersMultiModalForCausalLM" in warning


def test_a_language_model_is_told_that_there_is_nothing_to_do(profile, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3Config(architectures=["Qwen3ForCausalLM"], num_hidden_layers=1, **sizes, **heads)
    config.save_pretrained(tmp_path)
    options = {"load_format": "dummy", "skip_tokenizer_init": True}
    with engine(SimpleNamespace(folder=tmp_path), profile, **options) as llm:
        (line,) = llm.logged("INFO")
        assert llm.logged("WARNING") == []
    assert "has nothing to do here: this " in line
