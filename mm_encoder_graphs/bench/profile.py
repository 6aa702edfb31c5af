"""Where a pass spends its time: by kernel on CUDA, graphs included, and by operator on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from .timing import Action, synchronize


def time_by_kernel(calls: Sequence[Action], device: torch.device) -> list[dict[str, Any]]:
    """Launches and microseconds for one call, longest first."""
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with profile(activities=activities, acc_events=True) as profiler:
        for call in calls:
            call()
        synchronize(device)
    # An operator on the host also carries its kernels' time, which must not count twice.
    rows = [
        {
            "kernel": event.key,
            "launches": event.count / len(calls),
            "us": (event.self_device_time_total if on_gpu else event.self_cpu_time_total)
            / len(calls),
        }
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    ]
    if not rows:
        raise RuntimeError("the profiler saw no kernel; it needs CUPTI and the right to use it")
    return sorted(rows, key=lambda row: -row["us"])
