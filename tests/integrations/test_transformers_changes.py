"""Whatever is done to an accelerated model gives what it gives on a stock twin."""

import copy
import functools
import gc
import inspect
import io
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate as hf_accelerate
import peft
import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from safetensors.torch import load_file, save_file, save_model
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode
from transformers import vision_utils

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
    prompt,
    tower_arguments,
)
from tests.support.models import FAMILIES, engine_of, tiny_model

SAVERS = {
    "accelerator": lambda model, to: hf_accelerate.Accelerator(cpu=True).save_model(model, to),
    "save_pretrained": lambda model, to: model.save_pretrained(to),
    "save_model": lambda model, to: save_model(model, to / "model.safetensors"),
    "save_file": lambda model, to: save_file(model.state_dict(), to / "model.safetensors"),
}


@pytest.mark.usefixtures("_own_accelerator_state")
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_every_saver_writes_the_stock_models_files(twins, model_type, tmp_path):
    model, _, stock = twins(model_type)
    for name, save in SAVERS.items():
        ours, theirs = folders = tmp_path / name / "ours", tmp_path / name / "theirs"
        for each, folder in zip((model, stock), folders, strict=True):
            folder.mkdir(parents=True)
            save(each, folder)
        assert len(load_file(ours / "model.safetensors")) == len(stock.state_dict())
        for file in theirs.iterdir():
            assert (ours / file.name).read_bytes() == file.read_bytes(), (name, file.name)


def test_a_pickle_holds_nothing_of_ours(twins):
    model, encoder, stock = twins("qwen3_vl")
    torch.save(model, buffer := io.BytesIO())
    assert b"mm_encoder_graphs" not in buffer.getvalue()
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert vars(loaded.model.visual).keys() == vars(stock.model.visual).keys()
    assert torch.equal(logits(loaded), logits(stock))
    assert encoder.stats().replays == 0


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda tower: tower._replicate_for_data_parallel()]
)
def test_a_duplicate_of_the_tower_is_a_stock_one(twins, duplicate):
    model, _, stock = twins("qwen2_vl")
    ours, theirs = duplicate(model.model.visual), duplicate(stock.model.visual)
    assert vars(ours).keys() == vars(theirs).keys()
    assert ours.forward.__self__ is ours


def test_data_parallel_counts_as_the_stock_path(twins, caplog):
    model, encoder, _ = twins("qwen2_vl")
    model.model.visual._replicate_for_data_parallel()
    assert encoder.stats().stock_calls == caplog.text.count("DataParallel") == 1


def test_a_copy_can_be_accelerated_in_its_turn(twins, speed_up):
    model, first, stock = twins("qwen2_vl")
    twin = copy.deepcopy(model)
    assert_replays_like(twin, speed_up(twin), stock)
    assert_replays_like(model, first, stock)


def test_forward_keeps_its_name_and_signature(twins):
    model, _, stock = twins("qwen2_vl")
    ours, theirs = model.model.visual.forward, stock.model.visual.forward
    assert (ours.__name__, inspect.signature(ours)) == (theirs.__name__, inspect.signature(theirs))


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
        *(tie, share_block, scale_frequencies, replace_frequencies),
        *(swap_tensors, free_and_refill, prune_for_good),
    ],
)
def test_a_change_of_tensors_is_replayed(twins, change):
    model, encoder, stock = twins("qwen2_5_vl")
    before = logits(model)
    for each in (model, stock):
        change(each.model.visual)
    assert not torch.allclose(logits(stock), before, rtol=0, atol=2e-4)
    assert_replays_like(model, encoder, stock)


def test_a_lent_storage_that_is_freed_while_its_address_is_reused_is_seen(twins):
    model, encoder, stock = twins("qwen2_vl")
    # The parameter looks as it did, but what the runtime was lent now lies elsewhere.
    encoder.runtime.weights["merger.ln_q.bias"].set_()
    engine = engine_of(encoder)
    assert_replays_like(model, encoder, stock)
    assert engine_of(encoder) is not engine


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
    "merger has a hook": ("qwen2_vl", lambda v: add_hook_to_module(v.merger, Doubling())),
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
    engine = engine_of(encoder)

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
    assert engine_of(encoder) is engine


