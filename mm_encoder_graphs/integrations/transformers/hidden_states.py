"""The tower's hidden states, for a model that was asked only for its language model's.

A model passes `output_hidden_states=True` on to its tower. Hardly any caller reads what the tower
then returns, and a graph keeps only the last of it. So the call replays, and the stock tower runs
only if someone does read it.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...capture.tolerances import TOWER_TOLERANCE, token_errors

# On a GPU, transformers' fp32 tower runs its convolution in TF32, which has fp16's precision.
_GPU_TOLERANCE = TOWER_TOLERANCE | {torch.float32: TOWER_TOLERANCE[torch.float16]}


def is_called_by_model(tower_class: type) -> bool:
    """Whether a model's `forward` is calling the tower, and not a user who wants its states."""
    modeling = vars(sys.modules[tower_class.__module__])
    return any(
        frame.f_globals is modeling and "forward" in frame.f_code.co_name
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


class DeferredHiddenStates(Sequence[Tensor]):
    """`run_stock` repeats the call that gave `last_hidden_state`, on transformers' own tower."""

    def __init__(self, run_stock: Callable[[], Any], last_hidden_state: Tensor) -> None:
        super().__init__()
        self._run_stock, self._replayed = run_stock, last_hidden_state

    @cached_property
    def _states(self) -> tuple[Tensor, ...]:
        replayed = self._replayed
        with torch.no_grad(), torch.autocast(replayed.device.type, enabled=False):
            output = self._run_stock()
        errors = token_errors(output.last_hidden_state.to(replayed.device), replayed)
        allowed = (_GPU_TOLERANCE if replayed.is_cuda else TOWER_TOLERANCE)[replayed.dtype]
        # The median, because trained towers amplify rounding far more in a few rows.
        if errors.median() > allowed:
            raise RuntimeError(
                "the tower's hidden states are computed when first read, and the tower or the "
                "pixels have changed since the call; read them sooner, or get them from "
                "get_image_features(..., output_hidden_states=True)"
            )
        return output.hidden_states

    def __getitem__(self, index: Any) -> Any:
        return self._states[index]

    def __len__(self) -> int:
        return len(self._states)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return tuple, (self._states,)
