"""Check every contender on a workload, then time them in turns."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.cases import token_errors
from .callers import make_requests, measure_concurrent
from .comparison import FLOAT32_TOLERANCE, HALF_PRECISION_FACTOR
from .contenders import Contender, ContenderFactory, Encode
from .floor import count_flops, matrix_rate
from .graph_baseline import convolution_of
from .isolation import DeviceLost, run_isolated
from .profile import time_by_kernel
from .reference import exact_float32, run_transformers
from .report import Mismatch, Report, Results
from .settings import CONCURRENT, Settings
from .timing import Action, interleave, seconds_of, typical_seconds
from .workloads import Call, make_calls

logger = logging.getLogger(__name__)
CONVOLUTION = "convolution"  # transformers' patch embedding alone, timed in turn with the rest


def measure_side_by_side(settings: Settings, report: Report) -> Results:
    report.results |= {"startup": {}, "workloads": {}}
    try:
        _measure_remaining(settings, report)
    except DeviceLost as culprit:
        logger.error("the device is unusable; going on in a new process without %s", culprit)
        run_isolated(partial(_measure_remaining, settings), report)
    return report.results


def _measure_remaining(settings: Settings, report: Report) -> None:
    done, cleanup = {*report.results["workloads"], *report.failed(fatally=True)}, ExitStack()
    done |= {CONCURRENT} & report.results.keys()
    remaining = replace(
        settings,
        workloads=tuple(name for name in settings.workloads if name not in done),
        contenders=tuple(name for name in settings.contenders if name not in done),
    )
    if remaining.workloads and remaining.contenders:
        with torch.no_grad(), exact_float32(), tempfile.TemporaryDirectory() as folder:
            _measure(remaining, report, ContenderFactory(settings, cleanup), Path(folder))
        cleanup.close()  # not after an error: a lost device cannot free anything


def _measure(settings: Settings, report: Report, factory: ContenderFactory, folder: Path) -> None:
    results, spec = report.results, factory.adapter.spec
    if "matrix_tflops" not in results:
        results["matrix_tflops"] = matrix_rate(settings.device, settings.dtype) / 1e12
    contenders = {}
    for name in settings.contenders:
        with report.attempt(name, "start-up"):
            contenders[name] = factory.build(name)
            if startup := contenders[name].startup:
                results["startup"][name] = startup
        report.save()

    for workload in settings.workloads:
        logger.info("measuring %s", workload)
        if workload == CONCURRENT:
            _measure_callers(report, factory, contenders.get("ours"), settings.seconds)
            continue
        calls, reference = [], None
        with report.attempt(workload, "transformers' reference run"):
            calls = make_calls(
                workload,
                factory.adapter,
                factory.preprocessor,
                settings.device,
                settings.dtype,
                folder,
            )
            reference = PassReference(factory, calls)
        if reference is None:
            continue
        passes, rows = _checked_passes(report, workload, contenders, calls, reference)
        flops = sum(count_flops(factory.adapter, call.grids) for call in calls) / len(calls)
        entry = {
            "calls": len(calls),
            "tokens": sum(spec.tokens(grid) for call in calls for grid in call.grids) / len(calls),
            "flops": flops,
            "floor_ms": flops / results["matrix_tflops"] / 1e9,
        }
        guard = partial(report.attempt, during=workload)
        if settings.profile:
            entry["profiles"] = {}
            for name, actions in passes.items():
                with guard(name):
                    entry["profiles"][name] = time_by_kernel(actions, settings.device)
        else:
            if "transformers" in passes and CONVOLUTION not in report.failed(fatally=True):
                embed = convolution_of(factory.stock_tower)
                passes[CONVOLUTION] = [partial(embed, call.pixels) for call in calls]
            times = interleave(passes, settings.device, settings.seconds, guard)
            entry |= _summarise(entry, times, rows)
        results["workloads"][workload] = entry
        report.save()


def _measure_callers(
    report: Report, factory: ContenderFactory, ours: Contender | None, seconds: float
) -> None:
    if ours is not None and ours.encoder is not None:
        with report.attempt(CONCURRENT, "the check or the timing"):
            requests, calls = make_requests(ours.encoder)
            check = PassReference(factory, calls).check
            report.results[CONCURRENT] = measure_concurrent(ours.encoder, requests, check, seconds)
        report.save()


class PassReference:
    """transformers' fp32 results for a pass, and how far from them a contender may be.

    No convolution runs here: where it is slow or broken, only its own contender should suffer.
    """

    def __init__(self, factory: ContenderFactory, calls: Sequence[Call]) -> None:
        def run(tower: Any) -> list[Tensor]:
            return [run_transformers(tower, c.pixels, torch.tensor(c.grids)) for c in calls]

        self._exact = run(factory.exact_tower)
        self._is_float32 = calls[0].pixels.dtype == torch.float32
        if self._is_float32:
            self.allowed = [FLOAT32_TOLERANCE] * len(calls)
        else:
            theirs = map(self._error, run(factory.matmul_tower), self._exact)
            self.allowed = [HALF_PRECISION_FACTOR * error for error in theirs]

    def _error(self, result: Tensor, exact: Tensor) -> float:
        if result.shape != exact.shape:
            raise Mismatch(f"the result has shape {list(result.shape)}, not {list(exact.shape)}")
        errors = token_errors(result, exact)
        return (errors.max() if self._is_float32 else errors.mean()).item()

    def check(self, encodes: Sequence[Encode]) -> dict[str, float]:
        """Run each call once. Returns the figures of the one that is nearest to its bound."""
        found = []
        for encode, exact, allowed in zip(encodes, self._exact, self.allowed, strict=True):
            error = self._error(torch.stack(list(encode())), exact)
            if not error <= allowed:
                raise Mismatch(f"{error:.2e} from transformers' fp32 result, over {allowed:.2e}")
            found.append({"error": error, "allowed": allowed})
        return max(found, key=lambda call: call["error"] - call["allowed"])


def _checked_passes(
    report: Report,
    workload: str,
    contenders: Mapping[str, Contender],
    calls: Sequence[Call],
    reference: PassReference,
) -> tuple[dict[str, Sequence[Action]], dict[str, Results]]:
    """The calls and check results of each contender that passes. The check also warms them up."""
    passes: dict[str, Sequence[Action]] = {}
    rows = {}
    for name, (bind, stats, *_) in contenders.items():
        with report.attempt(name, workload):
            encodes: list[Encode] = []
            setup = partial(encodes.extend, map(bind, calls))
            row = {"setup_seconds": seconds_of(setup, calls[0].pixels.device), "padding": 0.0}
            before = stats() if stats else None
            row |= reference.check(encodes)
            if stats and before:
                padded = stats().padded_tokens - before.padded_tokens
                row["padding"] = padded / (stats().real_tokens - before.real_tokens)
            passes[name], rows[name] = encodes, row
    return passes, rows


def _summarise(
    entry: Results, times: Mapping[str, np.ndarray], rows: Mapping[str, Results]
) -> Results:
    ms = {name: 1e3 * typical_seconds(samples) for name, samples in times.items()}
    summary: Results = {"contenders": {}}
    for name in (name for name in rows if name in times):
        p50, p99 = np.percentile(1e3 * times[name], (50, 99)).tolist()
        summary["contenders"][name] = {
            "ms": ms[name],
            "p50_ms": p50,
            "p99_ms": p99,
            "samples": times[name].size,
            "tokens_per_s": 1e3 * entry["tokens"] / ms[name],
            "floor_share": entry["floor_ms"] / ms[name],
            **rows[name],
        }
    if {CONVOLUTION, "transformers"} <= ms.keys():
        summary["convolution_share"] = ms[CONVOLUTION] / ms["transformers"]
    return summary
