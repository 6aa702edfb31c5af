"""Where, and in which dtypes, a kernel is compared with its reference."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from mm_encoder_graphs.kernels.registry import CANDIDATES, applicable
from mm_encoder_graphs.kernels.target import Gpu, Target
from mm_encoder_graphs.kernels.triton_support import GPU_PROGRAM_ELEMENTS

# By architecture, with the most shared memory that one program may have.
_SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227}
GPUS = {architecture: Gpu(architecture, kib << 10) for architecture, kib in _SHARED_KIB.items()}

# Triton is either interpreted or compiled in one process, and its interpreter cannot do bf16.
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is compiled here")
each_device_and_dtype = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", torch.float32, marks=interpreted, id="interpreter-fp32"),
        pytest.param("cpu", torch.float16, marks=interpreted, id="interpreter-fp16"),
        pytest.param("cuda", torch.float32, marks=pytest.mark.gpu, id="cuda-fp32"),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu, id="cuda-bf16"),
    ],
)


EXACT_ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}


def every_candidate(*stages, **features):
    """Parametrises (device, dtype, run) over the Triton and torch candidates that apply there."""
    has_gpu = torch.cuda.is_available()
    real = Gpu.of(torch.device("cuda", 0)) if has_gpu else GPUS[90]
    places = [
        ("cpu", None, torch.float32, "interpreter-fp32"),
        ("cpu", None, torch.float16, "interpreter-fp16"),
        ("cuda", real, torch.float32, "cuda-fp32"),
        ("cuda", real, torch.bfloat16 if real.architecture >= 80 else torch.float16, "cuda-half"),
    ]
    cases = {}
    for device, gpu, dtype, place in places:
        marks = pytest.mark.gpu if gpu else interpreted
        for stage, uses_triton in product(stages, (False, True)):
            targets = (Target(gpu, dtype, uses_triton, 2 * n, n, 64, **features) for n in (80, 128))
            for name in (name for target in targets for name in applicable(stage, target)):
                run = CANDIDATES[stage][name].run
                case = pytest.param(device, dtype, run, marks=marks, id=f"{place}-{name}")
                cases[case.id] = case
    return pytest.mark.parametrize(("device", "dtype", "run"), cases.values())


def both_kernels(launch, reference):
    """Parametrises `kernel`. The Triton one has a GPU's block sizes in the interpreter too."""
    kernels = [partial(launch, elements=GPU_PROGRAM_ELEMENTS), reference]
    return pytest.mark.parametrize("kernel", kernels, ids=["triton", "torch"])


def randn(device, dtype, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def assert_rounds_to(actual, exact):
    """Allows a few roundings from the fp64 result, relative to each value and to their RMS."""
    bound = 1e-5 if actual.dtype == torch.float32 else 2 * torch.finfo(actual.dtype).eps
    exact = exact.cpu().double()
    scale = exact.square().mean().sqrt().item()
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=bound, atol=bound * scale)
