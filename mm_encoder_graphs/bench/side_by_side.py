"""Check every contender on a workload, then time them in turns."""

from __future__ import annotations

import logging
import multiprocessing
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..capture.self_check import token_errors
from ..comparison import FLOAT32_TOLERANCE, HALF_PRECISION_FACTOR
from ..reference import exact_float32, run_transformers
from .contenders import Contender, Encode, Lineup
from .floor import count_flops, matrix_rate
from .profile import time_by_kernel
from .report import DeviceLost, Mismatch, Report, Results
from .settings import Settings
from .timing import Action, interleave, seconds_of, typical_seconds
from .workloads import Call, make_calls

logger = logging.getLogger(__name__)
CONVOLUTION = "convolution"  # transformers' patch embedding alone, timed in turn with the rest


def measure_side_by_side(settings: Settings, report: Report) -> Results:
    results, cleanup = report.results, ExitStack()
    results.setdefault("startup", {})
    results.setdefault("workloads", {})
    try:
        with torch.no_grad(), exact_float32(), tempfile.TemporaryDirectory() as folder:
            _measure(settings, report, Lineup(settings, cleanup), Path(folder))
    except DeviceLost as lost:
        # Only a new process gets a working device. It goes on without whoever failed.
        done = {*results["workloads"], *lost.args}
        rest = replace(
            settings,
            workloads=tuple(name for name in settings.workloads if name not in done),
            contenders=tuple(name for name in settings.contenders if name not in done),
        )
        if rest.workloads and rest.contenders and rest != settings:
            logger.error("the device is unusable; going on in a new process without %s", lost)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                report.results = fresh.submit(_resume, rest, report).result()
    else:
        cleanup.close()
    return report.results


def _resume(settings: Settings, report: Report) -> Results:
    if settings.device.type == "cuda":
        torch.cuda.set_device(settings.device)
    return measure_side_by_side(settings, report)


def _measure(settings: Settings, report: Report, lineup: Lineup, folder: Path) -> None:
    results, spec = report.results, lineup.adapter.spec
    if "matrix_tflops" not in results:
        results["matrix_tflops"] = matrix_rate(settings.device, settings.dtype) / 1e12
    contenders = {}
    for name in settings.contenders:
        with report.attempt(name, "start-up"):
            contenders[name] = lineup.build(name)
            if startup := contenders[name].startup:
                results["startup"][name] = startup
        report.save()

    for workload in settings.workloads:
        logger.info("measuring %s", workload)
        calls, judge = [], None
        with report.attempt(workload, "transformers' reference run"):
            calls = make_calls(
                workload, spec, lineup.preprocessor, settings.device, settings.dtype, folder
            )
            judge = Judge(lineup, calls)
        if judge is None:
            continue
        passes, rows = _checked_passes(report, workload, contenders, calls, judge)
        flops = sum(count_flops(spec, call.grids) for call in calls) / len(calls)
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
            if "transformers" in passes:
                embed = lineup.stock_tower.patch_embed
                passes[CONVOLUTION] = [partial(embed, call.pixels) for call in calls]
            times = interleave(passes, settings.device, settings.seconds, guard)
            entry |= _summarise(entry, times, rows)
        results["workloads"][workload] = entry
        report.save()


class Judge:
    """transformers' fp32 results for a pass, and how far from them a contender may be.

    No convolution runs here: where it is slow or broken, only its own contender should suffer.
    """

    def __init__(self, lineup: Lineup, calls: Sequence[Call]) -> None:
        def run(tower: Any) -> list[Tensor]:
            return [run_transformers(tower, c.pixels, torch.tensor(c.grids)) for c in calls]

        self._exact = run(lineup.exact_tower)
        self._is_float32 = calls[0].pixels.dtype == torch.float32
        if self._is_float32:
            self.allowed = [FLOAT32_TOLERANCE] * len(calls)
        else:
            theirs = map(self._error, run(lineup.matmul_tower), self._exact)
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
    judge: Judge,
) -> tuple[dict[str, Sequence[Action]], dict[str, Results]]:
    """The calls of each contender that is right, and what its check showed. This warms them up."""
    passes: dict[str, Sequence[Action]] = {}
    rows = {}
    for name, (bind, stats, _) in contenders.items():
        with report.attempt(name, workload):
            encodes: list[Encode] = []
            setup = partial(encodes.extend, map(bind, calls))
            row = {"setup_seconds": seconds_of(setup, calls[0].pixels.device), "padding": 0.0}
            before = stats() if stats else None
            row |= judge.check(encodes)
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
