"""Import Triton optionally, so that a kernel can share a file with its PyTorch reference."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

try:
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # CPU-only builds of torch come without it
    triton = tl = TensorDescriptor = None

# Triton reads TRITON_INTERPRET when a kernel is defined, so later changes to it have no effect.
INTERPRETED = triton is not None and bool(triton.knobs.runtime.interpret)

# Elements that one program of a row-wise kernel handles: 32 for each thread of four warps.
GPU_PROGRAM_ELEMENTS = 4096
# The interpreter spends most of its time on starting programs, so it gets a few large ones.
PROGRAM_ELEMENTS = 1 << 18 if INTERPRETED else GPU_PROGRAM_ELEMENTS

# Every launch asks for fused multiply-adds. Triton 3.9 warns that later releases default to none.
FP_FUSION = True


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    return (lambda function: function) if triton is None else triton.jit(**options)


def operator(*mutated: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a function as a torch operator: the tape cannot see a raw kernel launch."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        name = f"mm_encoder_graphs::{function.__name__}"
        return torch.library.custom_op(name, function, mutates_args=mutated)

    return register


def quiet_interpreter() -> AbstractContextManager[Any]:
    """Silence the warnings that NumPy, in the interpreter, gives for every NaN and overflow."""
    if INTERPRETED:
        return warnings.catch_warnings(action="ignore", category=RuntimeWarning)
    return nullcontext()


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def rows_per_program(rows: int, columns: int, elements: int) -> int:
    """On a GPU this must not depend on `rows`, or each size would compile anew."""
    max_rows = max(1, elements // columns)
    return min(max_rows, next_power_of_two(rows)) if INTERPRETED else max_rows


def triton_release() -> tuple[int, ...]:
    return tuple(int(part) for part in triton.__version__.split(".")[:2])


def target_architecture() -> int | None:
    """The architecture that Triton compiles for on the current device: 90 on an H100."""
    return None if INTERPRETED else triton.runtime.driver.active.get_current_target().arch


def why_unusable(device: torch.device, dtype: torch.dtype) -> str | None:
    """The reason that Triton kernels cannot run here, if there is one."""
    if triton is None:
        return "Triton is not installed"
    if device.type != "cuda" and not INTERPRETED:
        return f"Triton needs a CUDA device, or TRITON_INTERPRET=1 to run on {device.type}"
    if INTERPRETED and dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 wrongly; use float32"
    return None
