"""Check and time every candidate of every kernel, each alone."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import partial

import torch

from ..checkpoint import open_checkpoint
from ..errors import first_line
from ..kernels.triton_support import why_unusable
from .isolation import CANDIDATE_SECONDS, Attempt, run_isolated
from .kernel_cases import KernelCase, kernel_cases
from .report import Report, Results
from .settings import Settings
from .timing import time_candidates

logger = logging.getLogger(__name__)

LAUNCHES_PER_GRAPH = 20
_REFERENCE = "the fp32 reference"
# Errors that mean only that this GPU cannot run a candidate: cuDNN or FlashAttention has no kernel
# for the shape, or there is too little shared memory.
_UNAVAILABLE = ("out of resource", "No available kernel", "execution plans")


def measure_kernels(settings: Settings, report: Report) -> Results:
    if reason := why_unusable(settings.device, settings.dtype):
        raise ValueError(f"--kernels cannot run: {reason}")
    spec = open_checkpoint(settings.model, settings.revision, settings.subfolder).adapter.spec
    report.results["kernels"], announced = [], set[str]()

    def announce(attempt: Attempt) -> None:
        if attempt.during not in announced:
            announced.add(attempt.during)
            logger.info("measuring %s", attempt.during)

    cases = partial(kernel_cases, spec, settings.device, settings.dtype)
    run_isolated(partial(measure_cases, cases), report, announce)
    return report.results


def measure_cases(cases: Callable[[], Iterable[KernelCase]], report: Report) -> None:
    done = {(entry["kernel"], entry["shape"]) for entry in report.results["kernels"]}
    with torch.no_grad():
        for case in cases():
            if (case.kernel, case.shape) not in done:
                entry = {"kernel": case.kernel, "shape": case.shape, "shipped": case.shipped}
                report.results["kernels"].append(entry | {"candidates": _measure(case, report)})
                report.save()


def _measure(case: KernelCase, report: Report) -> Results:
    title, limit = f"{case.kernel}, {case.shape}", CANDIDATE_SECONDS[report.device.type]
    failed = {
        x["who"]
        for x in report.results["failures"]
        if x["during"] == title or (x["fatal"] and x["during"].startswith(f"{case.kernel},"))
    }
    rows: Results = {}
    exact = None
    if _REFERENCE not in failed:
        with report.attempt(_REFERENCE, title, limit):
            exact = case.case.fp32_result()
    if exact is None:
        return rows
    for name in (name for name in case.candidates if name not in failed):
        with report.attempt(name, title, limit):
            try:
                rows[name] = {"error": case.case.check(case.candidates[name], exact)}
            except Exception as error:
                if name == case.shipped or not any(sign in str(error) for sign in _UNAVAILABLE):
                    raise
                rows[name] = {"unavailable": first_line(error)}
    launches = {
        name: [partial(case.candidates[name], *(x.clone() for x in case.case.inputs))]
        for name, row in rows.items()
        if "error" in row
    }
    guard = partial(report.attempt, during=title, limit=limit)
    times = time_candidates(launches, report.device, LAUNCHES_PER_GRAPH, guard)
    return {
        name: row | {"us": times[name][0]} if name in times else row
        for name, row in rows.items()
        if name in times or "unavailable" in row
    }
