"""Check our encoder and the baselines on each workload, then time or profile them in turns."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from ..engine.cases import Expected
from .callers import measure_concurrent
from .graph_baseline import convolution_of
from .implementations import Encode, Implementation, LoadedModel
from .isolation import Journal, run_isolated
from .reference import check_pass, exact_float32
from .results import Results
from .roofline import count_flops, matrix_rate
from .settings import CONCURRENT, Settings
from .timing import Action, percentiles, seconds_of, time_by_kernel, time_in_turns, typical_seconds
from .workloads import Call, make_calls

logger = logging.getLogger(__name__)
CONVOLUTION = "convolution"  # transformers' patch embedding alone, timed in turn with the rest
# Enough to compile every shape of a workload. A CPU has no limit, since one call can take hours.
GPU_ATTEMPT_SECONDS = 1800


def measure_speed(settings: Settings, journal: Journal) -> None:
    journal.results |= {"startup": {}, "workloads": {}}
    if settings.device.type == "cuda":
        journal.limit = GPU_ATTEMPT_SECONDS + settings.seconds
    with tempfile.TemporaryDirectory() as folder:
        run_isolated(partial(_measure, settings, Path(folder)), journal)


@torch.no_grad()
@exact_float32()
def _measure(settings: Settings, folder: Path, journal: Journal) -> None:
    results, model = journal.results, LoadedModel(settings)
    if "matrix_tflops" not in results:
        results["matrix_tflops"] = matrix_rate(settings.device, settings.dtype) / 1e12
    builders = {name: partial(model.build, name) for name in settings.implementations}
    built = journal.attempt_each(builders, "start-up")
    results["startup"] |= {name: each.startup for name, each in built.items() if each.startup}
    journal.save()

    done = {*results["workloads"], *results.keys() & {CONCURRENT}}
    for name in (name for name in settings.workloads if built and name not in done):
        logger.info("measuring %s", name)
        if name != CONCURRENT:
            if entry := _measure_workload(name, built, model, settings, folder, journal):
                results["workloads"][name] = entry
        elif "ours" in built and (encoder := built["ours"].encoder):
            measure = partial(measure_concurrent, encoder, model.expected, settings.seconds)
            if entry := journal.attempt(name, "the check or the timing", measure):
                results[name] = entry
        journal.save()


def _measure_workload(
    workload: str,
    built: Mapping[str, Implementation],
    model: LoadedModel,
    settings: Settings,
    folder: Path,
    journal: Journal,
) -> Results | None:
    def prepare() -> tuple[list[Call], list[Expected]]:
        like = settings.device, settings.dtype
        calls = make_calls(workload, model.adapter, model.preprocessor, *like, folder)
        return calls, [model.expected(call) for call in calls]

    if not (prepared := journal.attempt(workload, "transformers' reference run", prepare)):
        return None
    calls, expected = prepared
    each, device = partial(journal.attempt_each, during=workload), settings.device
    flops = fmean(count_flops(model.adapter, call.grids) for call in calls)
    entry: Results = {
        "calls": len(calls),
        "tokens": fmean(sum(map(model.adapter.spec.tokens, call.grids)) for call in calls),
        "flops": flops,
        "floor_ms": flops / journal.results["matrix_tflops"] / 1e9,  # the roofline
    }
    checked = each({name: partial(_check, built[name], calls, expected) for name in built})
    passes: dict[str, Sequence[Action]] = {name: encodes for name, (encodes, _) in checked.items()}
    if settings.mode == "profile":
        profiles = each({name: partial(time_by_kernel, passes[name], device) for name in passes})
        return entry | {"profiles": profiles}
    if "transformers" in passes:
        passes[CONVOLUTION] = [_convolution_alone(model, call) for call in calls]
    times = time_in_turns(passes, device, settings.seconds, each)
    entry["contenders"] = {
        name: _speed(times[name], entry) | row
        for name, (_, row) in checked.items()
        if name in times
    }
    if {CONVOLUTION, "transformers"} <= times.keys():
        whole = typical_seconds(times["transformers"])
        entry["convolution_share"] = typical_seconds(times[CONVOLUTION]) / whole
    return entry


def _check(
    implementation: Implementation, calls: Sequence[Call], expected: Sequence[Expected]
) -> tuple[list[Encode], Results]:
    """Set up each call and check its result, which also warms it up."""
    encodes, encoder = list[Encode](), implementation.encoder
    set_up = partial(encodes.extend, map(implementation.bind, calls))
    row = {"setup_seconds": seconds_of(set_up, calls[0].pixels.device), "padding": 0.0}
    before = encoder.stats() if encoder else None
    row |= check_pass((encode() for encode in encodes), expected)
    if encoder and before:
        after = encoder.stats()
        padded = after.padded_tokens - before.padded_tokens
        row["padding"] = padded / (after.real_tokens - before.real_tokens)
    return encodes, row


def _convolution_alone(model: LoadedModel, call: Call) -> Action:
    (_, convolution), pixels = convolution_of(model.stock_tower), call.pixels
    if pixels.ndim == 2:  # flat patches
        pixels = pixels.view(-1, *convolution.weight.shape[1:])
    return partial(convolution, pixels)


def _speed(times: np.ndarray, entry: Results) -> Results:
    ms = 1e3 * typical_seconds(times)
    return {
        "ms": ms,
        **percentiles(times),
        "tokens_per_s": 1e3 * entry["tokens"] / ms,
        "floor_share": entry["floor_ms"] / ms,
    }
