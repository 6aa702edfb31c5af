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
    columns = 600 if gated else 300
    x, weight = noise(device, dtype, 19, 64), noise(device, dtype, columns, 64, seed=1) / 8
    bias, out = noise(device, dtype, columns, seed=2), x.new_empty(19, columns)
    activation.linear_activate(x, weight, bias, kind, gated, out)
    product = F.linear(x.double(), weight.double(), bias.double())
    assert_rounds_to(out[:, :300], exactly(product, kind, gated))


@pytest.mark.gpu
def test_the_epilogue_is_the_tanh_form_of_gelu():
    """Around -3 the two forms are a tenth apart, which rounding cannot hide."""
    x, weight = (torch.zeros(64, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    bias, out = torch.full_like(x[0], -3), torch.empty_like(x)
    activation.linear_activate(x, weight, bias, "gelu_tanh", False, out)
    tanh_form, erf_form = (EXACT[kind](bias.double()) for kind in ("gelu_tanh", "gelu"))
    assert ((out - tanh_form).abs() < (out - erf_form).abs()).all()
