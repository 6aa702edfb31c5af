"""A run's results, saved as they come, so that no later failure can lose them."""

from __future__ import annotations

import json
import logging
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..errors import first_line
from .settings import Settings
from .timing import synchronize

logger = logging.getLogger(__name__)
Results = dict[str, Any]  # as in the JSON file; docs/benchmark.md lists the keys
FORMAT = 1


class Mismatch(Exception):
    """A result is wrong, so its time would mean nothing."""


class DeviceLost(Exception):
    """A failure left CUDA unusable in this process. The argument names who failed."""


class Report:
    def __init__(self, mode: str, settings: Settings, path: Path | None) -> None:
        self._path, self._device = path, settings.device
        self.results: Results = {
            "format": FORMAT,
            "mode": mode,
            "complete": False,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "model": settings.model,
            "device": settings.device.type,
            "dtype": str(settings.dtype).removeprefix("torch."),
            "config": asdict(settings.config),
            "hardware": _hardware(settings.device),
            "versions": _versions(),
            "commit": _commit(),
            "failures": [],
        }

    def save(self) -> None:
        if self._path is not None:
            partial = self._path.with_name(f"{self._path.name}.partial")
            partial.write_text(json.dumps(self.results, indent=1) + "\n", encoding="utf-8")
            partial.replace(self._path)

    @contextmanager
    def attempt(self, who: str, during: str) -> Iterator[None]:
        """Record a failure of the body and go on, unless it took the device with it."""
        try:
            yield
            synchronize(self._device)  # or the next in line would get the blame
        except Exception as error:
            logger.error("%s failed in %s", who, during, exc_info=True)
            failure = {"who": who, "during": during, "error": first_line(error)}
            self.results["failures"].append(failure)
            self.save()
            if not device_works(self._device):
                raise DeviceLost(who) from error


def device_works(device: torch.device) -> bool:
    # A bad memory access makes every later call fail. A broken capture can leave the default
    # generator believing that it is still being captured, which only a random draw shows.
    try:
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True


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
    """Only a checkout has one: an installed copy may lie inside some other repository."""
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True)
            return done.stdout.strip()
    return None
