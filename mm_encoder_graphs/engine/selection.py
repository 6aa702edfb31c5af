"""Choose each size's kernels: the first of the tuned and default candidates to pass its check."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ..errors import SelfCheckError, warn_of_fallback
from ..kernels.registry import Kernels, defaults, kernels_for, stages_of
from ..kernels.target import Gpu, Target
from ..kernels.triton_support import why_unusable
from ..tower.layers import Tower
from ..tuning_tables import Table, find_table
from .config import CaptureConfig
from .options import wants_triton
from .self_check import check_candidate, check_kernels, failure_reason
from .transfer import Transfer

# If all budgets are below this size, kernels are chosen for it too, for frames that run eagerly.
LARGE_FRAME_TOKENS = 4096
_CHECKING = "checking the kernels; free some memory on the device"


def select_kernels(
    tower: Tower, option: str, config: CaptureConfig, transfer: Transfer
) -> tuple[dict[int, Kernels], Path | None]:
    """The checked kernels for each size in tokens, and the tuning table that they follow, if any.

    Where Triton's kernels fail, the option `auto` falls back to torch's.
    """
    sizes = config.budgets(tower.spec)
    if sizes[-1] < LARGE_FRAME_TOKENS and Gpu.of(tower.device) and not tower.spec.tile:
        sizes.append(LARGE_FRAME_TOKENS)
    target = tower.target(wants_triton(option, tower.device))
    table = find_table(tower.spec, target, tower.device)
    if target.uses_triton:
        if not (failure := why_unusable(tower.device, tower.dtype)):
            try:
                return _checked(
                    tower, target, sizes, table, transfer
                ), table.path if table else None
            except SelfCheckError as error:
                failure = str(error)
        if option == "triton":
            raise SelfCheckError(f"kernels='triton' failed at start-up: {failure}")
        warn_of_fallback(
            f"the Triton kernels failed at start-up ({failure}); using kernels='torch'"
        )
        target, table = tower.target(uses_triton=False), None
    try:
        return _checked(tower, target, sizes, table, transfer), table.path if table else None
    except SelfCheckError as error:
        raise SelfCheckError(f"kernels='torch' failed at start-up: {error}") from None


def _checked(
    tower: Tower, target: Target, sizes: Iterable[int], table: Table | None, transfer: Transfer
) -> dict[int, Kernels]:
    """Raises SelfCheckError if no candidate of a stage passes, or the chosen ones fail together."""
    is_reference = target.gpu is None and not target.uses_triton
    failures: dict[tuple[str, str], str | None] = {}

    def first_that_passes(stage: str, names: list[str]) -> str:
        for name in names:
            if (stage, name) not in failures:
                check = partial(check_candidate, tower, target, stage, name)
                failures[stage, name] = None if is_reference else failure_reason(check, _CHECKING)
            if not failures[stage, name]:
                return name
        raise SelfCheckError(f"{stage} {name}: {failures[stage, name]}")

    shared: dict[tuple[str, ...], Kernels] = {}
    selected = {}
    for tokens in sizes:
        rows = tower.spec.rows_for(tokens)
        timed = table.choice_at(tower.spec, target, tokens) if table else {}
        choice = {}
        for stage in stages_of(target):
            best = [timed[stage]] if stage in timed else []
            choice[stage] = first_that_passes(stage, best + defaults(stage, target, rows))
        selected[tokens] = shared.setdefault(tuple(choice.values()), kernels_for(target, choice))

    together = partial(check_kernels, tower, target, shared.values(), transfer)
    if not is_reference and (failure := failure_reason(together, _CHECKING)):
        raise SelfCheckError(failure)
    for (stage, name), failure in failures.items():
        if failure:
            warn_of_fallback(
                f"{stage} {name} failed at start-up ({failure}); using a default kernel"
            )
    return selected
