"""Training, compiling and tracing an accelerated model give what they give on a stock twin."""

import peft
import pytest
import torch
import transformers
from torch.jit._trace import trace  # torch 2.16 keeps the tracer, but no longer exports it
from torch.utils.flop_counter import FlopCounterMode
from transformers import vision_utils

from tests.support.accelerated import (
    assert_replays_like,
    assert_same_output,
    assert_takes_stock_path_like,
    logits,
    prompt,
    tower_arguments,
    with_exhaustive,
)
from tests.support.models import FAMILIES, tiny_model


@pytest.mark.parametrize("model_type", with_exhaustive(FAMILIES, "qwen3_vl"))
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


@pytest.mark.usefixtures("_own_accelerator_state")
def test_trainer_predicts_with_hidden_states(twins, device, tmp_path):
    model, encoder, stock = twins("qwen2_vl")
    batch = {name: x.cpu() for name, x in prompt(model).items()} | {"output_hidden_states": True}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=device == "cpu", report_to=[])
    ours, theirs = (
        transformers.Trainer(each, arguments, data_collator=lambda _: batch)
        .predict([{}], ignore_keys=["past_key_values", "cache", "rope_deltas"])
        .predictions
        for each in (model, stock)
    )
    assert_same_output(ours, theirs)
    assert encoder.stats().replays == 2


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
    model, encoder, stock = twins("qwen3_vl")
    gradients = []
    for each in (model, stock):
        out = each.requires_grad_(False).model.visual(*tower_arguments(each))
        scale = torch.ones(1, device=each.device, requires_grad=True)
        loss = (out.pooler_output * scale).sum() + out.deepstack_features[0].mul_(scale).sum()
        gradients.append(torch.autograd.grad(loss, scale))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (1, 0)


@pytest.mark.parametrize("what", with_exhaustive(["model", "tower", "forward"], "tower", "forward"))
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
    # Tracing transformers' own tower takes seconds, so only the whole model's case does it.
    with torch.compiler.set_stance("default" if what == "model" else "eager_on_recompile"):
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


@pytest.mark.filterwarnings("ignore")  # tracing and vmap warn about transformers' code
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
            return trace(run, pixels, check_trace=False)(pixels.flip(0))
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


def test_pixels_get_their_gradient_through_a_frozen_tower(twins):
    model, encoder, stock = twins("qwen2_vl")
    gradients = []
    for each in (model, stock):
        pixels, grid = tower_arguments(each.requires_grad_(False))
        out = each.model.visual(pixels.requires_grad_(), grid)
        gradients += torch.autograd.grad(out.pooler_output.sum(), pixels)
    assert_same_output(*gradients)
    assert (encoder.stats().replays, encoder.stats().stock_calls) == (0, 1)
