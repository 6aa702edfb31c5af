import pytest
import torch

from mm_encoder_graphs.kernels import activation
from tests.support.kernels import (
    EXACT_ACTIVATIONS,
    assert_rounds_to,
    both_kernels,
    each_device_and_dtype,
    randn,
)


@each_device_and_dtype
@pytest.mark.parametrize(
    ("kind", "parts"), [*((kind, 1) for kind in EXACT_ACTIVATIONS), ("silu", 2), ("gelu_tanh", 2)]
)
@both_kernels(activation.launch_activate, activation.activate_reference)
def test_activate(device, dtype, kernel, kind, parts):
    # Multiples of 1/8, so that adding the bias is exact.
    x = (24 * randn(device, dtype, parts, 19, 320)).round() / 8
    biases = (8 * randn(device, dtype, parts, 300, seed=1)).round() / 8
    x[0, 0, :2] = torch.tensor([-200.0, 200.0])  # a naive exponential overflows on these
    x[:, :, 300:] = torch.nan
    gate, *up = x[:, :, :300].double() + biases.double()[:, None]
    exact = EXACT_ACTIVATIONS[kind](gate) * (up[0] if up else 1)
    kernel(x, list(biases), kind)
    assert_rounds_to(x[0, :1, :300], exact[:1])
    assert_rounds_to(x[0, 1:, :300], exact[1:])
    assert (x[0, :, 300:] == 0).all()
