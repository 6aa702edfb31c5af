"""`sglang.Engine` with our tower gives transformers' answers, also after its weights change."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from mm_encoder_graphs.adapters import MODEL_TYPES
from tests.support.accelerated import with_exhaustive
from tests.support.models import FAMILIES
from tests.support.sglang_stack import engine, mixed_requests
from tests.support.whole_checkpoints import Request, picture

SERVED = [name for name, record in MODEL_TYPES.items() if "sglang" in record.served_by]


@pytest.fixture(scope="module", params=with_exhaustive(SERVED, "qwen3_vl"))
def checkpoint(request, served):
    return served(request.param)


@pytest.fixture(scope="module")
def shared_engine(checkpoint, profile, tmp_path_factory):
    with engine(checkpoint, profile, tmp_path_factory.mktemp("log") / "log") as llm:
        yield llm


@pytest.fixture
def llm(shared_engine, checkpoint):
    yield shared_engine
    assert reload(shared_engine, checkpoint.folder)[0]


def reload(llm, folder):
    return llm.update_weights_from_disk(str(folder))


def tower_of(checkpoint):
    weights = checkpoint.model.state_dict().items()
    return [(name, tensor) for name, tensor in weights if "visual" in name]


def update(llm, tensors, **options):
    llm.begin_weight_update()
    result = llm.update_weights_from_tensor(tensors, **options)
    llm.end_weight_update()
    return result


def test_every_family_is_served():
    assert set(FAMILIES) <= set(SERVED)


def test_answers(llm, checkpoint):
    for request in mixed_requests():
        llm.check(checkpoint, request)
    ((replays, _, eager_items),) = llm.counts().values()
    assert replays >= 4
    assert eager_items == 1


def test_the_capture_comes_once_and_before_the_kv_cache_is_sized(llm):
    assert llm.ranks_ready() == 1
    assert llm.log.index("mm_encoder_graphs ready") < llm.log.index("KV Cache is allocated")
    assert "budgets [16, 64]" in llm.log
    assert "keeps SGLang's own" not in llm.log


def test_a_reload_from_disk(llm, checkpoint, served):
    other, request = served(checkpoint.model_type, tower_seed=1), Request([picture(30)])
    assert other.answer(request) != checkpoint.answer(request)
    assert reload(llm, other.folder)[0]
    llm.check(other, request)


def test_an_update_from_tensors_in_two_buckets(llm, checkpoint, served):
    other = served(checkpoint.model_type, tower_seed=1)
    for bucket in (tower_of(other)[::2], tower_of(other)[1::2]):
        assert update(llm, bucket)[0]
    llm.check(other, Request([picture(31)]))


@pytest.mark.parametrize(("fault", "seed"), [("missing", 32), ("misshapen", 33), ("unknown", 34)])
def test_a_faulty_reload_is_refused_by_name_and_undone(
    llm, checkpoint, served, tmp_path, fault, seed
):
    folder = shutil.copytree(served(checkpoint.model_type, tower_seed=1).folder, tmp_path / "bad")
    weights = load_file(folder / "model.safetensors")
    (name,) = (name for name in weights if name.endswith("visual.blocks.1.attn.proj.bias"))
    bias = weights.pop(name)
    weights |= {"missing": {}, "misshapen": {name: bias[1:]}, "unknown": {f"{name}2": bias}}[fault]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    succeeded, message, *_ = reload(llm, folder)
    assert not succeeded
    assert "blocks.1.attn.proj.bias" in message
    llm.check(checkpoint, Request([picture(seed)]))


def test_what_needs_sglangs_own_layout_is_refused(llm, checkpoint, tmp_path):
    succeeded, message = update(llm, tower_of(checkpoint)[:1], load_format="direct")
    assert not succeeded
    assert "without load_format='direct'" in message
    with pytest.raises(RuntimeError, match="export from a server without MM_ENCODER_GRAPHS"):
        llm.save_sharded_model(path=str(tmp_path), pattern=None, max_size=None)


@pytest.mark.exhaustive
def test_bfloat16_at_the_engines_default_log_level(served, profile, tmp_path):
    checkpoint = served("qwen3_vl")
    with engine(checkpoint, profile, tmp_path / "log", dtype="bfloat16", log_level="error") as llm:
        assert "torch.bfloat16, torch kernels, 2 tape graphs" in llm.log
        pairs = [(llm.answer(request), checkpoint.answer(request)) for request in mixed_requests()]
    tolerance = 0.05
    for answer, wanted in pairs:
        np.testing.assert_allclose(answer.logprobs[0], wanted.logprobs[0], atol=tolerance)
    # Between two tokens that are closer than this, the CPU's rounding decides.
    decided = [(answer, wanted) for answer, wanted in pairs if wanted.margins[0] > 2 * tolerance]
    assert len(decided) == 3
    for answer, wanted in decided:
        assert answer.tokens[0] == wanted.tokens[0]
