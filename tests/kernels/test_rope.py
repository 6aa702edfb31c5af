import pytest
import torch

from mm_encoder_graphs.kernels.rope import launch_rope, rope_reference
from tests.support.kernels import assert_rounds_to, both_kernels, each_device_and_dtype, randn


@each_device_and_dtype
@both_kernels(launch_rope, rope_reference)
@pytest.mark.parametrize(("heads", "size"), [(12, 64), (3, 72), (16, 80)])
def test_rope_rotates_queries_and_keys_only(device, dtype, kernel, heads, size):
    qkv = randn(device, dtype, 6, 3, heads, size)
    angles = 50 * randn(device, torch.float32, 5, size // 2, seed=1)
    before = qkv.clone()
    pairs = torch.complex(*before[:5, :2].cpu().double().chunk(2, -1))
    turned = pairs * torch.exp(1j * angles.cpu().double())[:, None, None]

    kernel(qkv[:5], angles.cos(), angles.sin())

    assert_rounds_to(qkv[:5, :2], torch.cat([turned.real, turned.imag], -1))
    assert torch.equal(qkv[:, 2], before[:, 2])
    assert torch.equal(qkv[5], before[5])
