"""Where, and in which dtypes, a kernel is compared with its reference."""

import pytest
import torch

# Triton is either interpreted or compiled in one process, and its interpreter cannot do bf16.
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is compiled here")
everywhere = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", torch.float32, marks=interpreted, id="interpreter-fp32"),
        pytest.param("cpu", torch.float16, marks=interpreted, id="interpreter-fp16"),
        pytest.param("cuda", torch.float32, marks=pytest.mark.gpu, id="cuda-fp32"),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu, id="cuda-bf16"),
    ],
)


def noise(device, dtype, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def assert_rounds_to(actual, exact):
    """Within a few roundings of the fp64 result, measured against the size of its values."""
    bound = 1e-5 if actual.dtype == torch.float32 else 2 * torch.finfo(actual.dtype).eps
    exact = exact.cpu().double()
    scale = exact.square().mean().sqrt().item()
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=bound, atol=bound * scale)