def test_changes_that_alter_no_result_keep_the_graphs(twins, device):
    model, encoder, stock = twins("qwen3_vl")
    engine = engine_of(encoder)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.set_attn_implementation("eager")
    model.train().requires_grad_(False).to(device).float().tie_weights()
    model.model.visual.note = torch.ones(3)
    assert_replays_like(model, encoder, stock)
    assert engine_of(encoder) is engine


def test_hooks_on_the_tower_itself_run_around_a_replay(twins):
    def double(module, args, output):
        output.pooler_output *= 2

    model, encoder, stock = twins("qwen2_vl")
    for each in (model, stock):
        each.model.visual.register_forward_pre_hook(lambda _, args: (args[0].flip(0),))
        each.model.visual.register_forward_hook(double)
    assert_replays_like(model, encoder, stock)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_training_with_a_frozen_tower_replays(twins, model_type):
    model, encoder, stock = twins(model_type)
    for each in (model, stock):
        each.train().model.visual.requires_grad_(False)
        each.gradient_checkpointing_enable()
        optimiser, inputs = torch.optim.SGD(each.parameters(), lr=0.1), prompt(each)
        for _ in range(2):
            optimiser.zero_grad()
            each(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
            optimiser.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=2e-5)
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (4, 0)

    for each in (model, stock):
        each.model.visual.merger.requires_grad_(True)
        each(**prompt(each), use_cache=False).logits.square().mean().backward()
    ours, theirs = ([p.grad for p in m.model.visual.merger.parameters()] for m in (model, stock))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (4, 2)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_frozen_towers_outputs_require_grad_where_the_stock_ones_do(twins, model_type):
    model, encoder, stock = twins(model_type, strict=True)
    for is_enabled in (False, True):
        flags = []
        for each in (model, stock):
            each.requires_grad_(False)
            if is_enabled:
                each.enable_input_require_grads()
            out = each.model.visual(*tower_arguments(each))
            flags.append([x.requires_grad for x in torch.utils._pytree.tree_leaves(out)])
        assert flags[0] == flags[1]
    assert encoder.stats().replays == 2


@pytest.fixture
def _own_accelerator_state():
    """It is global, and holds the device of whichever test made it."""
    yield
    hf_accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.usefixtures("_own_accelerator_state")
def test_trainer_predicts_with_hidden_states(twins, device, tmp_path):
    model, _, stock = twins("qwen2_vl")
    batch = {name: x.cpu() for name, x in prompt(model).items()} | {"output_hidden_states": True}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=device == "cpu", report_to=[])
    ours, theirs = (
        transformers.Trainer(each, arguments, data_collator=lambda _: batch)
        .predict([{}], ignore_keys=["past_key_values", "cache", "rope_deltas"])
        .predictions
        for each in (model, stock)
    )
    assert_same_output(ours, theirs)


@pytest.mark.usefixtures("_own_accelerator_state")
def test_trainer_with_lora_on_the_language_model_replays(twins, device, tmp_path):
    model, encoder, stock = twins("qwen2_5_vl")
    for each in (model, stock):
        torch.manual_seed(3)
        wrapped = peft.get_peft_model(each, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        inputs = {name: value.cpu() for name, value in prompt(each).items()}
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            learning_rate=0.1,
            optim="sgd",
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to=[],
        )
        batch = inputs | {"labels": inputs["input_ids"]}
        transformers.Trainer(
            wrapped, arguments, data_collator=lambda _, batch=batch: batch, train_dataset=[{}]
        ).train()
        wrapped.merge_and_unload().eval()
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (4, 0)
    assert not torch.allclose(logits(stock).cpu(), logits(tiny_model("qwen2_5_vl")), atol=2e-4)
    assert_replays_like(model, encoder, stock)


