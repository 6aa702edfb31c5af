import pytest
import torch
import torch.nn.functional as F

from mm_encoder_graphs.kernels.positions import add_positions_reference, launch_add_positions
from tests.support.kernels import assert_rounds_to, both_kernels, each_device_and_dtype, randn


@each_device_and_dtype
@both_kernels(launch_add_positions, add_positions_reference)
@pytest.mark.parametrize(("taps", "mode"), [(2, "bilinear"), (4, "bicubic")])
@pytest.mark.parametrize("aligns_corners", [True, False])
def test_add_positions_resamples_as_torch_does(device, dtype, kernel, taps, mode, aligns_corners):
    x, table = randn(device, dtype, 5 * 17, 144), randn(device, dtype, 6, 6, 144, seed=1)
    axes = [
        torch.linspace(0, 5, size)
        if aligns_corners
        else (torch.arange(size) + 0.5) * 6 / size - 0.5
        for size in (5, 17)
    ]
    planes = table.double().permute(2, 0, 1)[None]
    sampled = F.interpolate(planes, (5, 17), mode=mode, align_corners=aligns_corners)
    exact = x.double() + sampled[0].flatten(1).T
    kernel(x, table, torch.cartesian_prod(*axes).to(device), taps)
    assert_rounds_to(x, exact)
