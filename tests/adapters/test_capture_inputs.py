from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.checkpoint.geometries import GEOMETRIES
from mm_encoder_graphs.engine.graphs import graph_size
from tests.support.models import (
    FAMILIES,
)

_published = cache(lambda name: adapter_for(*GEOMETRIES[name]))


@pytest.mark.parametrize("model_type", FAMILIES)
@given(budget=st.integers(1, 20000), items=st.integers(1, 600))
def test_capacity_is_never_below_the_budget(model_type, budget, items):
    adapter = adapter_for(model_type, {})
    pixels, grid, capacity = adapter.prepare_capture_inputs(budget, items)
    assert budget <= capacity < budget + items
    assert pixels.shape == (4 * capacity, *adapter.spec.patch_shape)
    assert grid.prod(1).tolist() == [4 * capacity // items] * items


@pytest.mark.parametrize(("budget", "items", "capacity"), [(324, 8, 328), (64, 128, 128)])
def test_capacities(budget, items, capacity):
    dummy = adapter_for("qwen3_vl", {}).prepare_capture_inputs(budget, items)
    assert dummy.token_capacity == capacity


@pytest.mark.parametrize(("budget", "items", "name"), [(0, 1, "token_budget"), (1, 0, "max_items")])
def test_a_budget_or_item_count_of_zero_is_refused(budget, items, name):
    with pytest.raises(ValueError, match=name):
        adapter_for("qwen2_vl", {}).prepare_capture_inputs(budget, items)


@pytest.mark.parametrize(
    "name", {model_type: name for name, (model_type, _) in GEOMETRIES.items()}.values()
)
@given(budget=st.integers(1, 20000), items=st.integers(1, 100))
@settings(max_examples=25)
def test_every_family_rounds_up_by_less_than_a_frame_for_each_item(name, budget, items):
    adapter = _published(name)
    pixels, grid, capacity = adapter.prepare_capture_inputs(budget, items)
    assert budget <= capacity < budget + items * adapter.spec.tokens(adapter.spec.smallest_frame)
    assert capacity == sum(map(adapter.spec.tokens, grid.tolist()))
    assert pixels.shape == (grid.prod(1).sum(), *adapter.spec.patch_shape)


def test_the_engine_refuses_an_adapter_that_rounds_down(monkeypatch):
    adapter = adapter_for("qwen2_vl", {})
    rounded_up = adapter.prepare_capture_inputs
    monkeypatch.setattr(adapter, "prepare_capture_inputs", lambda b, n: rounded_up(b // n * n, n))
    with pytest.raises(ValueError, match=r"made 80 tokens .* for a budget of 81"):
        graph_size(adapter, 81, 8)


@pytest.mark.parametrize(
    ("budget", "items", "name"),
    [(10**9, 1, "token_budget"), (1, 10**9, "max_items"), (2**22, 3, "rounded up by max_items")],
)
def test_a_budget_or_item_count_over_the_limit_is_refused(budget, items, name):
    with pytest.raises(ValueError, match=f"{name}.* limit of 4,194,304"):
        adapter_for("qwen2_vl", {}).prepare_capture_inputs(budget, items)


def test_the_largest_dummy_takes_the_memory_of_one_patch_and_one_grid():
    adapter = adapter_for("qwen2_vl", {})
    pixels, grid, _ = adapter.prepare_capture_inputs(2**22, 2**22)
    assert pixels.untyped_storage().nbytes() == 4 * adapter.spec.patch_features
    assert grid.untyped_storage().nbytes() == 3 * 8
