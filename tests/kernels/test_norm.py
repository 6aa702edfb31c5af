import pytest
import torch

from mm_encoder_graphs.kernels.norm import add_norm_reference, launch_add_norm
from tests.support.kernels import assert_rounds_to, both_kernels, each_device_and_dtype, randn


@each_device_and_dtype
@both_kernels(launch_add_norm, add_norm_reference)
@pytest.mark.parametrize(
    ("width", "has_branch", "has_bias"),
    [(1280, True, True), (1280, True, False), (100, False, False), (4608, False, True)],
)
def test_add_norm(device, dtype, kernel, width, has_branch, has_bias):
    residual, branch = 3 + randn(device, dtype, 2, 7, width)
    weight, bias = randn(device, dtype, 2, width, seed=1)
    total = residual + branch if has_branch else residual.clone()
    exact = total.double() - (total.double().mean(1, keepdim=True) if has_bias else 0)
    exact = exact / (exact.square().mean(1, keepdim=True) + 1e-6).sqrt() * weight.double()
    out = torch.full((8, width), 9.0, device=device, dtype=dtype)

    kernel(
        residual, branch if has_branch else None, weight, bias if has_bias else None, 1e-6, out[:7]
    )

    assert torch.equal(residual, total)
    assert_rounds_to(out[:7], exact + (bias.double() if has_bias else 0))
    assert (out[7] == 9).all()


@each_device_and_dtype
@both_kernels(launch_add_norm, add_norm_reference)
def test_epsilon_is_added_to_the_mean_square(device, dtype, kernel):
    residual = torch.full((2, 64), 3.0, device=device, dtype=dtype)
    out = torch.empty_like(residual)
    kernel(residual, None, torch.ones_like(residual[0]), None, 7.0, out)
    assert_rounds_to(out, torch.full_like(residual, 3 / 4, dtype=torch.float64))
