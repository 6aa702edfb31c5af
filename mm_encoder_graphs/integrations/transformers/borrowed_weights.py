"""A transformers tower's own parameters, as the weights that an engine reads.

A graph reads their own storage, so it sees in-place edits. Any other change shows in a snapshot
that is compared before each call, and only then is the tower examined in full.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...adapters.base import FUSED_LAYER, Adapter
from ...tower.layers import Tower
from ...tower.weights import WeightSource
from .discovery import tower_class_of
from .stock_causes import NeedsStockPath, StockTower, is_library

_SIGNATURE = (type, Tensor.data_ptr, attrgetter("dtype"), attrgetter("shape"), Tensor.stride)


class BorrowedWeights:
    """Call with the engine's lock held. `on_move` runs when the borrowed weights go stale."""

    def __init__(self, holder: Any, adapter: Adapter, on_move: Callable[[], None]) -> None:
        self._holder, self._visual = holder, adapter.record.tower_in(holder)
        self._adapter, self._on_move = adapter, on_move
        self._stock = StockTower(adapter, self._visual)
        self._snapshot: Snapshot | None = None
        self._cause: str | None = None  # why the tower in the snapshot needs the stock path
        # Each tensor's storage signature, from the last time that the tower was supported.
        self._signatures: dict[str, object] = {}
        self._tower: Tower | None = None
        self._is_checked = False

    def current(self) -> Tower:
        """The tower on the borrowed weights: the same object while graphs on it remain valid."""
        if not self._is_checked:
            self._check()
        if self._tower is None:
            adapter, visual = self._adapter, self._visual
            tensors, shapes = self._tensors(self._named_modules()), adapter.weight_shapes()
            for key in [key for key in tensors if FUSED_LAYER in key]:
                name = str(adapter.weight_name(key))
                tensors[name] = tensors[key].view(shapes[name])
            source = WeightSource(adapter.spec, visual.device, visual.dtype, borrowed=tensors)
            self._tower = Tower(adapter.record.parts, source)
        return self._tower

    @contextmanager
    def checked(self) -> Iterator[list[Tensor]]:
        """Check once for several uses of `current`. Yields the tower's tensors."""
        tensors = self._check().tensors()
        self._is_checked = True
        try:
            yield tensors
        finally:
            self._is_checked = False

    def refresh(self) -> Snapshot:
        """Detect changes to the tower, and release weights that the model no longer has."""
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = None  # in case the examination is interrupted
            modules = self._named_modules()
            self._examine(modules)
            self._snapshot = Snapshot(list(modules.values()), self._holder)
        return self._snapshot

    def _check(self) -> Snapshot:
        snapshot = self.refresh()
        if self._cause is not None:
            raise NeedsStockPath(self._cause)
        return snapshot

    def _examine(self, modules: dict[str, nn.Module]) -> None:
        tensors = self._tensors(modules)
        signatures = dict(zip(tensors, _storage_signatures(list(tensors.values())), strict=True))
        try:
            if self._visual not in (self._holder, *self._holder.children()):
                raise NeedsStockPath("the model's tower has been replaced; call accelerate again")
            self._stock.check_modules(modules)
            self._stock.check_tensors(tensors)
            self._cause, has_moved = None, signatures != self._signatures
        except NeedsStockPath as error:
            # A hook or a LoRA adapter moves no weight, so the graphs are kept for when it is gone.
            has_moved = not set(self._signatures.values()) <= set(signatures.values())
            self._cause, signatures = str(error), {}
        if has_moved:
            self._tower, self._signatures = None, signatures
            self._on_move()

    def _named_modules(self) -> dict[str, nn.Module]:
        """The tower's modules, then whatever now lies in the places of its head."""
        tower, *head = self._adapter.record.held_modules or [""]
        children = dict(self._holder.named_children())
        roots = {tower: self._visual} | {name: children[name] for name in head if name in children}
        return {
            name: module
            for prefix, root in roots.items()
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False)
        }

    def _tensors(self, modules: dict[str, nn.Module]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for prefix, module in modules.items():
            tensors |= module.named_parameters(prefix, recurse=False, remove_duplicate=False)
            buffers = module.named_buffers(prefix, recurse=False)
            tensors |= {name: buffer for name, buffer in buffers if name in self._stock.buffers}
        return tensors


class Snapshot:
    """All that a tower's code reads. It holds no parameter, so one that is replaced is freed.

    `modules` starts with the tower. `holder` is the module that has the head as a child; only its
    list of children is watched.
    """

    def __init__(self, modules: list[Any], holder: Any) -> None:
        classes = {tower_class_of(modules[0]), *map(type, modules)}
        files = {sys.modules[cls.__module__] for cls in classes if is_library(cls.__module__)}
        configs = {id(m.config): m.config for m in modules if "config" in vars(m)}
        self._modules = modules
        # Live views, so that reading them all again runs no Python for each module.
        self._views = [
            *(vars(owner).values() for owner in (*modules, *configs.values(), *classes, *files)),
            # `vars` is copied, since another thread may add an attribute or close the encoder.
            *(value for m in modules for value in list(vars(m).values()) if type(value) is list),
            *(m._modules.values() for m in (*modules, holder)),
            *(m._forward_hooks.values() for m in modules[1:]),
            *(m._forward_pre_hooks.values() for m in modules[1:]),
            ALL_ATTENTION_FUNCTIONS.values(),
        ]
        self._tensor_views = [d.values() for m in modules for d in (m._parameters, m._buffers)]
        self._objects, self._signatures = self._read()

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in chain.from_iterable(self._tensor_views) if tensor is not None]

    def is_current(self) -> bool:
        objects, signatures = self._read()
        return (
            len(objects) == len(self._objects)
            and all(map(is_, objects, self._objects))
            and signatures == self._signatures
        )

    def _read(self) -> tuple[list[object], list[object]]:
        objects = [*map(type, self._modules), *chain.from_iterable(self._views)]
        return objects, _storage_signatures(self.tensors())


def _storage_signatures(tensors: list[Tensor]) -> list[object]:
    """Each tensor's storage, type, address, dtype, shape and strides.

    The address alone would not do: after a storage is freed in place, the parameter's next one may
    get the same. A borrowed storage's object stays alive, so its `id` is never reused. A sharded,
    sparse or traced tensor has no memory of its own, and gets None.
    """
    if set(map(type, tensors)) <= {nn.Parameter, Tensor}:
        with suppress(RuntimeError):
            storages = map(id, map(Tensor.untyped_storage, tensors))
            return list(zip(storages, *(map(read, tensors) for read in _SIGNATURE), strict=True))
    return [None] if len(tensors) == 1 else [_storage_signatures([each])[0] for each in tensors]
