"""`accelerate`'s patches on a tower reach no saved file or copy, and disturb no other patch."""

import copy
import functools
import inspect
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate as hf_accelerate
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from safetensors.torch import load_file, save_file, save_model

from mm_encoder_graphs import accelerate
from tests.support.accelerated import (
    assert_replays_like,
    assert_takes_stock_path_like,
    logits,
    tower_arguments,
)
from tests.support.models import tiny_model

SAVERS = {
    "accelerator": lambda model, to: hf_accelerate.Accelerator(cpu=True).save_model(model, to),
    "save_pretrained": lambda model, to: model.save_pretrained(to),
    "save_model": lambda model, to: save_model(model, to / "model.safetensors"),
    "save_file": lambda model, to: save_file(model.state_dict(), to / "model.safetensors"),
}


@pytest.mark.usefixtures("_own_accelerator_state")
def test_every_saver_writes_the_stock_models_files(twins, tmp_path):
    model, _, stock = twins("qwen2_5_vl")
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
    model.model.visual.forward = functools.partial(model.model.visual.forward)
    encoder.close()
    assert torch.equal(logits(model), logits(stock))
    assert encoder.stats().stock_calls == 0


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
    assert_takes_stock_path_like(model, second, stock)
    assert first.stats().replays == 2
    second.close()
    assert model.model.visual.forward is wrapper
    assert torch.equal(logits(model), logits(stock))


def test_a_copy_of_a_wrapper_around_ours_uses_the_copys_weights(twins, device):
    model, _, _ = twins("qwen2_vl")
    model.model.visual.forward = functools.partial(model.model.visual.forward, return_dict=True)
    twin, other = copy.deepcopy(model), tiny_model("qwen2_vl", seed=1).to(device)
    twin.load_state_dict(other.state_dict())
    assert torch.equal(logits(twin), logits(other))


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
    assert_replays_like(model, encoder := speed_up(model), stock)

    twin, other = copy.deepcopy(model), tiny_model("qwen2_vl", seed=1).to(device)
    twin.load_state_dict(other.state_dict())
    add_hook_to_module(other.model.visual, Flipping())
    assert torch.equal(logits(twin), logits(other))

    for each in (model, stock):
        remove_hook_from_module(each.model.visual)
    assert_replays_like(model, encoder, stock)
    encoder.close()
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(stock))


def test_a_second_accelerate_that_fails_leaves_the_first(twins, speed_up, monkeypatch):
    model, encoder, stock = twins("qwen2_vl")
    for options, message in [
        ({"kernels": "fast"}, "kernels must be"),
        ({"capture": "latency.toml"}, "must be a CaptureConfig"),
        ({"processor": "Qwen/Qwen2-VL"}, "not a transformers image processor"),
    ]:
        with pytest.raises(ValueError, match=message):
            accelerate(model, **options)
    monkeypatch.setattr("mm_encoder_graphs.engine.engine.select_kernels", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        speed_up(model)
    assert_replays_like(model, encoder, stock)


def test_a_second_accelerate_closes_the_first_and_close_leaves_no_trace(twins, speed_up):
    model, first, stock = twins("qwen3_vl")
    assert_replays_like(model, encoder := speed_up(model), stock)
    with pytest.raises(RuntimeError, match="closed"):
        first(*tower_arguments(model))
    encoder.close()
    encoder.close()
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
    assert torch.equal(logits(model), logits(stock))


def test_an_override_that_an_undone_wrapper_left_is_no_wrapper(twins, speed_up):
    model, first, stock = twins("qwen2_vl")
    saved = model.model.visual.forward
    add_wrapper(model)
    first.close()
    model.model.visual.forward = saved
    speed_up(model)
    assert_replays_like(model, speed_up(model), stock)
