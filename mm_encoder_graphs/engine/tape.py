"""The recorder that gives a CUDA graph's frozen semantics on any device.

It records each operator with its Python scalars and the memory that it touches. A replay runs that
list, and none of the code that made it. Anything that would break a real capture raises.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .recorders import Replay

aten = torch.ops.aten
_UNWRITTEN = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__)


class CaptureError(RuntimeError):
    """The recorded code does something that a CUDA graph cannot hold."""


@dataclass(frozen=True)
class _Temporary:
    """A view of memory that an earlier operator on the tape allocates."""

    slot: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]  # offset, shape, strides

    def view(self, memory: dict[int, torch.UntypedStorage]) -> Tensor:
        storage = memory[self.slot]
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.geometry)


class _Call(NamedTuple):
    operator: Any
    arguments: Any  # (args, kwargs)
    allocates: list[tuple[int, int]]  # (index among the results, slot)
    frees: list[int]


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._slot_at: dict[int, int] = {}  # by address; a later allocation there replaces the slot
        self._last_call: dict[int, _Call] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        _refuse_uncapturable(func, args)
        arguments = tree_map_only(Tensor, self._freeze, (args, kwargs))
        # Like a real capture, skip the work where the caller needs no result from it.
        result = func(*args, **kwargs) if func._schema.returns else None

        call = _Call(func, arguments, [], [])
        given = {_address(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        touched = [self._slot_at[address] for address in given if address in self._slot_at]
        for index, value in enumerate(tree_leaves(result)):
            if isinstance(value, Tensor) and _address(value) not in given | {0}:
                slot = self._slot_at[_address(value)] = len(self._last_call)
                self._last_call[slot] = call
                call.allocates.append((index, slot))
        # View operators are not recorded: the calls that use a view store its geometry.
        if call.allocates or func._schema.is_mutable:
            self.calls.append(call)
            self._last_call.update(dict.fromkeys(touched, call))
        return result

    def _freeze(self, tensor: Tensor) -> Tensor | _Temporary:
        slot = self._slot_at.get(_address(tensor))
        if slot is None:
            return tensor.detach()  # keeps this memory, even if the tensor is rebound later
        geometry = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _Temporary(slot, tensor.dtype, geometry)

    def finish(self) -> list[_Call]:
        for slot, call in self._last_call.items():
            call.frees.append(slot)
        return self.calls


class _NoHostReads(TorchFunctionMode):
    """Refuses the host reads that, on a CPU, never reach the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            raise CaptureError(f"{func.__name__} reads a tensor on the host during capture")
        return func(*args, **(kwargs or {}))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _refuse_uncapturable(func: Any, args: Any) -> None:
    if func.overloadpacket in (aten.lift_fresh, aten.lift_fresh_copy):
        raise CaptureError("a tensor is made from Python data during capture")
    if torch.Tag.data_dependent_output in func.tags:
        raise CaptureError(f"{func} reads a tensor on the host during capture")
    if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        varies = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        varies = torch.Tag.dynamic_output_shape in func.tags
    if varies:
        raise CaptureError(f"{func} has a shape that depends on data during capture")


def _replay(calls: list[_Call]) -> None:
    memory: dict[int, torch.UntypedStorage] = {}
    for call in calls:
        args, kwargs = tree_map_only(
            _Temporary, lambda temporary: temporary.view(memory), call.arguments
        )
        results = tree_leaves(call.operator(*args, **kwargs))
        if call.operator.overloadpacket in _UNWRITTEN and results[0].is_floating_point():
            results[0].fill_(torch.nan)  # a graph's pool holds whatever the last replay left
        for index, slot in call.allocates:
            memory[slot] = results[index].untyped_storage()
        for slot in call.frees:
            del memory[slot]


class TapeRecorder:
    name = "tape"

    def __init__(self) -> None:
        self._tapes: list[list[_Call]] = []

    def record(self, run: Callable[[], None]) -> Replay:
        tape = _Tape()
        # Inference mode does not decompose composite operators, so `if tensor:` would go unnoticed.
        with torch.inference_mode(False), torch.no_grad(), _NoHostReads(), tape:
            run()
        calls = tape.finish()
        self._tapes.append(calls)
        return lambda: _replay(calls)

    def release(self) -> None:
        for calls in self._tapes:
            calls.clear()
        self._tapes.clear()
