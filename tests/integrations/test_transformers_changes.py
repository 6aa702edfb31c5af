"""A changed or moved tower gives what its stock twin gives, and never an old result."""

import functools
import gc
import sys
import weakref

import accelerate as hf_accelerate
import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, SequentialHook, add_hook_to_module
from torch.nn.utils import prune

from mm_encoder_graphs import CaptureConfig, accelerate
from mm_encoder_graphs.integrations.transformers.model_encoder import (
    SETTLED_CALLS,
    WASTED_CAPTURES,
)
from tests.support.accelerated import (
    assert_replays_like,
    assert_same_output,
    assert_takes_stock_path_like,
    logits,
    our_warnings,
    tower_arguments,
)
from tests.support.models import tiny_model


def tie(visual):
    visual.blocks[1].attn.qkv.weight = visual.blocks[0].attn.qkv.weight


def share_block(visual):
    visual.blocks[1] = visual.blocks[0]


def scale_frequencies(visual):
    (frequencies,) = (b for name, b in visual.named_buffers() if name.endswith(".inv_freq"))
    frequencies.mul_(0.5)


def replace_frequencies(visual):
    (rotary,) = (module for module in visual.children() if hasattr(module, "inv_freq"))
    rotary.inv_freq = rotary.inv_freq * 2


def swap_tensors(visual):
    torch.utils.swap_tensors(visual.blocks[0].attn.proj.weight, visual.blocks[1].attn.proj.weight)


def free_and_refill(visual):
    weight = visual.blocks[0].attn.proj.weight
    values = weight.detach() * 2
    weight.untyped_storage().resize_(0)
    weight.data = values.clone()


def prune_for_good(visual):
    prune.l1_unstructured(visual.blocks[0].attn.proj, "weight", 0.5)
    prune.remove(visual.blocks[0].attn.proj, "weight")


@pytest.mark.parametrize(
    "change",
    [
        tie,
        share_block,
        scale_frequencies,
        replace_frequencies,
        swap_tensors,
        free_and_refill,
        prune_for_good,
    ],
)
def test_a_change_of_tensors_is_replayed(twins, change):
    model, encoder, stock = twins("qwen2_5_vl")
    before = logits(model)
    for each in (model, stock):
        change(each.model.visual)
    assert not torch.allclose(logits(stock), before, rtol=0, atol=2e-4)
    assert_replays_like(model, encoder, stock)


def test_a_storage_that_is_freed_while_its_address_is_reused_is_seen(speed_up, device):
    model, stock = tiny_model("qwen2_vl").to(device), tiny_model("qwen2_vl")
    bias = model.model.visual.merger.ln_q.bias
    memory = bias.detach()
    bias.data = torch.from_dlpack(memory)
    encoder = speed_up(model)
    graphs = encoder.engine.graphs
    # An allocator cannot be made to reuse an address, so a second storage is put on the memory.
    bias.data = torch.from_dlpack(memory)
    assert_replays_like(model, encoder, stock)
    assert encoder.engine.graphs is not graphs


def test_a_parameter_that_is_viewed_as_another_dtype_is_seen(twins):
    model, encoder, _ = twins("qwen2_vl")
    visual, arguments = model.bfloat16().model.visual, tower_arguments(model)
    with torch.no_grad():
        assert visual(*arguments).pooler_output.dtype == torch.bfloat16
    visual.merger.ln_q.bias.data = visual.merger.ln_q.bias.data.view(torch.float16)
    with pytest.raises(RuntimeError, match="not in one dtype"):
        encoder(*arguments)


def setting(path, value):
    owner, _, name = path.rpartition(".")
    return lambda visual: setattr(visual.get_submodule(owner), name, value)


def rotary_scaling(visual):
    (rotary,) = (module for module in visual.children() if hasattr(module, "inv_freq"))
    rotary.attention_scaling = 2.0


