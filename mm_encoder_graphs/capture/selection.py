"""Choose each size's kernels: the first of the tuned and default candidates to pass its check."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from functools import partial

from ..errors import FallbackWarning, SelfCheckError
from ..kernels.registry import Choice, Kernels, defaults, kernels_for, stages_of
from ..kernels.target import Target
from ..tower.layers import Tower
from .pixel_slices import FillBuffers
from .self_check import check_candidate, check_kernels, failure_reason

Tuned = Callable[[int], Choice]  # maps a size in tokens to the tuned choice; it may omit stages
_CHECKING = "checking the kernels; free some memory on the device"


def untuned(tokens: int) -> Choice:
    return {}


def select_kernels(
    tower: Tower, target: Target, sizes: Iterable[int], tuned: Tuned, fill: FillBuffers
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
        timed = tuned(tokens)
        choice = {}
        for stage in stages_of(target):
            best = [timed[stage]] if stage in timed else []
            choice[stage] = first_that_passes(stage, best + defaults(stage, target, rows))
        selected[tokens] = shared.setdefault(tuple(choice.values()), kernels_for(target, choice))

    together = partial(check_kernels, tower, target, shared.values(), fill)
    if not is_reference and (failure := failure_reason(together, _CHECKING)):
        raise SelfCheckError(failure)
    for (stage, name), failure in failures.items():
        if failure:
            message = f"{stage} {name} failed at start-up ({failure}); using a default kernel"
            warnings.warn(message, FallbackWarning, stacklevel=2)
    return selected
