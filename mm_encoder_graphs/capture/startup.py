"""Choose kernels and a recorder, prove each, and step down where an `auto` choice fails."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable

import torch

from ..adapters.base import Adapter
from ..errors import FallbackWarning, SelfCheckError, first_line
from ..kernels import REFERENCE, TRITON, Kernels, torch_kernels
from ..kernels.triton_support import why_unusable
from ..tower.layers import Tower
from .config import CaptureConfig
from .cuda import CudaRecorder
from .engine import Engine
from .graphs import plan_graphs
from .self_check import check_graphs, check_kernels
from .tape import TapeRecorder
from .transfer import Transfer

KERNEL_CHOICES = ("auto", "triton", "torch")
AUTO = {
    "cuda": ("triton", "cuda"),
    "cpu": ("torch", "none"),
}  # the first kernels and recorder tried


def check_choices(
    kernels: str, config: CaptureConfig, device: torch.device, dtype: torch.dtype
) -> None:
    """Refuse what cannot work, before any time goes into loading weights."""
    if not isinstance(config, CaptureConfig):
        raise ValueError(
            f"capture must be a CaptureConfig, not {config!r}; CaptureConfig.from_file reads one"
        )
    if kernels not in KERNEL_CHOICES:
        raise ValueError(f"kernels must be one of {', '.join(KERNEL_CHOICES)}, not {kernels!r}")
    if kernels == "triton" and (reason := why_unusable(device, dtype)):
        raise ValueError(f"kernels='triton' cannot be used: {reason}")
    if config.recorder == "cuda" and device.type != "cuda":
        raise ValueError(f"recorder='cuda' needs a CUDA device, not {device}; try 'tape'")


def start_engine(
    adapter: Adapter,
    tower: Tower,
    transfer: Transfer,
    kernels: str,
    config: CaptureConfig,
    progress: bool,
) -> Engine:
    proven = _proven_kernels(adapter, tower, transfer, kernels)
    engine = Engine(adapter, tower, proven, transfer, eager_tokens=config.budgets()[-1])
    recorder = AUTO[tower.device.type][1] if config.recorder == "auto" else config.recorder
    if recorder == "none":
        return engine
    plans = plan_graphs(adapter, config)

    def capture() -> None:
        chosen = TapeRecorder() if recorder == "tape" else CudaRecorder(tower.device)
        engine.capture(chosen, plans, progress)
        check_graphs(engine)

    try:
        failure = _attempt(capture, f"capturing graphs of up to {_largest_setting(config)}")
    except BaseException:
        _release(engine)
        raise
    if failure:
        _release(engine)
        if config.recorder != "auto":
            raise SelfCheckError(f"recorder={config.recorder!r} failed at start-up: {failure}")
        _warn(f"CUDA graphs failed at start-up ({failure}); running without graphs")
    return engine


def _proven_kernels(adapter: Adapter, tower: Tower, transfer: Transfer, choice: str) -> Kernels:
    def failure_of(kernels: Kernels) -> str | None:
        if kernels is REFERENCE:
            return None
        return _attempt(
            lambda: check_kernels(adapter, tower, kernels, transfer),
            "checking the kernels; free some memory on the device",
        )

    if (AUTO[tower.device.type][0] if choice == "auto" else choice) == "triton":
        failure = why_unusable(tower.device, tower.dtype) or failure_of(TRITON)
        if not failure:
            return TRITON
        if choice == "triton":
            raise SelfCheckError(f"kernels='triton' failed at start-up: {failure}")
        _warn(f"the Triton kernels failed at start-up ({failure}); using kernels='torch'")
    kernels = torch_kernels(tower.device)
    if failure := failure_of(kernels):
        raise SelfCheckError(f"kernels='torch' failed at start-up: {failure}")
    return kernels


def _attempt(action: Callable[[], None], doing: str) -> str | None:
    """Why `action` failed, if it did. Running out of memory is never a reason to step down."""
    try:
        action()
    except Exception as error:
        if not _is_out_of_memory(error):
            return str(error) if isinstance(error, SelfCheckError) else first_line(error)
    else:
        return None
    # Raised out here, since the first error's traceback holds on to all that was allocated.
    raise torch.OutOfMemoryError(f"out of memory while {doing}")


def _is_out_of_memory(error: Exception) -> bool:
    # Only torch's CUDA allocator has a class for it: not the CPU's, the driver or cuBLAS.
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def _largest_setting(config: CaptureConfig) -> str:
    name = "max_tokens"
    if config.token_budgets is not None:
        name = "the largest of token_budgets"
    elif config.item_tokens is not None:
        name = "max_items"
    return f"{config.budgets()[-1]} tokens; lower {name}"


def _release(engine: Engine) -> None:
    engine.release()
    return_memory(engine.tower.device)


def return_memory(device: torch.device) -> None:
    """Give what is no longer referenced back to the driver."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