def dropout(visual):
    visual.set_attn_implementation("eager")  # on CUDA, SDPA makes NaN of this dropout
    visual.train().blocks[0].attn.attention_dropout = 1.0


def wrap_block(visual):
    inner = visual.blocks[0].forward
    visual.blocks[0].forward = functools.wraps(inner)(lambda *a, **k: 2 * inner(*a, **k))


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


class Halved(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


UNFOLLOWED = {
    "norm1.eps is 1.0": ("qwen2_vl", setting("blocks.0.norm1.eps", 1.0)),
    "variance_epsilon": ("qwen2_5_vl", setting("merger.ln_q.variance_epsilon", 1.0)),
    "attn.scaling": ("qwen2_vl", setting("blocks.1.attn.scaling", 0.01)),
    "window_size": ("qwen2_5_vl", setting("window_size", 56)),
    "fullatt_block_indexes": ("qwen2_5_vl", lambda v: v.fullatt_block_indexes.append(0)),
    "indexes is (0, 1)": ("qwen2_5_vl", setting("fullatt_block_indexes", torch.arange(2))),
    "Halved": ("qwen2_vl", lambda v: setattr(v.blocks[0].attn.proj, "__class__", Halved)),
    "deepstack_visual_indexes": ("qwen3_vl", lambda v: v.deepstack_visual_indexes.reverse()),
    "align_corners": ("qwen3_vl", setting("interpolation_align_corners", False)),
    "max_norm": ("qwen3_vl", setting("pos_embed.max_norm", 0.1)),
    "act_fn.act is": ("qwen3_vl", setting("blocks.0.mlp.act_fn.act", torch.relu)),
    "attention_scaling": ("qwen2_vl", rotary_scaling),
    "attention_dropout": ("qwen2_vl", dropout),
    "activation.ReLU": ("qwen2_5_vl", setting("blocks.0.mlp.act_fn", torch.nn.ReLU())),
    "has been removed": ("qwen2_vl", lambda v: v.blocks.pop(1)),
    "blocks.2 is a": ("qwen2_vl", lambda v: v.blocks.append(v.blocks[0])),
    "proj.bias is not": ("qwen2_vl", setting("blocks.0.attn.proj.bias", None)),
    "blocks.0 has a hook": ("qwen2_vl", wrap_block),
    "merger has a hook": (
        "qwen2_vl",
        lambda v: add_hook_to_module(v.merger, SequentialHook(Doubling())),
    ),
    "mlp has a hook": (
        "qwen2_vl",
        lambda v: v.blocks[0].mlp.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    ),
    "qkv has a hook": (
        "qwen2_vl",
        lambda v: prune.l1_unstructured(v.blocks[0].attn.qkv, "weight", 0.5),
    ),
    "ParametrizedLinear": (
        "qwen2_vl",
        lambda v: torch.nn.utils.parametrize.register_parametrization(
            v.blocks[0].attn.qkv, "weight", torch.nn.ReLU()
        ),
    ),
    "the tower runs code": (
        "qwen2_5_vl",
        setting("permute_input_for_window_attn", functools.partial(lambda rows, *_, **__: rows)),
    ),
}


@pytest.mark.parametrize("cause", UNFOLLOWED)
def test_a_change_that_no_graph_follows_takes_the_stock_path(twins, cause, caplog):
    model_type, change = UNFOLLOWED[cause]
    model, encoder, stock = twins(model_type)
    before = logits(model)
    for each in (model, stock):
        change(each.model.visual)
    assert_takes_stock_path_like(model, encoder, stock)
    assert not torch.allclose(logits(stock), before, rtol=0, atol=2e-4)
    assert [cause in line for line in our_warnings(caplog)] == [True]


@torch.no_grad()
def test_a_config_value_that_the_tower_reads_at_each_call_is_watched(twins):
    model, encoder, stock = twins("qwen3_vl")
    arguments, towers = tower_arguments(model), (model.model.visual, stock.model.visual)
    before = towers[0](*arguments).pooler_output
    for tower in towers:
        tower.config.spatial_merge_size = 1
    ours, theirs = (tower(*arguments) for tower in towers)
    assert not torch.allclose(theirs.pooler_output, before, rtol=0, atol=2e-4)
    assert_same_output(ours, theirs)
    assert encoder.stats().stock_calls == 1


def test_a_setting_changed_before_accelerate_is_seen_and_can_be_put_back(speed_up, device):
    model, stock = tiny_model("qwen2_vl"), tiny_model("qwen2_vl").to(device)
    model.model.visual.merger.ln_q.eps = stock.model.visual.merger.ln_q.eps = 1.0
    encoder = speed_up(model)
    assert_takes_stock_path_like(model, encoder, stock)
    model.model.visual.merger.ln_q.eps = stock.model.visual.merger.ln_q.eps = 1e-6
    assert_replays_like(model, encoder, stock)


@pytest.mark.parametrize(
    "what", ["block", "tower", "call", "function", "helper", "attention", "all modules"]
)
def test_code_that_is_replaced_for_all_models_is_run(twins, what, monkeypatch, request):
    model, encoder, stock = twins("qwen2_vl")
    visual, before = model.model.visual, logits(model)
    graphs = encoder.engine.graphs

    def doubled(function):
        @functools.wraps(function)
        def wrapper(owner, x, *args, **kwargs):
            return function(owner, 2 * x, *args, **kwargs)

        return wrapper

    undo, modeling = monkeypatch.undo, sys.modules[type(visual).__module__]
    if what in ("block", "tower"):
        patched = type(visual.blocks[0] if what == "block" else visual)
        monkeypatch.setattr(patched, "forward", doubled(patched.forward))
    elif what == "call":
        monkeypatch.setattr(type(visual.blocks[0]), "__call__", doubled(torch.nn.Module.__call__))
    elif what == "function":
        name = "apply_rotary_pos_emb_vision"
        monkeypatch.setattr(modeling, name, functools.partial(doubled(getattr(modeling, name))))
    elif what == "helper":
        monkeypatch.setattr(modeling, "rotate_half", lambda x: x)
    elif what == "attention":
        functions = transformers.AttentionInterface._global_mapping
        monkeypatch.setitem(functions, "sdpa", doubled(functions["sdpa"]))
    else:
        undo = torch.nn.modules.module.register_module_forward_hook(
            lambda module, args, out: 2 * out if type(module) is type(visual.merger) else None
        ).remove
        request.addfinalizer(undo)
    assert not torch.allclose(logits(stock), before, rtol=0, atol=2e-4)
    assert_takes_stock_path_like(model, encoder, stock)
    undo()
    assert_replays_like(model, encoder, stock)
    assert encoder.engine.graphs is graphs


def test_a_switch_to_a_custom_attention_function_is_seen(twins, monkeypatch, caplog):
    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, "own", lambda *call, **named: functions["sdpa"](*call, **named))
    model, encoder, stock = twins("qwen2_vl")
    assert_replays_like(model, encoder, stock)
    for each in (model, stock):
        each.model.visual.config._attn_implementation = "own"
    assert_takes_stock_path_like(model, encoder, stock)
    assert "attention function 'own'" in caplog.text


