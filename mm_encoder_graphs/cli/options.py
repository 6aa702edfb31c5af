"""The arguments that the commands share."""

from __future__ import annotations

import argparse
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine.config import CaptureConfig

if TYPE_CHECKING:
    import torch

    from ..checkpoint import Checkpoint


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a checkpoint folder, a hub name, or random weights such as random:qwen3-vl-2b",
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--subfolder", help="the model's folder within MODEL, such as text_encoder")
    parser.add_argument(
        "--config",
        metavar="PROFILE",
        help="a capture profile: a TOML file, or a built-in one such as latency or throughput; "
        "default: the one that MM_ENCODER_GRAPHS names",
    )
    parser.add_argument("--device", help="default: cuda where there is one, else cpu")
    parser.add_argument(
        "--dtype", help="bfloat16, float16 or float32; default: the checkpoint's, float32 on a CPU"
    )


def add_kernels_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernels",
        choices=("auto", "triton", "torch"),
        default="auto",
        help="default: auto, which is triton on CUDA and torch on a CPU",
    )


def capture_config(args: argparse.Namespace) -> CaptureConfig:
    return CaptureConfig.from_file(args.config) if args.config else CaptureConfig.from_environment()


def open_model(
    args: argparse.Namespace, kernels: str, config: CaptureConfig
) -> tuple[Checkpoint, torch.device, torch.dtype]:
    """The checkpoint, with the device and dtype that an encoder would choose for it."""
    from ..checkpoint import open_checkpoint
    from ..engine import options

    device = options.checked_device(args.device)
    dtype = options.checked_dtype(args.dtype or "float32")
    kernels = "triton" if options.wants_triton(kernels, device) else "torch"
    options.check_options_for_device(kernels, config, device, dtype)
    checkpoint = open_checkpoint(args.model, args.revision, args.subfolder)
    if device.type == "cuda" and not args.dtype:  # only this needs the weights' files
        dtype = options.default_dtype(checkpoint.dtype, device)
    return checkpoint, device, dtype


def buffer_dtype(args: argparse.Namespace) -> torch.dtype:
    """Buffers are often sized away from their GPU, so the default is bf16 unless a CPU is named."""
    from ..engine.options import checked_dtype

    return checked_dtype(args.dtype or ("float32" if args.device == "cpu" else "bfloat16"))


def refuse_url(path: Path) -> None:
    # The rest of a URL may hold a secret. `Path` has made one slash of its two.
    if scheme := re.match(r"[a-z][a-z0-9+.-]+(::[a-z0-9]+)*:(?=/|$)", str(path), re.I):
        raise ValueError(f"cannot write to a URL ({scheme[0]}//...); name a local path")


def require_writable(path: Path) -> None:
    """Refuse now what would otherwise fail after minutes of work."""
    refuse_url(path)
    # The file is renamed into place, which would replace a device or a pipe.
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file; name a file to write")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
