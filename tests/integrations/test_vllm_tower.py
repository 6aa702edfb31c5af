"""The module that vLLM holds, driven as vLLM drives it. This also runs on a GPU."""

import json
import logging
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch

from mm_encoder_graphs import CaptureConfig
from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.engine.buffers import Buffers
from mm_encoder_graphs.integrations.vllm.tower import VllmTower
from mm_encoder_graphs.tuning_tables import TUNING_ENV_VAR
from tests.support.models import FAMILIES, errors, expected, stock_tower, tiny_model
from tests.support.tuning import table_for

GRIDS = [[1, 4, 6], [2, 2, 4]]


class InputNorm(torch.nn.Module):
    def forward(self, pixels, dtype):
        scale = torch.tensor([[0.01], [0.02], [0.015]], dtype=torch.float32, device=pixels.device)
        return (pixels.unflatten(1, (3, -1)).float() * scale - 1).flatten(1).to(dtype)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.fixture
def make_tower(target):
    device, recorder = torch.device(target[0]), target[1]
    made = []

    def make(model_type, dtype=torch.float32, weights=None, **options):
        stock = stock_tower(model_type)
        adapter = adapter_for(model_type, stock.config)
        capture = CaptureConfig(token_budgets=[16], recorder=recorder)
        with default_dtype(dtype):
            with device:
                made.append(VllmTower(adapter, InputNorm(), device, dtype, capture, **options))
            made[-1].load_weights(stock.state_dict().items() if weights is None else weights)
            made[-1].process_weights_after_loading()
        return made[-1].eval()

    yield make
    for tower in made:
        tower.encoder.close()


def raw_pixels(tower, grids, seed=0):
    shape = sum(t * h * w for t, h, w in grids), tower.encoder.adapter.spec.patch_features
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8).to(tower.device)


def worst_error(out, stock, pixels):
    wanted = expected(stock, InputNorm()(pixels.cpu(), torch.float32), GRIDS)
    return errors(out, torch.cat(list(wanted), dim=1)).max()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_bytes_and_floats_take_the_servers_normalisation(make_tower, model_type):
    tower = make_tower(model_type)
    first, second = raw_pixels(tower, GRIDS), raw_pixels(tower, GRIDS, seed=1)
    with torch.inference_mode():
        outs = tower(first, grid_thw=torch.tensor(GRIDS)), tower(second.float(), GRIDS)
    assert outs[0].shape[1] == tower.out_hidden_size
    assert worst_error(outs[0], model_type, first) < 5e-5
    assert worst_error(outs[1], model_type, second) < 5e-5
    assert tower.encoder.stats().replays == 2


@pytest.mark.parametrize("model_type", FAMILIES)
def test_writing_to_the_parameters_reaches_the_graphs(make_tower, model_type):
    tower, other = make_tower(model_type), tiny_model(model_type, seed=1).model.visual
    tower.load_state_dict(other.state_dict())
    pixels = raw_pixels(tower, GRIDS)
    assert worst_error(tower(pixels, GRIDS), other, pixels) < 5e-5


def test_a_loader_may_reuse_a_tensors_memory(make_tower):
    def streamed():
        for name, weight in stock_tower("qwen2_vl").state_dict().items():
            yield name, (borrowed := weight.clone())
            borrowed.fill_(torch.nan)

    tower = make_tower("qwen2_vl", weights=streamed())
    pixels = raw_pixels(tower, GRIDS)
    assert worst_error(tower(pixels, GRIDS), "qwen2_vl", pixels) < 5e-5


def test_a_weight_that_was_never_loaded_stops_the_capture(make_tower):
    weights = stock_tower("qwen2_vl").state_dict()
    del weights["merger.ln_q.bias"]
    with pytest.raises(ValueError, match=r"merger\.ln_q\.bias"):
        make_tower("qwen2_vl", weights=weights.items())