def test_changes_that_alter_no_result_keep_the_graphs(twins, device):
    model, encoder, stock = twins("qwen3_vl")
    graphs = encoder.engine.graphs
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.set_attn_implementation("eager")
    model.train().requires_grad_(False).to(device).float().tie_weights()
    model.model.visual.note = torch.ones(3)
    assert_replays_like(model, encoder, stock)
    assert encoder.engine.graphs is graphs


def test_hooks_on_the_tower_itself_run_around_a_replay(twins):
    def double(module, args, output):
        output.pooler_output *= 2

    model, encoder, stock = twins("qwen2_vl")
    for each in (model, stock):
        each.model.visual.register_forward_pre_hook(lambda _, args: (args[0].flip(0),))
        each.model.visual.register_forward_hook(double)
    assert_replays_like(model, encoder, stock)


@pytest.mark.parametrize("move", [torch.bfloat16, torch.float64, "meta"], ids=str)
def test_a_move_frees_the_old_weights_and_graphs_at_once(twins, move):
    model, encoder, _ = twins("qwen2_vl")
    storage = weakref.ref(model.model.visual.blocks[0].attn.qkv.weight.untyped_storage())
    assert storage() is not None
    model.to(move)
    assert storage() is None
    assert encoder.stats().graphs == 0


