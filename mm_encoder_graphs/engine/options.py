"""Check the device, dtype, kernels and recorder that a caller asks for, and settle the defaults."""

from __future__ import annotations

import logging

import torch

from ..kernels.target import has_bfloat16
from ..kernels.triton_support import why_unusable
from .config import CaptureConfig

logger = logging.getLogger(__name__)

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
KERNEL_CHOICES = ("auto", "triton", "torch")
# The first kernels and recorder that `auto` tries.
AUTO = {"cuda": ("triton", "cuda"), "cpu": ("torch", "none")}


def checked_device(device: torch.device | str | int | None) -> torch.device:
    """Return the device with an explicit CUDA index, since the current device may change."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be like 'cpu' or 'cuda:0', not {device!r}") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise ValueError(f"device must be a CPU or a CUDA device, not {chosen}")
    if (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device {chosen} does not exist: torch sees {count} CUDA devices")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())


def checked_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return DTYPES[name]


def default_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype to run in when the caller names none. `stored` is the checkpoint's dtype."""
    if device.type != "cuda":
        return torch.float32
    if stored == torch.bfloat16 and not has_bfloat16(device):
        logger.warning(
            "%s has no bfloat16, so the tower runs in float32; "
            "float16 is faster there, but some trained towers overflow it",
            device,
        )
        return torch.float32
    return stored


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


def recorder_name(config: CaptureConfig, device: torch.device) -> str:
    return AUTO[device.type][1] if config.recorder == "auto" else config.recorder
