"""The module that SGLang holds, driven as SGLang drives it. This also runs on a GPU."""

import pytest
import torch

from mm_encoder_graphs import CaptureConfig
from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.integrations.sglang.tower import SglangTower
from tests.support.models import FAMILIES, errors, expected, random_pixels, stock_tower, tiny_model

GRIDS = [[1, 4, 6], [2, 2, 4]]


class Model(torch.nn.Module):
    def load_weights(self, weights):
        self.received = [name for name, _ in weights]
        if "fault" in self.received:
            raise KeyError("fault")


def named(tower, prefix="model.visual."):
    return [(prefix + name, tensor) for name, tensor in tower.state_dict().items()]


@pytest.fixture
def make_model(target):
    made = []

    def make(model_type, dtype=torch.float32):
        stock, capture = stock_tower(model_type), CaptureConfig([16], recorder=target[1])
        adapter, model = adapter_for(model_type, stock.config), Model()
        made.append(tower := SglangTower(adapter, torch.device(target[0]), dtype, capture))
        tower.install(model)
        model.load_weights(iter(named(stock)))
        tower.quant_method.process_weights_after_loading(tower)
        return model

    yield make
    for tower in made:
        tower.encoder.close()


def worst_error(model, stock):
    tower = model.visual
    pixels = random_pixels(tower.encoder.adapter.model_type, GRIDS)
    out = tower(pixels.to(tower.device, tower.dtype), grid_thw=torch.tensor(GRIDS))
    assert out.dtype == tower.dtype
    return errors(out, torch.cat(list(expected(stock, pixels, GRIDS)), dim=1)).max()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_tower_takes_its_keys_and_leaves_the_rest(make_model, model_type):
    model, other = make_model(model_type), tiny_model(model_type, seed=1).model.visual
    assert worst_error(model, model_type) < 5e-5
    weights = [(k.replace(".qkv.", ".qkv_proj."), v) for k, v in named(other, "visual.")]
    rest = ["lm_head.weight", "model.audiovisual.weight"]
    model.load_weights([*weights, ("visual.rotary.inv_freq", None), *((k, None) for k in rest)])
    assert model.received == rest
    assert worst_error(model, other) < 5e-5


def test_a_load_that_fails_in_the_language_model_leaves_the_tower(make_model):
    model, other = make_model("qwen2_vl"), tiny_model("qwen2_vl", seed=1).model.visual
    with pytest.raises(KeyError, match="fault"):
        model.load_weights([*named(other), ("fault", None)])
    assert worst_error(model, "qwen2_vl") < 5e-5


def test_a_whole_checkpoint_has_all_of_the_tower_or_none(make_model):
    model, weights = make_model("qwen2_vl"), named(stock_tower("qwen2_vl"))
    for all_or_none in (weights, []):
        model.begin_full_weight_load()
        model.load_weights(all_or_none)
        model.validate_loaded_weights()
    model.begin_full_weight_load()
    model.load_weights(weights[:-1])
    with pytest.raises(ValueError, match=r"lacks the tower's merger\.mlp\.2\.bias"):
        model.validate_loaded_weights()


def test_a_float16_server_finds_its_dtype_on_the_first_parameter(make_model):
    model = make_model("qwen2_vl", torch.float16)
    assert model.visual.encoder.dtype == torch.bfloat16
    assert next(model.parameters()).dtype == torch.float16
    assert worst_error(model, "qwen2_vl") < 3e-2


def test_a_frame_of_more_than_65536_tokens_is_served(target):
    # A narrow tower that attends only in windows, so that a CPU can afford the real size.
    sizes = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "fullatt_block_indexes": []}
    stock = tiny_model("qwen2_5_vl", patch_size=2, window_size=16, **sizes).model.visual
    adapter = adapter_for("qwen2_5_vl", stock.config)
    capture = CaptureConfig([16], recorder=target[1])
    tower = SglangTower(adapter, torch.device(target[0]), torch.float32, capture)
    tower.encoder.load_weights(stock.state_dict().items())
    tower.process_weights_after_loading()
    grids = [[1, 4, 4], [1, 514, 512]]
    pixels = torch.randn(16 + 514 * 512, 24, generator=torch.Generator().manual_seed(0))
    out = tower(pixels.to(tower.device), grids)
    tower.encoder.close()
    assert len(out) == 4 + 65_792
    assert errors(out, expected(stock, pixels, grids)[0]).max() < 5e-5


def test_raw_bytes_are_refused(make_model):
    with pytest.raises(ValueError, match="uint8 pixels cannot be used"):
        make_model("qwen2_vl").visual(torch.zeros(4, 1176, dtype=torch.uint8), [[1, 2, 2]])


def test_the_ready_line_shows_at_any_log_level(make_model, caplog):
    make_model("qwen2_vl")
    assert "mm_encoder_graphs ready" in caplog.text
