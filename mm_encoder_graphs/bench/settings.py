"""What a benchmark run measures. `--help` lists these names, so this file does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..engine.config import CaptureConfig

if TYPE_CHECKING:
    import torch

SINGLE_IMAGES = ("image-64", "image-256", "image-1024", "image-4096")
CONCURRENT = "concurrent"  # `submit` beside direct calls, for `ours` alone
WORKLOADS = (*SINGLE_IMAGES, "batch", "stream", "video", "jpeg", CONCURRENT, "image-16384")

# An implementation is a form of our encoder, or a baseline. `--contenders` chooses among them.
OURS = ("ours", "ours-eager", "ours-torch")
EAGER_BASELINES = ("transformers", "transformers-matmul")
FA3_BASELINES = ("graph-fa3", "graph-fa3-compiled")  # they stand in for vLLM's best path
GRAPH_BASELINES = ("graph", "graph-compiled", *FA3_BASELINES)
IMPLEMENTATIONS = (*OURS, *EAGER_BASELINES, *GRAPH_BASELINES)

# By device type. A CPU needs seconds for a small image, and the three in OURS are the same there.
DEFAULT_WORKLOADS = {"cuda": WORKLOADS[:-1], "cpu": SINGLE_IMAGES[:2]}
ALL_WORKLOADS_MIN_ARCHITECTURE = 90  # on older GPUs, the last workload can take an hour
DEFAULT_IMPLEMENTATIONS = {
    "cuda": tuple(name for name in IMPLEMENTATIONS if not name.endswith("-compiled")),
    "cpu": ("ours", *EAGER_BASELINES),
}
DEFAULT_SECONDS = {"cuda": 4.0, "cpu": 30.0}


@dataclass(frozen=True)
class Settings:
    mode: str  # speed, profile, kernels or host
    model: str
    config: CaptureConfig
    device: torch.device
    dtype: torch.dtype
    workloads: tuple[str, ...]
    implementations: tuple[str, ...]
    seconds: float  # of timing for each workload, shared by the implementations
    revision: str | None = None
    subfolder: str | None = None
