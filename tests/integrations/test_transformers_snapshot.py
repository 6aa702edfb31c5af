"""The quick comparison before each call misses no change, and is the one that usually runs."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from mm_encoder_graphs.integrations.transformers import snapshot as snapshot_module
from mm_encoder_graphs.integrations.transformers.snapshot import Snapshot
from tests.support.accelerated import assert_replays_like, tower_arguments
from tests.support.models import stock_tower

MODES = {
    "gradients": nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
}


@pytest.fixture
def visual():
    return copy.deepcopy(stock_tower("qwen2_vl")).requires_grad_(False)


def settled_snapshot(visual):
    """The first comparison reads every signature, and only later ones are quick."""
    snapshot = Snapshot(list(visual.modules()), visual)
    assert snapshot.tensors_if_current()
    assert snapshot.tensors_if_current()
    return snapshot


def new_data(view):
    return lambda layer: setattr(layer.weight, "data", view(layer.weight.data))


def new_weight(view):
    return lambda layer: setattr(layer, "weight", nn.Parameter(view(layer.weight.data), False))


def equal_copy(name):
    return lambda layer: vars(layer).update({name: copy.copy(vars(layer)[name])})


class Subclass(nn.Parameter):
    pass


# Most of these change one fact and leave all the others.
CHANGES = {
    "dtype": new_data(lambda x: x.view(torch.int32)),
    "shape": new_data(lambda x: x[:-1]),
    "rank": new_data(lambda x: x[None]),
    "strides": new_data(lambda x: x.T),
    "storage": new_data(torch.from_dlpack),
    "address": lambda layer: layer.weight.untyped_storage().resize_(2 * layer.weight.nbytes),
    "tensor's class": lambda layer: setattr(layer.weight, "__class__", Subclass),
    "sparse": new_weight(torch.Tensor.to_sparse_csr),
    "nested": new_weight(torch.nested.as_nested_tensor),
    "first buffer": lambda layer: layer.register_buffer("scale", torch.ones(1)),
    "first child": lambda layer: layer.add_module("child", nn.Identity()),
    "first hook": lambda layer: layer.register_forward_hook(print),
    "new attribute": lambda layer: setattr(layer, "scale", None),
    "equal parameters": equal_copy("_parameters"),
    "equal hooks": equal_copy("_forward_hooks"),
    "equal tensor": lambda layer: setattr(layer, "in_features", torch.tensor(layer.in_features)),
}


@pytest.mark.filterwarnings("ignore")  # torch warns that sparse and nested tensors are new
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_at_once_and_from_then_on(visual, change, mode):
    with MODES[mode]():
        snapshot = settled_snapshot(visual)
    CHANGES[change](visual.blocks[1].attn.proj)
    with MODES[mode]():
        assert [snapshot.tensors_if_current() for _ in range(2)] == [None, None]


def test_a_shift_within_one_storage_is_seen(visual):
    bias = visual.merger.ln_q.bias
    memory = torch.zeros(len(bias) + 1)
    bias.data = memory[:-1]
    snapshot = settled_snapshot(visual)
    bias.data = memory[1:]
    assert snapshot.tensors_if_current() is None


@pytest.mark.parametrize("end", [0, -1])
def test_the_comparison_reaches_both_ends(end):
    objects = [object() for _ in range(3)]
    kept = tuple(objects)
    assert snapshot_module._ids(tuple(objects)) == snapshot_module._ids(kept)
    objects[end] = object()
    assert snapshot_module._ids(tuple(objects)) != snapshot_module._ids(kept)


def test_signatures_are_read_only_once_in_each_mode(visual, monkeypatch):
    snapshot, reads, read = settled_snapshot(visual), [], snapshot_module.storage_signatures
    monkeypatch.setattr(snapshot_module, "storage_signatures", lambda x: reads.append(1) or read(x))
    for mode in MODES.values():
        with mode():
            assert snapshot.tensors_if_current()
            reads.clear()
            assert snapshot.tensors_if_current()
            assert not reads


def test_changes_are_seen_without_torchs_guard(visual, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    snapshot = settled_snapshot(visual)
    CHANGES["strides"](visual.blocks[1].attn.proj)
    assert snapshot.tensors_if_current() is None


def test_attributes_that_the_collector_does_not_list_are_watched(visual, monkeypatch):
    norm, listed = visual.merger.ln_q, gc.get_referents
    monkeypatch.setattr(
        gc, "get_referents", lambda *all_: listed(*(x for x in all_ if x is not vars(norm)))
    )
    snapshot = settled_snapshot(visual)
    norm.eps = 1.0
    assert snapshot.tensors_if_current() is None


def test_a_replaced_parameter_is_freed(visual):
    snapshot, layer = settled_snapshot(visual), visual.blocks[1].attn.proj
    storage = weakref.ref(layer.weight.untyped_storage())
    new_weight(torch.clone)(layer)
    assert storage() is None
    assert snapshot.tensors_if_current() is None


def test_the_last_parameter_of_a_tower_with_tied_weights_gets_its_gradient(twins):
    model, encoder, stock = twins("qwen2_vl")
    for each in (model, stock):
        blocks = each.requires_grad_(False).model.visual.blocks
        blocks[1].attn.qkv.weight = blocks[0].attn.qkv.weight
    assert_replays_like(model, encoder, stock)
    visual, arguments = model.model.visual, tower_arguments(model)
    assert not visual(*arguments).pooler_output.requires_grad
    visual.merger.mlp[-1].bias.requires_grad_()
    assert visual(*arguments).pooler_output.requires_grad
    assert encoder.stats().stock_calls == 1


def test_a_gradient_hook_that_is_removed_is_forgotten(twins):
    model, _, _ = twins("qwen2_vl", strict=True)
    visual, arguments = model.requires_grad_(False).model.visual, tower_arguments(model)
    model.enable_input_require_grads()
    assert visual(*arguments).pooler_output.requires_grad
    with torch.no_grad():
        assert not visual(*arguments).pooler_output.requires_grad
    model.disable_input_require_grads()
    assert not visual(*arguments).pooler_output.requires_grad
