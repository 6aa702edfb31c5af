import pytest
import torch
import torch.nn.functional as F

from mm_encoder_graphs.kernels import activation
from tests.support.kernels import assert_rounds_to, everywhere, noise

EXACT = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}
cases = pytest.mark.parametrize(
    ("kind", "gated"), [*((kind, False) for kind in EXACT), ("silu", True), ("gelu_tanh", True)]
)


def exactly(x, kind, gated):
    x = x.double()
    return EXACT[kind](x[:, :300]) * x[:, 300:] if gated else EXACT[kind](x)


@everywhere
@cases
@pytest.mark.parametrize(
    "kernel", [activation.activate, activation.activate_reference], ids=["triton", "torch"]
)
def test_activate(device, dtype, kernel, kind, gated):
    x = 3 * noise(device, dtype, 19, 600 if gated else 300)
    x[0, :2] = torch.tensor([-200.0, 200.0])  # where a careless exponential overflows
    exact = exactly(x, kind, gated)
    kernel(x, kind, gated)
    assert_rounds_to(x[:1, :300], exact[:1])
    assert_rounds_to(x[1:, :300], exact[1:])


@everywhere
@cases
def test_linear_activate(device, dtype, kind, gated):
    """In fp32 on CUDA, this tells which GELU the matrix product's epilogue applies."""
    columns = 600 if gated else 300
    x, weight = noise(device, dtype, 19, 64), noise(device, dtype, columns, 64, seed=1) / 8
    bias, out = noise(device, dtype, columns, seed=2), x.new_empty(19, columns)
    activation.linear_activate(x, weight, bias, kind, gated, out)
    product = F.linear(x.double(), weight.double(), bias.double())
    assert_rounds_to(out[:, :300], exactly(product, kind, gated))
