"""`load_weights` takes all of a call's tensors or none, however they are produced."""

import numpy as np
import pytest
import torch

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from tests.support.models import (
    assert_matches,
    encode_and_check,
    expected,
    random_pixels,
    tiny_model,
)

GRIDS = [(1, 4, 6)]
LAST = "merger.mlp.2.bias"


@pytest.fixture(scope="module")
def other():
    return tiny_model("qwen2_5_vl", seed=1).model.visual


@pytest.fixture
def encoder(make_encoder):
    return make_encoder("qwen2_5_vl", token_budgets=[16])


@pytest.fixture
def unloaded(encoder, target):
    config = CaptureConfig([16], recorder=target[1])
    parts = encoder.adapter, encoder.preprocessor, encoder.device, encoder.dtype
    with VisionEncoder(*parts, capture=config) as made:
        yield made


def through_one_buffer(tower, device):
    buffer = torch.empty(max(weight.numel() for weight in tower.parameters()), device=device)
    for name, weight in tower.state_dict().items():
        yield name, buffer[: weight.numel()].view(weight.shape).copy_(weight)
    buffer.fill_(torch.nan)


@pytest.mark.parametrize("which", ["encoder", "unloaded"])
def test_a_loader_that_reuses_one_buffer(request, target, other, which):
    encoder, pixels = request.getfixturevalue(which), random_pixels("qwen2_5_vl", GRIDS)
    assert encoder.load_weights(through_one_buffer(other, target[0])) == other.state_dict().keys()
    encoder.capture()
    assert_matches(encoder(pixels, GRIDS), expected(other, pixels, GRIDS))


def test_a_state_dict_is_taken_as_it_is(encoder, other):
    encoder.load_weights(other.state_dict())
    pixels = random_pixels("qwen2_5_vl", GRIDS)
    assert_matches(encoder(pixels, GRIDS), expected(other, pixels, GRIDS))


@pytest.mark.parametrize(
    ("last", "error", "cause"),
    [
        (torch.empty(64, device="meta"), ValueError, f"{LAST} is on the meta device"),
        (np.zeros(64, np.float32), ValueError, f"{LAST} must be a torch tensor, not ndarray"),
        (torch.ones(64).to_sparse(), RuntimeError, "(?i)sparse"),
        (OSError("the disk is gone"), OSError, "the disk is gone"),
    ],
    ids=["meta", "numpy", "sparse", "the loader fails"],
)
def test_a_fault_at_the_end_leaves_every_weight(encoder, unloaded, other, last, error, cause):
    def weights():
        yield from ((name, weight) for name, weight in other.state_dict().items() if name != LAST)
        if isinstance(last, Exception):
            raise last
        yield LAST, last

    for each in (encoder, unloaded):
        with pytest.raises(error, match=cause):
            each.load_weights(weights())
    encode_and_check(encoder, GRIDS)
    unloaded.load_weights([(LAST, torch.zeros(64))])
    with pytest.raises(ValueError, match="never loaded"):
        unloaded.capture()
