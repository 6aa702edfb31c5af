"""The start of a benchmark's JSON file: what ran, and on what."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..checkpoint import model_name
from .settings import Settings

# The JSON file's content, whose keys docs/performance.md lists. In those keys, `floor` is the
# roofline, and `contenders` are the implementations.
Results = dict[str, Any]
FORMAT = 1


def new_results(settings: Settings) -> Results:
    return {
        "format": FORMAT,
        "mode": settings.mode,
        "complete": False,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": model_name(settings.model, settings.subfolder),
        "device": settings.device.type,
        "dtype": str(settings.dtype).removeprefix("torch."),
        "config": asdict(settings.config),
        "hardware": _hardware(settings.device),
        "versions": _versions(),
        "commit": _commit(),
        "failures": [],
    }


def _hardware(device: torch.device) -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    hardware = {"cpu": cpu, "cores": os.cpu_count(), "threads": torch.get_num_threads()}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        capability = f"{gpu.major}.{gpu.minor}"
        hardware.update(gpu=gpu.name, gpu_mib=gpu.total_memory >> 20, capability=capability)
    return hardware


def _versions() -> dict[str, str | None]:
    versions = {
        "mm-encoder-graphs": __version__,
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
    }
    for package in ("torch", "triton", "transformers", "torchvision", "pillow"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _commit() -> str | None:
    """The commit, for a checkout only: an installed copy may be inside some other repository."""
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True)
            return done.stdout.strip()
    return None
