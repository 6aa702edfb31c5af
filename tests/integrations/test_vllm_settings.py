from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from types import SimpleNamespace

import pytest
from torch.distributed import FileStore, HashStore, ProcessGroup

from mm_encoder_graphs import CaptureConfig
from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.checkpoint.geometries import GEOMETRIES
from mm_encoder_graphs.integrations.vllm import settings
from mm_encoder_graphs.integrations.vllm.settings import capture_config, reason_of_any_rank


@dataclass
class Compilation:
    encoder_cudagraph_token_budgets: tuple = ()
    encoder_cudagraph_max_token_budget: int | None = 5120
    encoder_cudagraph_max_vision_items_per_batch: int = 0


def vllm_config(**given):
    return SimpleNamespace(
        compilation_config=Compilation(**{f"encoder_cudagraph_{k}": v for k, v in given.items()}),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=4000),
        model_config=SimpleNamespace(max_model_len=3000),
    )


FIXED = {"item_tokens": 256, "max_items": 4}


@pytest.mark.parametrize(
    ("profile", "given", "wanted"),
    [
        (None, {}, {"max_tokens": 5120}),
        (None, {"max_token_budget": 100}, {"max_tokens": 100}),
        (None, {"max_token_budget": None}, {"max_tokens": 3000}),
        (None, {"token_budgets": [9000, 8], "max_token_budget": 64}, {"token_budgets": [8, 9000]}),
        (None, {"max_vision_items_per_batch": 3}, {"max_tokens": 5120, "max_items": 3}),
        ({"max_tokens": 16384}, {}, {"max_tokens": 16384}),
        ({"max_tokens": 64}, {"token_budgets": [128]}, {"token_budgets": [128]}),
        (FIXED, {}, FIXED),
        (FIXED, {"max_vision_items_per_batch": 8}, FIXED | {"max_items": 8}),
        (FIXED, {"token_budgets": [64]}, {"token_budgets": [64], "max_items": 4}),
        (
            {"token_budgets": [999], "recorder": "tape"},
            {"max_token_budget": 64},
            {"max_tokens": 64, "recorder": "tape"},
        ),
    ],
)
def test_vllms_settings_override_the_profile(profile, given, wanted):
    profile = profile and CaptureConfig(**profile)
    assert capture_config(profile, vllm_config(**given)) == CaptureConfig(**wanted)


def test_a_bad_setting_of_vllms_is_named():
    with pytest.raises(ValueError, match=r"encoder_cudagraph settings .* not -1"):
        capture_config(None, vllm_config(max_vision_items_per_batch=-1))


@pytest.mark.parametrize("max_items", [0, 3, 2**21 - 1, 10**9])
def test_a_budget_that_comes_from_a_long_context_is_never_refused(max_items):
    config = vllm_config(max_token_budget=None, max_vision_items_per_batch=max_items)
    config.scheduler_config.max_num_batched_tokens = config.model_config.max_model_len = 10**7
    assert capture_config(None, config).max_tokens == 2**21


def test_a_typed_budget_over_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"encoder_cudagraph settings .* limit of 4,194,304"):
        capture_config(None, vllm_config(max_token_budget=10**9))


@pytest.mark.parametrize(("given", "largest"), [({}, 20 * 64), ({"max_token_budget": 4096}, 4096)])
def test_only_vllms_default_budget_is_scaled_to_a_tiles_patches(given, largest):
    spec = adapter_for(*GEOMETRIES["smolvlm-256m"]).spec
    assert capture_config(None, vllm_config(**given), takes_tiles=True).budgets(spec)[-1] == largest


@pytest.mark.parametrize(
    ("reasons", "wanted"),
    [
        (["", "", ""], ["", "", ""]),
        (["", "", "no"], ["on rank 2, no", "on rank 2, no", "no"]),
        (["a", "", "b"], ["a", "on rank 0, a", "b"]),
    ],
)
def test_one_ranks_reason_keeps_the_stock_tower_on_all(monkeypatch, reasons, wanted):
    monkeypatch.setattr(settings, "_MODEL_NUMBERS", repeat(0))  # each process has its own count
    store = HashStore()
    groups = [ProcessGroup(store, rank, 3) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reason_of_any_rank, reasons, groups)) == wanted


def test_a_rank_without_the_plug_in_stops_a_start_up_that_needs_it(monkeypatch, tmp_path):
    monkeypatch.setattr(settings, "RANK_SECONDS", 0.01)
    group = ProcessGroup(FileStore(str(tmp_path / "store")), 0, 2)
    assert reason_of_any_rank("no", group) == "no"
    with pytest.raises(RuntimeError, match=r"rank 1 .* set MM_ENCODER_GRAPHS on every node"):
        reason_of_any_rank("", group)
