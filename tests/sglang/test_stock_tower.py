"""Which tower a model gets, and why. Models are built by SGLang's loader, in this process."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from sglang.srt import runtime_context as context
from sglang.srt.disaggregation.encoder.server import MMEncoder
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.model_loader import get_model, loader
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs

from mm_encoder_graphs.integrations import sglang as plug_in
from mm_encoder_graphs.integrations.sglang import models
from mm_encoder_graphs.integrations.sglang.models import replace_tower
from mm_encoder_graphs.integrations.sglang.tower import SglangTower
from tests.support.servers import free_port
from tests.support.sglang_stack import OPTIONS

# A CPU cannot start with most of these, so they are set in the settings of a started encoder.
SETTINGS = {
    "--enable-memory-saver": lambda: context.get_exec().features.override(enable_memory_saver=True),
    "--enable-deterministic-inference": lambda: context.get_exec().deterministic.override(
        enable_deterministic_inference=True
    ),
    "--cuda-graph-persistence": lambda: context.get_exec().graph.override(
        cuda_graph_persistence="save"
    ),
    "--startup-weight-load-mode serial": lambda: context.get_model().override(
        is_startup_weight_load_overlap=True
    ),
    "--weight-cache-mode off": lambda: context.get_model().override(weight_cache_mode="client"),
    "start-seed-via-transfer-engine": lambda: context.get_model().override(
        remote_instance_weight_loader_start_seed_via_transfer_engine=True
    ),
}
CHANGES = {
    "--load-format sharded_state restores": lambda stack, patch: patch(
        stack.load_config, "load_format", loader.LoadFormat.SHARDED_STATE
    ),
    "hidden_act 'relu'": lambda stack, patch: patch(
        stack.model_config.hf_config.vision_config, "hidden_act", "relu"
    ),
    "merger.linear_fc1 uses Fp8LinearMethod": lambda stack, patch: patch(
        stack.model.visual.merger.linear_fc1, "quant_method", object.__new__(Fp8LinearMethod)
    ),
    "out_hidden_size is 64, not 192": lambda stack, patch: patch(
        stack.model.visual, "out_hidden_size", 64
    ),
    "takes x, positions": lambda stack, patch: patch(
        stack.model.visual, "forward", lambda x, positions: x
    ),
    "not OtherModel": lambda stack, patch: patch(
        stack.model, "__class__", type("OtherModel", (type(stack.model),), {})
    ),
}


@pytest.fixture(scope="module")
def stack(served):
    """A stock encoder server, without its HTTP front."""
    folder = served("qwen3_vl").folder
    arguments = ServerArgs(model_path=str(folder), encoder_only=True, **OPTIONS)
    arguments.resolve_once()
    context.publish(arguments, role="encoder")
    return MMEncoder(arguments, dist_init_method=f"tcp://127.0.0.1:{free_port()}")


@pytest.fixture
def load(stack, monkeypatch):
    """load(value of the variable, **LoadConfig fields) is a model, built as at start-up."""
    monkeypatch.setattr(loader, "_initialize_model", loader._initialize_model)
    monkeypatch.setattr(context, "publish", context.publish)

    def load_model(switch, **changes):
        monkeypatch.setenv("MM_ENCODER_GRAPHS", str(switch))
        plug_in.register()
        HookRegistry.apply_hooks()
        return get_model(
            model_config=stack.model_config,
            load_config=replace(stack.load_config, **changes),
            device_config=stack.device_config,
        )

    yield load_model
    HookRegistry.reset()


def logged(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "sglang.mm_encoder_graphs"]


def assert_kept(stack, caplog, words, start="mm_encoder_graphs keeps SGLang's own vision tower"):
    stock = stack.model.visual
    replace_tower(stack.model, None, stack.model_config, stack.load_config)
    assert stack.model.visual is stock
    (line,) = logged(caplog)
    assert line.startswith(start)
    assert words in line


@pytest.mark.parametrize("switch", ["", "0"])
def test_switched_off_nothing_changes(load, caplog, switch):
    model = load(switch)
    assert type(model.visual).__module__.startswith("sglang.")
    assert "load_weights" not in vars(model)
    assert logged(caplog) == []


def test_1_is_the_default_profile(load):
    tower = load("1").visual
    assert isinstance(tower, SglangTower)
    assert tower.encoder.is_captured
    assert tower.encoder.config.budgets()[-1] == 8192


def test_dummy_weights(load, profile):
    tower = load(profile, load_format="dummy").visual
    assert tower(torch.randn(16, 1536), [[1, 4, 4]]).abs().max() > 0
    assert tower.encoder.stats().replays == 1


@pytest.mark.parametrize("dropped", ["visual.merger.norm.bias", "visual."])
def test_a_checkpoint_without_the_whole_tower_does_not_start(
    stack, load, profile, monkeypatch, tmp_path, dropped
):
    folder = shutil.copytree(stack.model_config.model_path, tmp_path / "model")
    weights = load_file(path := folder / "model.safetensors")
    save_file({k: v for k, v in weights.items() if dropped not in k}, path, {"format": "pt"})
    monkeypatch.setattr(stack.model_config, "model_path", str(folder))
    with pytest.raises(ValueError, match=r"the tower's (merger\.norm\.bias|blocks\.0.* more)"):
        load(profile)


@pytest.mark.parametrize("advice", SETTINGS)
def test_a_setting_that_keeps_the_stock_tower(stack, caplog, advice):
    with SETTINGS[advice]():
        assert_kept(stack, caplog, advice)


@pytest.mark.parametrize("cause", CHANGES)
def test_a_model_that_keeps_the_stock_tower(stack, caplog, monkeypatch, cause):
    CHANGES[cause](stack, monkeypatch.setattr)
    assert_kept(stack, caplog, cause)


def test_a_later_pipeline_stage_captures_nothing(stack, caplog, monkeypatch):
    monkeypatch.setattr(models, "get_parallel", lambda: SimpleNamespace(pp_rank=1))
    assert_kept(stack, caplog, "first pipeline stage", "mm_encoder_graphs has nothing to do")


def test_a_decode_server_captures_nothing(stack, caplog):
    with context.get_disagg().override(disaggregation_mode="decode"):
        assert_kept(stack, caplog, "the prefill servers", "mm_encoder_graphs has nothing to do")


def test_a_language_only_server_captures_nothing(stack, caplog):
    with context.get_disagg().override(language_only=True):
        assert_kept(stack, caplog, "the encoder servers", "mm_encoder_graphs has nothing to do")


def test_an_sglang_with_other_settings(stack, caplog):
    stack = SimpleNamespace(model=stack.model, model_config=object(), load_config=None)
    assert_kept(stack, caplog, "use SGLang 1.0.1")


def test_an_sglang_without_our_hook(load, caplog, monkeypatch):
    monkeypatch.setattr(plug_in, "BUILD_MODEL", plug_in.BUILD_MODEL + "_renamed")
    assert type(load("1").visual).__module__.startswith("sglang.")
    (line,) = logged(caplog)
    assert "_initialize_model_renamed" in line
