import copy
import pickle
import threading

import peft
import pytest
import torch

from mm_encoder_graphs import CaptureConfig, accelerate
from tests.support.accelerated import GRID, assert_replays_like, logits, prompt, with_exhaustive
from tests.support.models import (
    FAMILIES,
    MODEL_TYPES,
    assert_matches,
    errors,
    expected,
    random_pixels,
    tiny_model,
)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_logits_and_generation_equal_the_stock_models(twins, model_type):
    model, encoder, stock = twins(model_type, budgets=[16, 32])
    assert_replays_like(model, encoder, stock)
    tokens = [m.generate(**prompt(m), max_new_tokens=3, do_sample=False) for m in (model, stock)]
    assert torch.equal(*tokens)
    assert encoder.stats().replays == 4


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_parameter_keeps_its_storage_and_is_in_memory_once(speed_up, device, model_type):
    def places():
        return [
            (p.data_ptr(), p.stride(), p.untyped_storage().nbytes()) for p in model.parameters()
        ]

    model = tiny_model(model_type).to(device)
    before, encoder = places(), speed_up(model)
    logits(model)
    assert places() == before
    for name, parameter in model.model.visual.named_parameters():
        assert parameter.data_ptr() == encoder.engine.weights[name].data_ptr()
    encoder.close()
    assert places() == before


def test_a_fused_optimiser_step_reaches_the_replays(twins):
    model, encoder, stock = twins("qwen2_5_vl")
    for each in (model, stock):
        for parameter in each.parameters():
            parameter.grad = torch.sin(1e3 * parameter.detach())
        torch.optim.AdamW(each.parameters(), lr=0.01, fused=True).step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_replays_like(model, encoder, stock)


def test_storage_that_moves_in_place_is_captured_again(speed_up):
    model = tiny_model("qwen2_vl")
    encoder = speed_up(model)
    graphs, weight = encoder.engine.graphs, model.model.visual.merger.ln_q.bias
    weight.untyped_storage().resize_(1 << 20)
    assert_replays_like(model, encoder, tiny_model("qwen2_vl"))
    assert encoder.engine.graphs is not graphs


def test_a_channels_last_model_replays_and_a_transposed_matrix_does_not(twins, caplog):
    model, encoder, stock = twins("qwen2_vl")
    model.model.visual.patch_embed.to(memory_format=torch.channels_last_3d)
    assert_replays_like(model, encoder, stock)
    weight = model.model.visual.blocks[0].attn.proj.weight
    weight.data = weight.data.T.contiguous().T
    torch.testing.assert_close(logits(model), logits(stock))
    assert encoder.stats().replays == 2
    assert "attn.proj.weight is not contiguous" in caplog.text


