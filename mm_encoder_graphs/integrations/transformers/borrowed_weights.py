"""A transformers tower's own parameters, as the weights that an engine reads.

A graph reads their own storage, so it sees in-place edits. Any other change shows in a snapshot
that is compared before each call, and only then is the tower examined in full.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ...adapters.base import FUSED_LAYER, Adapter
from ...tower.layers import Tower
from ...tower.weights import WeightSource
from .snapshot import Snapshot, storage_signatures
from .stock_causes import NeedsStockPath, StockTower, check_attention


class BorrowedWeights:
    """Call with the engine's lock held. `on_move` runs when the borrowed weights go stale."""

    def __init__(self, holder: Any, adapter: Adapter, on_move: Callable[[], None]) -> None:
        self._holder, self._visual = holder, adapter.record.tower_in(holder)
        self._adapter, self._on_move = adapter, on_move
        self._stock = StockTower(adapter, self._visual)
        self._snapshot: Snapshot | None = None
        self._cause: str | None = None
        # Each tensor's storage signature, from the last time that the tower was supported.
        self._signatures: dict[str, object] = {}
        self._tower: Tower | None = None
        self._borrowed: list[Tensor] = []
        self._addresses: list[int] = []
        self._is_checked = False

    def current(self) -> Tower:
        """The tower on the borrowed weights: the same object while graphs on it remain valid."""
        if not self._is_checked:
            self._check()
        if self._tower is None:
            adapter, visual = self._adapter, self._visual
            tensors, shapes = self._tensors(), adapter.weight_shapes()
            for key in [key for key in tensors if FUSED_LAYER in key]:
                name = str(adapter.weight_name(key))
                tensors[name] = tensors[key].view(shapes[name])
            source = WeightSource(adapter.spec, visual.device, visual.dtype, borrowed=tensors)
            self._tower = Tower(adapter.record.parts, source)
            self._borrowed = [*source.weights.values(), *source.buffers.values()]
            self._addresses = list(map(Tensor.data_ptr, self._borrowed))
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
        # The snapshot can miss a storage that was freed in place, since the parameter's next
        # storage may get the same address.
        if list(map(Tensor.data_ptr, self._borrowed)) != self._addresses:
            self._invalidate()
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = None
            modules = self._named_modules()
            self._examine(modules)
            self._snapshot = Snapshot(list(modules.values()), self._holder)
        return self._snapshot

    def _check(self) -> Snapshot:
        snapshot = self.refresh()
        if self._cause is not None:
            raise NeedsStockPath(self._cause)
        check_attention(snapshot.configs)
        return snapshot

    def _examine(self, modules: dict[str, nn.Module]) -> None:
        tensors = self._tensors()
        signatures = dict(zip(tensors, storage_signatures(list(tensors.values())), strict=True))
        try:
            if self._visual not in (self._holder, *self._holder.children()):
                raise NeedsStockPath("the model's tower has been replaced; call accelerate again")
            self._stock.check_modules(modules)
            self._stock.check_tensors(tensors)
        except NeedsStockPath as error:
            self._cause = str(error)
            # A hook or a LoRA adapter moves no weight, so the graphs are kept for when it is gone.
            if not set(self._signatures.values()) <= set(signatures.values()):
                self._invalidate()
        else:
            self._cause = None
            if signatures != self._signatures:
                self._invalidate()
                self._signatures = signatures

    def _invalidate(self) -> None:
        self._snapshot, self._tower = None, None
        self._signatures, self._borrowed, self._addresses = {}, [], []
        self._on_move()

    def _roots(self) -> dict[str, nn.Module]:
        """The tower, and whatever now lies in the places of its head, by name in the holder."""
        tower, *head = self._adapter.record.held_modules or [""]
        children = dict(self._holder.named_children())
        return {tower: self._visual} | {name: children[name] for name in head if name in children}

    def _named_modules(self) -> dict[str, nn.Module]:
        return {
            name: module
            for prefix, root in self._roots().items()
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False)
        }

    def _tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for prefix, root in self._roots().items():
            tensors |= root.named_parameters(prefix, remove_duplicate=False)
            tensors |= (x for x in root.named_buffers(prefix) if x[0] in self._stock.buffers)
        return tensors