def test_outputs_can_be_changed_in_place_under_autograd(twins):
    model, _, stock = twins("qwen3_vl")
    gradients = []
    for each in (model, stock):
        out = each.requires_grad_(False).model.visual(*tower_arguments(each))
        scale = torch.ones(1, device=each.device, requires_grad=True)
        loss = (out.pooler_output * scale).sum() + out.deepstack_features[0].mul_(scale).sum()
        gradients.append(torch.autograd.grad(loss, scale))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)


@pytest.mark.parametrize("what", ["model", "tower", "forward"])
def test_a_compiled_model_replays(twins, what):
    model, encoder, stock = twins("qwen2_vl")
    inner = model.model
    if what == "model":
        model = torch.compile(model, backend="eager")
    elif what == "tower":
        inner.visual = torch.compile(inner.visual, backend="eager")
    else:
        inner.visual.forward = torch.compile(inner.visual.forward, backend="eager")
    assert_replays_like(model, encoder, stock)
    assert_same_output(logits(model, output_hidden_states=True), logits(stock))
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (2, 2)
    torch.compiler.reset()


@pytest.mark.parametrize("how", ["export", "fullgraph"])
def test_a_tower_with_a_ready_layout_is_traced_whole(twins, how):
    model, encoder, stock = twins("qwen2_vl")
    visual, (pixels, grid) = model.model.visual, tower_arguments(model)
    layout = {
        "position_ids": vision_utils.get_vision_position_ids(grid, 2),
        "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid),
    }
    if how == "export":
        traced = torch.export.export(visual, (pixels, grid), dict(layout)).module()
    else:
        traced = torch.compile(visual, fullgraph=True, backend="eager")
    other = pixels.flip(0)
    assert_same_output(traced(other, grid, **layout)[1], stock.model.visual(other, grid)[1])
    assert_replays_like(model, encoder, stock)
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore")  # tracing and vmap have much to say of transformers' code
@pytest.mark.parametrize(
    "how", ["jit.trace", "jvp", "dual", "vmap", "functional_call", "mode", "flops"]
)
def test_transforms_see_the_real_modules(twins, how):
    model, encoder, stock = twins("qwen2_vl")
    pixels, grid = tower_arguments(model)

    def transformed(visual):
        def run(x):
            return visual(x, grid).pooler_output

        if how == "jit.trace":
            return torch.jit.trace(run, pixels, check_trace=False)(pixels.flip(0))
        if how == "jvp":
            return torch.func.jvp(run, (pixels,), (pixels.flip(0),))
        if how == "dual":
            with torch.autograd.forward_ad.dual_level():
                dual = torch.autograd.forward_ad.make_dual(pixels, pixels.flip(0))
                return torch.autograd.forward_ad.unpack_dual(run(dual)).tangent
        if how == "vmap":
            return torch.vmap(run)(torch.stack([pixels, pixels.flip(0)]))
        if how == "functional_call":
            halved = {name: weight / 2 for name, weight in visual.named_parameters()}
            return torch.func.functional_call(visual, halved, (pixels, grid)).pooler_output
        if how == "mode":
            with torch.overrides.BaseTorchFunctionMode():
                return run(pixels)
        with FlopCounterMode(display=False) as counter:
            run(pixels)
        return counter.get_total_flops()

    for each in (model, stock):
        each.requires_grad_(False).set_attn_implementation("eager")
    torch.testing.assert_close(transformed(model.model.visual), transformed(stock.model.visual))
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (0, 1)
    assert_replays_like(model, encoder, stock)


@torch.no_grad()
def test_autocast_replays_only_in_the_towers_own_dtype(twins, device):
    model, encoder, stock = twins("qwen2_vl")
    with torch.autocast(device, torch.bfloat16):
        assert_takes_stock_path_like(model, encoder, stock)
        ours, theirs = (m.bfloat16().model.visual(*tower_arguments(m)) for m in (model, stock))
    assert [x.dtype for x in ours.values()] == [x.dtype for x in theirs.values()]
    assert encoder.stats().replays == 1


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
        patch.setattr("mm_encoder_graphs.runtime.runtime.start_engine", run_out_of_memory)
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


