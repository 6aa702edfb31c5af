"""Choose kernels and a recorder, check each, and fall back where an `auto` choice fails."""

from __future__ import annotations

import gc
import warnings

import torch

from ..adapters.base import Adapter
from ..errors import FallbackWarning, SelfCheckError
from ..kernels.registry import Kernels
from ..kernels.target import Gpu, has_bfloat16
from ..kernels.triton_support import why_unusable
from ..tower.layers import Tower
from .config import CaptureConfig
from .engine import Engine
from .pixel_slices import FillBuffers
from .plans import plan_graphs
from .recorders.cuda import CudaRecorder
from .recorders.tape import TapeRecorder
from .selection import Tuned, select_kernels, untuned
from .self_check import check_graphs, failure_reason

KERNEL_CHOICES = ("auto", "triton", "torch")
# The first kernels and recorder that `auto` tries.
AUTO = {"cuda": ("triton", "cuda"), "cpu": ("torch", "none")}
# If all budgets are below this size, kernels are chosen for it too, for frames that run eagerly.
LARGE_FRAME_TOKENS = 4096


def check_options(kernels: str, config: CaptureConfig) -> None:
    """Refuse options that are invalid on every device."""
    if not isinstance(config, CaptureConfig):
        raise ValueError(
            f"capture must be a CaptureConfig, not {config!r}; CaptureConfig.from_file reads one"
        )
    if kernels not in KERNEL_CHOICES:
        raise ValueError(f"kernels must be one of {', '.join(KERNEL_CHOICES)}, not {kernels!r}")


def check_options_for_device(
    kernels: str, config: CaptureConfig, device: torch.device, dtype: torch.dtype
) -> None:
    """Refuse options that cannot work with this device and dtype, before any weights are loaded."""
    check_options(kernels, config)
    if kernels == "triton" and (reason := why_unusable(device, dtype)):
        raise ValueError(f"kernels='triton' cannot be used: {reason}")
    if config.recorder == "cuda" and device.type != "cuda":
        raise ValueError(f"recorder='cuda' needs a CUDA device, not {device}; try 'tape'")
    if dtype == torch.bfloat16 and not has_bfloat16(device):
        raise ValueError(f"{device} has no bfloat16; use dtype float32 or float16")


def wants_triton(kernels: str, device: torch.device) -> bool:
    return (AUTO[device.type][0] if kernels == "auto" else kernels) == "triton"


def start_engine(
    adapter: Adapter,
    tower: Tower,
    kernels: str,
    config: CaptureConfig,
    tuned: Tuned,
    fill: FillBuffers,
    progress: bool,
) -> Engine:
    engine = Engine(tower, _checked_kernels(tower, kernels, config, tuned, fill), fill)
    recorder = AUTO[tower.device.type][1] if config.recorder == "auto" else config.recorder
    if recorder == "none":
        return engine
    plans = plan_graphs(adapter, config)

    def capture() -> None:
        chosen = TapeRecorder() if recorder == "tape" else CudaRecorder(tower.device)
        engine.capture(chosen, plans, progress)
        check_graphs(engine)

    try:
        doing = f"capturing graphs of up to {plans[-1].budgets[-1]} tokens"
        failure = failure_reason(capture, f"{doing}; lower {_largest_setting(config)}")
    except BaseException:
        _release(engine)
        raise
    if failure:
        _release(engine)
        if config.recorder != "auto":
            raise SelfCheckError(f"recorder={config.recorder!r} failed at start-up: {failure}")
        _warn(f"CUDA graphs failed at start-up ({failure}); running without graphs")
    return engine


def _checked_kernels(
    tower: Tower, choice: str, config: CaptureConfig, tuned: Tuned, fill: FillBuffers
) -> dict[int, Kernels]:
    sizes = config.budgets(tower.spec)
    if sizes[-1] < LARGE_FRAME_TOKENS and Gpu.of(tower.device) and not tower.spec.tile:
        sizes.append(LARGE_FRAME_TOKENS)
    if wants_triton(choice, tower.device):
        if not (failure := why_unusable(tower.device, tower.dtype)):
            try:
                return select_kernels(tower, tower.target(uses_triton=True), sizes, tuned, fill)
            except SelfCheckError as error:
                failure = str(error)
        if choice == "triton":
            raise SelfCheckError(f"kernels='triton' failed at start-up: {failure}")
        _warn(f"the Triton kernels failed at start-up ({failure}); using kernels='torch'")
        tuned = untuned
    try:
        return select_kernels(tower, tower.target(uses_triton=False), sizes, tuned, fill)
    except SelfCheckError as error:
        raise SelfCheckError(f"kernels='torch' failed at start-up: {error}") from None


def _largest_setting(config: CaptureConfig) -> str:
    if config.token_budgets is not None:
        return "the largest of token_budgets"
    return "max_tokens" if config.item_tokens is None else "max_items"


def _release(engine: Engine) -> None:
    if engine.tower.device.type == "cuda":
        torch.cuda.current_stream().synchronize()  # the check's replays may still be running
    engine.release()
    release_cached_memory(engine.tower.device)


def release_cached_memory(device: torch.device) -> None:
    """Return unreferenced GPU memory to the driver."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _warn(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
