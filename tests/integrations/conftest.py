from copy import deepcopy
from functools import cache

import pytest
import torch
from accelerate.state import AcceleratorState

from mm_encoder_graphs import CaptureConfig, accelerate
from tests.support.models import tiny_model

_template = cache(tiny_model)  # a copy is quicker to make than a new model


@pytest.fixture
def speed_up(target):
    """speed_up(model, **options) moves it to the device, accelerates it and returns the encoder."""
    device, recorder = target
    encoders = []

    def run(model, move=True, budgets=(32,), **options):
        config = CaptureConfig(token_budgets=budgets, recorder=recorder)
        encoders.append(accelerate(model.to(device) if move else model, config, **options))
        return encoders[-1]

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield run
    for encoder in encoders:
        encoder.close()


@pytest.fixture
def twins(speed_up, device, no_start_up_check):
    """twins(model_type) is an accelerated model, its encoder, and an equal stock model."""

    def make(model_type, **options):
        model, stock = (deepcopy(_template(model_type)).to(device) for _ in range(2))
        return model, speed_up(model, **options), stock

    return make


@pytest.fixture
def _own_accelerator_state():
    """Resets AcceleratorState, which is global and keeps the device of the test that made it."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