def test_close_lets_calls_in_other_threads_finish(twins):
    model, encoder, stock = twins("qwen2_vl", strict=True)
    wanted, busy, closed = logits(stock), threading.Barrier(5), threading.Event()

    def call_until_closed():
        results = [logits(model)]
        busy.wait(60)
        while not closed.is_set():
            results.append(logits(model))
        return [*results, logits(model)]

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(call_until_closed) for _ in range(4)]
        busy.wait(60)
        try:
            encoder.close()
        finally:
            closed.set()
    for result in (result for future in futures for result in future.result()):
        torch.testing.assert_close(result, wanted, rtol=0, atol=2e-5)


def test_a_call_that_meets_a_closed_encoder_runs_the_stock_tower(twins):
    model, encoder, stock = twins("qwen2_vl")
    encoder.close()
    assert encoder.replay(tower_arguments(model), {}) is None
    assert torch.equal(logits(model), logits(stock))


def add_wrapper(model):
    inner = model.model.visual.forward

    @functools.wraps(inner)
    def wrapper(pixels, **options):
        return inner(pixels.flip(0), **options)

    model.model.visual.forward = wrapper
    return wrapper


def test_a_wrapper_added_after_ours_outlives_close_and_another_accelerate(twins, speed_up):
    model, first, stock = twins("qwen2_vl")
    wrapper, _ = add_wrapper(model), add_wrapper(stock)
    assert_replays_like(model, first, stock)
    second = speed_up(model)
    assert_replays_like(model, second, stock)
    second.close()
    assert model.model.visual.forward is wrapper
    assert torch.equal(logits(model), logits(stock))
    assert_replays_like(model, speed_up(model), stock)


def test_a_wrapper_added_before_ours_is_never_skipped(speed_up, device, caplog):
    model, stock = tiny_model("qwen2_vl"), tiny_model("qwen2_vl").to(device)
    wrapper, _ = add_wrapper(model), add_wrapper(stock)
    encoder = speed_up(model)
    assert_takes_stock_path_like(model, encoder, stock)
    assert caplog.text.count("wrapped before accelerate") == 1
    encoder.close()
    assert model.model.visual.forward is wrapper


@pytest.mark.parametrize("hook_first", [True, False])
def test_a_hook_of_the_accelerate_library_comes_and_goes(speed_up, device, hook_first):
    class Flipping(ModelHook):
        def pre_forward(self, module, pixels, **options):
            return (pixels.flip(0),), options

    model, stock = tiny_model("qwen2_vl"), tiny_model("qwen2_vl").to(device)
    encoder = None if hook_first else speed_up(model)
    for each in (model, stock):
        add_hook_to_module(each.model.visual, Flipping())
    encoder = encoder or speed_up(model)
    assert_replays_like(model, encoder, stock)

    twin, other = copy.deepcopy(model), tiny_model("qwen2_vl", seed=1).to(device)
    twin.load_state_dict(other.state_dict())
    add_hook_to_module(other.model.visual, Flipping())
    assert torch.equal(logits(twin), logits(other))

    for each in (model, stock):
        remove_hook_from_module(each.model.visual)
    assert_replays_like(model, encoder, stock)
    encoder.close()
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(stock))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": "fast"}, "kernels must be"),
        ({"capture": "latency.toml"}, "must be a CaptureConfig"),
        ({"processor": "Qwen/Qwen2-VL"}, "not a transformers image processor"),
    ],
)
def test_a_second_accelerate_that_fails_leaves_the_first(twins, options, message):
    model, encoder, stock = twins("qwen2_vl")
    with pytest.raises(ValueError, match=message):
        accelerate(model, **options)
    assert_replays_like(model, encoder, stock)


def test_a_second_capture_that_fails_leaves_the_first(twins, speed_up, monkeypatch):
    model, encoder, stock = twins("qwen2_vl")
    monkeypatch.setattr("mm_encoder_graphs.runtime.runtime.start_engine", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        speed_up(model)
    assert_replays_like(model, encoder, stock)


def test_close_leaves_no_trace(twins):
    model, encoder, stock = twins("qwen3_vl")
    logits(model)
    encoder.close()
    encoder.close()
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