@pytest.mark.parametrize("keep_closed_encoder", [False, True])
def test_a_model_that_is_dropped_is_freed(target, keep_closed_encoder):
    model = tiny_model("qwen2_vl").to(target[0])
    encoder = accelerate(model, CaptureConfig(token_budgets=[16], recorder=target[1]))
    if keep_closed_encoder:
        encoder.close()
    else:
        del encoder
    tower = weakref.ref(model.model.visual)
    del model
    gc.collect()
    assert tower() is None


@torch.no_grad()
def test_weights_that_move_before_every_call_are_not_captured_every_time(twins, caplog):
    model, encoder, stock = twins("qwen2_vl")
    visual, arguments = model.model.visual, tower_arguments(model)
    for _ in range(WASTED_CAPTURES + 2):
        assert_same_output(visual(*arguments), stock.model.visual(*arguments))
        model.double().float()
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (WASTED_CAPTURES, 2)
    assert caplog.text.count("move every few calls") == 1

    for _ in range(SETTLED_CALLS):
        visual(*arguments)
    assert encoder.stats().replays == WASTED_CAPTURES + 1
    assert_replays_like(model.double().float(), encoder, stock)


def test_a_capture_that_fails_after_a_move_is_tried_once(twins, monkeypatch, caplog):
    model, encoder, stock = twins("qwen2_vl")
    attempts = []

    def run_out_of_memory(*arguments):
        attempts.append(arguments)
        raise torch.OutOfMemoryError("out of memory while capturing")

    with monkeypatch.context() as patch:
        patch.setattr("mm_encoder_graphs.engine.engine.select_kernels", run_out_of_memory)
        assert_takes_stock_path_like(model.double().float(), encoder, stock)
    assert len(attempts) == caplog.text.count("out of memory") == 1
    assert_replays_like(model.double().float(), encoder, stock)


@pytest.mark.parametrize("offload_first", [True, False])
def test_an_offloaded_tower_takes_the_stock_path(speed_up, device, offload_first, caplog):
    model, stock = tiny_model("qwen2_vl"), tiny_model("qwen2_vl").to(device)
    encoder = None if offload_first else speed_up(model)
    hf_accelerate.cpu_offload(model.model.visual, torch.device(device))
    encoder = encoder or speed_up(model, move=False)
    arguments = tower_arguments(stock)
    with torch.no_grad():
        assert_same_output(model.model.visual(*arguments), stock.model.visual(*arguments))
    assert (encoder.stats().graphs, encoder.stats().stock_calls) == (0, 1)
    assert caplog.text.count("offloaded") == 1


def test_an_offloaded_tower_may_be_given_options_for_a_gpu():
    model = tiny_model("qwen2_vl")
    hf_accelerate.cpu_offload(model.model.visual, torch.device("cpu"))
    with accelerate(model, CaptureConfig(recorder="cuda")) as encoder:
        assert encoder.budgets == []
    with pytest.raises(ValueError, match="kernels must be"):
        accelerate(model, kernels="fast")


def test_a_pre_hook_for_all_modules_is_called(twins):
    model, encoder, stock = twins("qwen2_vl")
    before, embed = logits(model), type(model.model.visual.patch_embed)
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: -args[0] if type(module) is embed else None
    ):
        assert not torch.allclose(logits(stock), before, rtol=0, atol=2e-4)
        assert_takes_stock_path_like(model, encoder, stock)
