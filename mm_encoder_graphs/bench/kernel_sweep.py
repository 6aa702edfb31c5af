"""Check and time every candidate of every kernel."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ..capture.self_check import token_errors
from ..checkpoint import open_checkpoint
from ..errors import first_line
from ..kernels.triton_support import why_unusable
from .kernel_cases import Case, Launch, kernel_cases
from .report import DeviceLost, Mismatch, Report, Results
from .settings import Settings
from .timing import kernel_seconds

logger = logging.getLogger(__name__)

# On the worst row's relative distance from fp32: a few roundings of the dtype.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
# What a candidate may lack on some card, without anything being wrong: shared memory for a Triton
# config, or a kernel of cuDNN or FlashAttention for this shape.
_UNAVAILABLE = ("out of resource", "No available kernel", "execution plans")


def measure_kernels(settings: Settings, report: Report) -> Results:
    if reason := why_unusable(settings.device, settings.dtype):
        raise ValueError(f"--kernels cannot run: {reason}")
    spec = open_checkpoint(settings.model, settings.revision).adapter.spec
    report.results["kernels"] = []
    with suppress(DeviceLost), torch.no_grad():  # the failure itself is in the report
        for case in kernel_cases(spec, settings.device, settings.dtype):
            _measure_case(case, settings, report)
    return report.results


def _measure_case(case: Case, settings: Settings, report: Report) -> None:
    title = f"{case.kernel}, {case.shape}"
    rows: Results = {}
    logger.info("measuring %s", title)
    entry = {"kernel": case.kernel, "shape": case.shape, "shipped": case.shipped}
    report.results["kernels"].append(entry | {"candidates": rows})
    exact = _result(case.reference, [x.to(torch.float32, copy=True) for x in case.inputs])
    for name, launch in case.candidates.items():
        with report.attempt(name, title):
            try:
                rows[name] = _measure_candidate(launch, case, exact, settings)
            except Exception as error:
                if name == case.shipped or not any(sign in str(error) for sign in _UNAVAILABLE):
                    raise
                rows[name] = {"unavailable": first_line(error)}
    report.save()


def _measure_candidate(launch: Launch, case: Case, exact: Tensor, settings: Settings) -> Results:
    inputs = [x.clone() for x in case.inputs]
    error = token_errors(_result(launch, inputs).reshape(exact.shape), exact).max().item()
    if not error <= TOLERANCE[settings.dtype]:
        raise Mismatch(f"{error:.2e} from the fp32 result, over {TOLERANCE[settings.dtype]:g}")
    return {"us": 1e6 * kernel_seconds(partial(launch, *inputs), settings.device), "error": error}


def _result(launch: Launch, inputs: list[Tensor]) -> Tensor:
    returned = launch(*inputs)
    return inputs[-1] if returned is None else returned
