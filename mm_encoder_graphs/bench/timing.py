"""Clocks. Every time is the host's wall clock, stopped once the device has finished."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from ..engine.recorders import CudaRecorder

Action = Callable[[], object]
Guard = Callable[[str], AbstractContextManager[Any]]
MIN_ROUNDS, PLANNED_ROUNDS = 3, 10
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


def interleave(
    passes: Mapping[str, Sequence[Action]],
    device: torch.device,
    seconds: float,
    guard: Guard = nullcontext,
    min_rounds: int = MIN_ROUNDS,
) -> dict[str, np.ndarray]:
    """Each contender's times as [passes, calls]. One whose error `guard` swallows is left out.

    Contenders take turns, in rotating order, so that drift in clock speed or load affects all
    equally. A turn lasts a fixed time, not one pass, so a fast contender gets many samples.
    """
    samples: dict[str, list[list[float]]] = {name: [] for name in passes}
    turn_seconds = seconds / PLANNED_ROUNDS / max(1, len(passes))
    end, rounds = time.perf_counter() + seconds, 0
    while samples and (rounds < min_rounds or time.perf_counter() < end):
        names = list(samples)
        first = rounds % len(names)
        for name in names[first:] + names[:first]:
            kept, turn_end = samples.pop(name), time.perf_counter() + turn_seconds
            with guard(name):
                while True:
                    kept.append([seconds_of(call, device) for call in passes[name]])
                    if time.perf_counter() >= turn_end:
                        break
                samples[name] = kept
        samples = {name: samples[name] for name in names if name in samples}
        rounds += 1
    return {name: np.array(times) for name, times in samples.items()}


def typical_seconds(times: np.ndarray) -> float:
    """The mean of each call's median. One median over mixed sizes would ignore the large calls."""
    return float(np.median(times, axis=0).mean())


def time_candidates(
    launches: Mapping[str, Sequence[Action]], device: torch.device, repeats: int, guard: Guard
) -> dict[str, list[float]]:
    """The median microseconds of each candidate's launches, taking turns as in `interleave`.

    On CUDA a launch runs `repeats` times back to back from a graph, without Python's overhead.
    On a CPU it runs once, since the interpreter's times say nothing of a GPU's.
    """
    if device.type != "cuda":
        return _microseconds(interleave(launches, device, 0, guard, min_rounds=1), 1)

    def repeated(launch: Action) -> None:
        for _ in range(repeats):
            launch()

    recorder, replays = CudaRecorder(device), {}
    for name, actions in launches.items():
        with guard(name):
            recorded = [recorder.record(partial(repeated, action)) for action in actions]
            synchronize(device)
            replays[name] = recorded
    times = interleave(replays, device, SECONDS_PER_CANDIDATE * len(replays), guard)
    # Not in a `finally`: on a lost device this would raise too, and hide the first error.
    recorder.release()
    torch.cuda.empty_cache()  # a later capture could not reclaim this one's pool
    return _microseconds(times, repeats)


def _microseconds(times: Mapping[str, np.ndarray], repeats: int) -> dict[str, list[float]]:
    return {name: (1e6 * np.median(t, axis=0) / repeats).tolist() for name, t in times.items()}


def median_seconds(action: Action, device: torch.device) -> float:
    # Several milliseconds for each sample make the one wait for the device negligible.
    repeats = 1 + int(0.005 / seconds_of(action, device))
    return statistics.median(seconds_of(action, device, repeats) for _ in range(3))