@pytest.mark.parametrize("name", ["merger.ln_q.bias", "merger.other.bias"])
def test_a_misshapen_or_unknown_weight_is_named(make_tower, name):
    with pytest.raises(ValueError, match=name):
        make_tower("qwen2_vl", weights=[(name, torch.zeros(1))])


def test_a_float16_server_survives_a_tower_that_exceeds_its_range(make_tower):
    stock = tiny_model("qwen2_5_vl").model.visual
    with torch.no_grad():
        stock.blocks[-1].mlp.down_proj.bias[0] = 1e5
    tower = make_tower("qwen2_5_vl", torch.float16, stock.state_dict().items())
    pixels = raw_pixels(tower, GRIDS)
    out = tower(pixels, GRIDS)
    assert out.dtype == tower.dtype == torch.float16
    assert worst_error(out, stock, pixels) < 1e-2


@pytest.mark.parametrize(("largest_image", "wanted"), [(100, [40]), (30, [30]), (0, [])])
def test_a_profiled_video_shows_the_memory_of_an_image_as_large(
    make_tower, monkeypatch, largest_image, wanted
):
    tower = make_tower("qwen2_vl", largest_image_tokens=largest_image)
    allocate, sizes = Buffers.allocate, []
    monkeypatch.setattr(
        Buffers, "allocate", lambda form, *rest: sizes.append(form.tokens) or allocate(form, *rest)
    )
    for grids in ([[1, 4, 4]], [[10, 4, 4]], [[10, 4, 4]], [[8, 4, 4]]):
        tower(raw_pixels(tower, grids), grids)
    assert sizes == wanted


def test_a_video_that_fits_the_graphs_is_served_without_spare_memory(make_tower, monkeypatch):
    tower, grids = make_tower("qwen2_vl", largest_image_tokens=100), [[10, 4, 4]]
    monkeypatch.setattr(Buffers, "allocate", refuse := Mock(side_effect=torch.OutOfMemoryError))
    assert len(tower(raw_pixels(tower, grids), grids)) == 40
    refuse.assert_called_once()


def test_the_encoders_limit_on_a_frame_does_not_end_the_engine(make_tower, monkeypatch):
    tower = make_tower("qwen2_vl")
    monkeypatch.setattr("mm_encoder_graphs.media.limits.MAX_FRAME_TOKENS", 5)
    pixels = raw_pixels(tower, GRIDS)
    assert worst_error(tower(pixels, GRIDS), "qwen2_vl", pixels) < 5e-5


@pytest.mark.parametrize("target", [("cpu", "tape")], ids=["tape"])
def test_the_fingerprint_follows_a_tuning_tables_content_and_not_its_name(
    make_tower, monkeypatch, tmp_path
):
    def with_table(name, tokens):
        table = table_for("qwen2_vl", [(tokens, {})], uses_triton=False)
        (tmp_path / name).write_text(json.dumps(table))
        monkeypatch.setenv(TUNING_ENV_VAR, str(tmp_path / name))
        return make_tower("qwen2_vl").fingerprint()

    untuned = make_tower("qwen2_vl").fingerprint()
    assert untuned != with_table("a", 16) == with_table("b", 16) != with_table("b", 64)


@pytest.mark.parametrize(("log_seconds", "lines"), [(0, 2), (3600, 0)])
def test_the_log(make_tower, caplog, log_seconds, lines):
    with caplog.at_level(logging.INFO, "vllm.mm_encoder_graphs"):
        tower = make_tower("qwen2_vl", log_seconds=log_seconds)
        tower.process_weights_after_loading()
        for grids in ([[1, 4, 4]], [[1, 10, 8]]):
            tower(raw_pixels(tower, grids), grids)
    start, *counts = (r.getMessage() for r in caplog.records if r.name.startswith("vllm."))
    assert "budgets [16]" in start
    assert (
        counts
        == [
            "mm_encoder_graphs so far: 1 replays, 4 tokens, 75.0% padding, 0 eager items",
            "mm_encoder_graphs so far: 1 replays, 24 tokens, 33.3% padding, 1 eager items",
        ][:lines]
    )
