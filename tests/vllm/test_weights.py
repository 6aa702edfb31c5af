"""Loading is strict, and every way of reloading reaches the graphs."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.accelerated import with_exhaustive
from tests.support.models import FAMILIES
from tests.support.vllm_engine import engine
from tests.support.whole_checkpoints import Request, picture

REQUEST = Request([picture(0)])


def weights_of(checkpoint):
    return load_file(checkpoint.folder / "model.safetensors")


def reload(llm, **arguments):
    llm.llm.collective_rpc("reload_weights", kwargs=arguments)


def assert_answers_as(llm, checkpoint):
    before = llm.stats()["replays"]
    llm.answers(REQUEST)[0].assert_equals(checkpoint.answer(REQUEST))
    assert llm.stats()["replays"] == before + 1


@pytest.mark.parametrize("model_type", with_exhaustive(FAMILIES, "qwen3_vl"))
def test_a_reload_gives_the_changed_answer_without_recapture(served, profile, model_type):
    old, new = served(model_type), served(model_type, tower_seed=1)
    assert old.answer(REQUEST).tokens != new.answer(REQUEST).tokens
    with engine(old, profile) as llm:
        assert_answers_as(llm, old)
        reload(llm, weights_path=str(new.folder))
        assert_answers_as(llm, new)
        assert sum(" ready in " in line for line in llm.logged("INFO")) == 1


@pytest.mark.exhaustive
def test_a_reload_in_vllms_own_layout(served, profile):
    old, new = served("qwen3_vl"), served("qwen3_vl", tower_seed=1)
    tower = new.model.model.visual.state_dict(prefix="visual.")
    with engine(old, profile) as llm, torch.no_grad():
        reload(llm, weights_iterator=tower.items(), is_checkpoint_format=False)
        assert_answers_as(llm, new)


def test_a_trainers_updates_after_a_start_on_dummy_weights(served, profile):
    """Direct reloads, with and without the load plan that vLLM traces from `load_weights`."""
    first, second = served("qwen2_5_vl"), served("qwen2_5_vl", tower_seed=1)
    with engine(first, profile, {"VLLM_RELOAD_MODE": "direct"}, load_format="dummy") as llm:
        assert all(weight.any() for weight in llm.model.visual.parameters())
        assert llm.answers(REQUEST)[0].tokens != first.answer(REQUEST).tokens
        reload(llm, weights_iterator=weights_of(first).items())
        assert_answers_as(llm, first)

        (direct,) = llm.llm.collective_rpc("load_by_plan", args=(str(second.folder),))
        tower = [name for name in direct if "visual." in name]
        assert len(tower) == len(list(llm.model.visual.parameters()))  # none needs `load_weights`
        assert_answers_as(llm, second)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("blocks.1.attn.proj.bias", None),
        pytest.param("blocks.1.attn.proj.bias", torch.zeros(1), marks=pytest.mark.exhaustive),
        pytest.param("blocks.9.attn.proj.bias", torch.zeros(144), marks=pytest.mark.exhaustive),
    ],
    ids=["missing", "misshapen", "unknown"],
)
def test_a_wrong_tensor_stops_start_up_and_is_named(served, profile, tmp_path, name, tensor):
    shutil.copytree(served("qwen3_vl").folder, tmp_path, dirs_exist_ok=True)
    weights = weights_of(served("qwen3_vl")) | {f"model.visual.{name}": tensor}
    save_file({k: v for k, v in weights.items() if v is not None}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=name), engine(SimpleNamespace(folder=tmp_path), profile):
        pass
