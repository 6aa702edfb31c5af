import torch
import torch.nn.functional as F

from mm_encoder_graphs.kernels.positions import add_positions_reference, launch_add_positions
from tests.support.kernels import assert_rounds_to, both_kernels, each_device_and_dtype, randn


@each_device_and_dtype
@both_kernels(launch_add_positions, add_positions_reference)
def test_add_positions_is_bilinear_with_corners_aligned(device, dtype, kernel):
    x, table = randn(device, dtype, 5 * 9, 144), randn(device, dtype, 6, 6, 144, seed=1)
    points = torch.cartesian_prod(torch.linspace(0, 5, 5), torch.linspace(0, 5, 9)).to(device)
    planes = table.double().permute(2, 0, 1)[None]
    sampled = F.interpolate(planes, (5, 9), mode="bilinear", align_corners=True)
    exact = x.double() + sampled[0].flatten(1).T
    kernel(x, table, points)
    assert_rounds_to(x, exact)
