"""The tower's hidden states, for a model that was asked only for its language model's.

A model passes `output_hidden_states=True` on to its tower. Hardly any caller reads what the tower
then returns, and a graph keeps only the last hidden state. So the call replays, and the stock tower
runs only if someone reads the states.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...adapters import MODEL_TYPES
from ...engine.cases import TOWER_TOLERANCE, token_errors
from .stock_causes import NeedsStockPath

States = tuple[Any, ...]  # tensors, and None for those that a selection leaves out

# The modeling files of all model types, since Cosmos 3 calls Qwen3-VL's tower from its own file.
_MODELING = {f"transformers.models.{name}.modeling_{name}" for name in MODEL_TYPES}
# On a GPU, transformers' fp32 tower runs its convolution in TF32, which has fp16's precision.
_GPU_TOLERANCE = TOWER_TOLERANCE | {torch.float32: TOWER_TOLERANCE[torch.float16]}


def check_deferrable(is_for_the_head: bool) -> None:
    """Raise NeedsStockPath unless the hidden states can be deferred.

    Only the call stack tells a model's `forward` from a user who wants the tower's states. With
    `is_for_the_head`, the model asks for them on every call, and reads the one that we have.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if not is_for_the_head and not any(
        frame.f_globals.get("__name__") in _MODELING and "forward" in frame.f_code.co_name
        for frame in frames
    ):
        raise NeedsStockPath("the call asks the tower itself for output_hidden_states")
    # torch.compile reads a tuple's storage and not its methods, so it cannot take a DeferredTuple.
    if any(frame.f_code.co_name == "compile_wrapper" for frame in frames):
        raise NeedsStockPath("a compiled model is asked for output_hidden_states")


def defer_hidden_states(
    run_stock: Callable[[], Any], inputs: list[Tensor], output: Any, known: Mapping[int, Tensor]
) -> DeferredTuple:
    """`run_stock` repeats the call that made `output` from `inputs`, weights included.

    The states that are `known`, by index, can be read without that.
    """
    versions = _versions(inputs)
    field = "last_hidden_state" if output.get("pooler_output") is None else "pooler_output"
    embeddings = output[field].detach().clone()  # the caller may edit its own

    def compute() -> States:
        if _versions(inputs) == versions:
            with torch.no_grad(), torch.autocast(embeddings.device.type, enabled=False):
                output = run_stock()
            # Version counters miss edits through `.data`, and changes of code or settings, so
            # compare the results too. Use the median, because trained towers amplify rounding far
            # more in a few tokens.
            error = token_errors(output[field].to(embeddings.device), embeddings).median()
            tolerance = _GPU_TOLERANCE if embeddings.is_cuda else TOWER_TOLERANCE
            if not error > tolerance[embeddings.dtype]:
                return output.hidden_states
        raise RuntimeError(
            "the tower's hidden states are computed when first read, and the tower or the pixels "
            "have changed since the call; read them sooner, or get them from "
            "get_image_features(..., output_hidden_states=True)"
        )

    return DeferredTuple.of(compute, known)


def _versions(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


class _Placeholder:
    """The item that C code sees in a DeferredTuple. It intercepts `torch.stack` and the like."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(DeferredTuple, tuple, (args, kwargs or {}))
        return function(*args, **kwargs)


def _delegate(name: str) -> Any:
    return lambda self, *args: getattr(self.compute(), name)(*args)


class DeferredTuple(tuple[Any, ...]):
    """A tuple whose items are computed on first read. Trainer accepts no other container."""

    compute: Callable[[], States]
    known: Mapping[int, Tensor]

    def __new__(cls, items: Iterable[Any] = ()) -> Any:
        return tuple(items)  # code that maps over nested outputs rebuilds each as `type(x)(...)`

    @classmethod
    def of(cls, compute: Callable[[], States], known: Mapping[int, Tensor]) -> DeferredTuple:
        deferred = tuple.__new__(cls, [_Placeholder()])
        deferred.compute, deferred.known = cache(compute), known
        return deferred

    def to(self, *args: Any, **kwargs: Any) -> DeferredTuple:
        """Defer the move too. A dispatch hook moves every output, and would otherwise read it."""
        move = partial(tree_map_only, Tensor, lambda x: x.to(*args, **kwargs))
        return self.of(lambda: move(self.compute()), move(self.known))

    def __getitem__(self, index: Any) -> Any:
        is_known = isinstance(index, int) and index in self.known
        return self.known[index] if is_known else self.compute()[index]

    __iter__, __len__ = map(_delegate, ("__iter__", "__len__"))
    __add__, __mul__, __rmul__ = map(_delegate, ("__add__", "__mul__", "__rmul__"))
    __contains__, index, count = map(_delegate, ("__contains__", "index", "count"))
    __eq__, __ne__, __hash__ = map(_delegate, ("__eq__", "__ne__", "__hash__"))

    def __radd__(self, other: States) -> States:
        return other + self.compute()

    def __repr__(self) -> str:
        return "(hidden states that are computed when read)"

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[States]]:
        return tuple, (self.compute(),)
