import pytest
import torch

from mm_encoder_graphs.kernels.rope import launch_rope, rope_reference
from tests.support.kernels import assert_rounds_to, both_kernels, each_device_and_dtype, randn


@each_device_and_dtype
@both_kernels(launch_rope, rope_reference)
@pytest.mark.parametrize(("heads", "size"), [(12, 64), (3, 72), (16, 80), (12, 128)])
@pytest.mark.parametrize("has_norms", [False, True])
def test_rope_rotates_queries_and_keys_only(device, dtype, kernel, heads, size, has_norms):
    qkv = randn(device, dtype, 6, 3, heads, size)
    angles = 50 * randn(device, torch.float32, 5, size // 2, seed=1)
    before = qkv.clone()
    norms, exact = [], before[:5, :2].cpu().double()
    if has_norms:
        norms = [1 + 0.3 * randn(device, dtype, size, seed=seed) for seed in (2, 3)]
        exact = exact / (exact.square().mean(-1, keepdim=True) + 0.1).sqrt()
        exact = exact * torch.stack(norms).cpu().double()[:, None]
    pairs = torch.complex(*exact.chunk(2, -1))
    turned = pairs * torch.exp(1j * angles.cpu().double())[:, None, None]

    kernel(qkv[:5], angles.cos(), angles.sin(), norms, 0.1)

    assert_rounds_to(qkv[:5, :2], torch.cat([turned.real, turned.imag], -1))
    assert torch.equal(qkv[:, 2], before[:, 2])
    assert torch.equal(qkv[5], before[5])
