"""How long things take. Every time is the host's clock, stopped once the device has finished."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ..engine.recorders import CudaRecorder

Action = Callable[[], Any]
# Runs each action, and returns the results of those that succeed: a journal's `attempt_each`.
RunEach = Callable[[Mapping[str, Action]], dict[str, Any]]
CPU = torch.device("cpu")
MIN_ROUNDS, USUAL_ROUNDS = 3, 10
SECONDS_PER_CANDIDATE = 0.15


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_of(action: Action, device: torch.device, repeats: int = 1) -> float:
    synchronize(device)
    began = time.perf_counter()
    for _ in range(repeats):
        action()
    synchronize(device)
    return (time.perf_counter() - began) / repeats


def sample_for(seconds: float, calls: Sequence[Action], device: torch.device) -> list[list[float]]:
    """Repeat a pass over `calls` for this long, at least once. Returns [passes, calls] of times."""
    samples, end = list[list[float]](), time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        samples.append([seconds_of(call, device) for call in calls])
    return samples


def run_each(actions: Mapping[str, Action]) -> dict[str, Any]:
    return {name: action() for name, action in actions.items()}


def time_in_turns(
    passes: Mapping[str, Sequence[Action]],
    device: torch.device,
    seconds: float,
    each: RunEach = run_each,
    min_rounds: int = MIN_ROUNDS,
) -> dict[str, np.ndarray]:
    """Each name's times as [passes, calls]. One that fails in any turn is left out.

    The order of turns rotates, so that drift in clock speed or load affects all equally. A turn
    lasts a fixed time, not one pass, so whatever is fast gets many samples.
    """
    samples: dict[str, list[list[float]]] = {name: [] for name in passes}
    turn = partial(sample_for, seconds / USUAL_ROUNDS / max(1, len(passes)), device=device)
    end, rounds = time.perf_counter() + seconds, 0
    while samples and (rounds < min_rounds or time.perf_counter() < end):
        names = list(samples)
        first = rounds % len(names)
        new = each({name: partial(turn, passes[name]) for name in names[first:] + names[:first]})
        samples = {name: samples[name] + new[name] for name in names if name in new}
        rounds += 1
    return {name: np.array(times) for name, times in samples.items()}


def typical_seconds(times: np.ndarray) -> float:
    """The mean of each call's median. One median over mixed sizes would ignore the large calls."""
    return float(np.median(times, axis=0).mean())


def percentiles(times: np.ndarray) -> dict[str, float]:
    p50, p99 = np.percentile(1e3 * times, (50, 99)).tolist()
    return {"p50_ms": p50, "p99_ms": p99, "samples": times.size}


def time_candidates(
    launches: Mapping[str, Sequence[Action]], device: torch.device, repeats: int, each: RunEach
) -> dict[str, list[float]]:
    """The median microseconds of each candidate's launches, timed in turns.

    On CUDA a launch runs `repeats` times back to back from a graph, without Python's overhead.
    On a CPU it runs once, since the interpreter's times say nothing of a GPU's.
    """
    if device.type != "cuda":
        return _microseconds(time_in_turns(launches, device, 0, each, min_rounds=1), 1)
    recorder = CudaRecorder(device)

    def repeated(launch: Action) -> None:
        for _ in range(repeats):
            launch()

    def record(actions: Sequence[Action]) -> list[Action]:
        return [recorder.record(partial(repeated, launch)) for launch in actions]

    replays = each({name: partial(record, actions) for name, actions in launches.items()})
    times = time_in_turns(replays, device, SECONDS_PER_CANDIDATE * len(replays), each)
    # Not in a `finally`: on a lost device this would raise too, and hide the first error.
    recorder.release()
    torch.cuda.empty_cache()  # a later capture could not reclaim this one's pool
    return _microseconds(times, repeats)


def _microseconds(times: Mapping[str, np.ndarray], repeats: int) -> dict[str, list[float]]:
    return {name: (1e6 * np.median(t, axis=0) / repeats).tolist() for name, t in times.items()}


def time_by_kernel(calls: Sequence[Action], device: torch.device) -> list[dict[str, Any]]:
    """One call's launches and microseconds by kernel, longest first; by operator on a CPU."""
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