def edit_through_data(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.data.copy_(theirs)


def rebind_data(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.data = theirs.data.clone()


@pytest.mark.parametrize("model_type", with_exhaustive(["qwen2_5_vl", "qwen3_vl"], "qwen3_vl"))
@pytest.mark.parametrize(
    "change",
    [
        lambda model, other: model.load_state_dict(other.state_dict()),
        lambda model, other: model.load_state_dict(copy.deepcopy(other.state_dict()), assign=True),
        edit_through_data,
        rebind_data,
    ],
    ids=["load_state_dict", "assign", "in_place", "rebind"],
)
def test_replays_use_changed_weights(speed_up, device, model_type, change):
    model, other = tiny_model(model_type), tiny_model(model_type, seed=1).to(device)
    encoder = speed_up(model)
    change(model, other)
    assert_replays_like(model, encoder, other)


def test_weights_that_were_swapped_out_can_be_put_back(speed_up, device):
    model, other = tiny_model("qwen2_vl"), tiny_model("qwen2_vl", seed=1).to(device)
    encoder = speed_up(model)
    kept = model.state_dict()
    rebind_data(model, other)
    assert_replays_like(model, encoder, other)
    model.load_state_dict(kept)
    assert_replays_like(model, encoder, tiny_model("qwen2_vl"))


def test_swapped_blocks_are_followed(twins):
    model, encoder, stock = twins("qwen2_vl")
    for each in (model, stock):
        blocks = each.model.visual.blocks
        blocks[0], blocks[1] = blocks[1], blocks[0]
    assert_replays_like(model, encoder, stock)


def test_a_move_to_another_dtype_is_followed(twins):
    model, encoder, stock = twins("qwen2_5_vl")
    pixels = random_pixels("qwen2_5_vl", GRID)
    model.to(torch.bfloat16)
    assert encoder(pixels, GRID).embeddings.dtype == encoder.dtype == torch.bfloat16
    model.to(torch.float32)
    stock.to(torch.bfloat16).to(torch.float32)  # which rounds the rotary frequencies too
    assert_matches(encoder(pixels, GRID), expected(stock.model.visual, pixels, GRID))
    assert encoder.stats().replays == 2


@pytest.mark.gpu
def test_a_move_to_another_device_is_followed():
    model, pixels = tiny_model("qwen3_vl"), random_pixels("qwen3_vl", GRID)
    with accelerate(model, CaptureConfig(token_budgets=[16])) as encoder:
        for device, graphs in (("cuda", 1), ("cpu", 0), ("cuda", 1)):
            model.to(device)
            out = encoder(pixels, GRID)
            assert (out.embeddings.device.type, encoder.stats().graphs) == (device, graphs)
            assert_matches(out, expected("qwen3_vl", pixels, GRID))


def test_gradients_take_the_stock_path_and_training_reaches_replays(twins, caplog):
    model, encoder, stock = twins("qwen2_5_vl")
    for each in (model, stock):
        for _ in range(2):
            each(**prompt(each)).logits.square().mean().backward()
        torch.optim.SGD(each.parameters(), lr=1.0).step()
    assert encoder.stats().replays == 0
    assert caplog.text.count("needs gradients") == 1
    assert model.model.visual.blocks[0].mlp.down_proj.weight.grad.abs().sum() > 0
    assert_replays_like(model, encoder, stock)


@pytest.mark.parametrize("option", ["output_hidden_states", "output_attentions"])
def test_inner_results_take_the_stock_path(speed_up, device, option, caplog):
    model, stock = tiny_model("qwen3_vl"), tiny_model("qwen3_vl").to(device)
    for each in (model, stock):
        each.set_attn_implementation("eager")
    encoder = speed_up(model)
    arguments = random_pixels("qwen3_vl", GRID).to(device), torch.tensor(GRID, device=device)
    with torch.no_grad():
        ours, theirs = (m.model.visual(*arguments, **{option: True}) for m in (model, stock))
    assert ours.keys() == theirs.keys()
    assert errors(ours.last_hidden_state, theirs.last_hidden_state).max() <= 5e-5
    assert encoder.stats().replays == 0
    assert caplog.text.count(option) == 1
    assert_replays_like(model, encoder, stock)


@pytest.mark.parametrize("lora_first", [True, False])
def test_lora_takes_the_stock_path_until_it_is_merged(speed_up, device, lora_first, caplog):
    def with_lora(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    model, stock = tiny_model("qwen2_vl").to(device), with_lora(tiny_model("qwen2_vl").to(device))
    if lora_first:
        encoder = speed_up(wrapped := with_lora(model))
    else:
        encoder, wrapped = speed_up(model), with_lora(model)
    torch.testing.assert_close(logits(wrapped), logits(stock))
    assert encoder.stats().replays == 0
    assert caplog.text.count("LoRA") == 1
    with pytest.raises(RuntimeError, match=r"blocks\.0\.attn\.qkv"):
        encoder(random_pixels("qwen2_vl", GRID), GRID)
    assert_replays_like(wrapped.merge_and_unload(), encoder, stock.merge_and_unload())


def test_a_quantised_layer_takes_the_stock_path(speed_up, caplog):
    class RoundedLinear(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, (self.weight * 8).round() / 8, self.bias)

    model, stock = tiny_model("qwen2_vl"), tiny_model("qwen2_vl")
    for each in (model, stock):
        each.model.visual.blocks[1].mlp.fc1.__class__ = RoundedLinear
    encoder = speed_up(model)
    torch.testing.assert_close(logits(model), logits(stock.to(model.device)))
    assert encoder.budgets == []
    assert caplog.text.count("RoundedLinear") == 1


def test_a_hook_inside_the_tower_is_still_called(speed_up):
    model, seen = tiny_model("qwen2_vl"), []
    encoder = speed_up(model)
    hook = model.model.visual.blocks[0].register_forward_hook(lambda *call: seen.append(call))
    logits(model)
    assert len(seen) == 2
    hook.remove()
    assert_replays_like(model, encoder, tiny_model("qwen2_vl"))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_uses_its_own_weights(speed_up, device, duplicate):
    model, other = tiny_model("qwen2_vl"), tiny_model("qwen2_vl", seed=1).to(device)
    encoder = speed_up(model)
    twin = duplicate(model)
    twin.load_state_dict(other.state_dict())
    torch.testing.assert_close(logits(twin), logits(other))
    assert_replays_like(model, encoder, tiny_model("qwen2_vl"))


def test_accelerated_under_inference_mode_and_called_from_another_thread(speed_up):
    model, results = tiny_model("qwen3_vl"), []
    with torch.inference_mode():
        encoder = speed_up(model.to("cpu"))
    thread = threading.Thread(target=lambda: results.append(logits(model)))
    thread.start()
    thread.join()
    assert encoder.stats().replays == 2
    assert torch.equal(results[0], logits(model))
