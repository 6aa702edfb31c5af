"""The arguments that the commands share."""

import argparse
import re
import tempfile
from pathlib import Path

from ..engine.config import CaptureConfig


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
