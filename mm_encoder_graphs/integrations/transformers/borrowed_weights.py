"""A transformers tower's own parameters, as the weights that a runtime reads.

A graph reads their own storage, so it sees in-place edits. Any other change shows in a snapshot
that is compared before each call, and only then is the tower examined in full.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ...adapters.base import Adapter
from ...tower.weights import Weights, borrow_weights
from .snapshot import Snapshot, storage_signatures
from .stock_causes import NeedsStockPath, StockTower, check_attention


class BorrowedWeights:
    """Call with the runtime's lock held. `on_move` runs when the borrowed weights go stale."""

    def __init__(self, visual: Any, adapter: Adapter, on_move: Callable[[], None]) -> None:
        self._visual, self._adapter, self._on_move = visual, adapter, on_move
        self._stock = StockTower(visual, adapter.weight_shapes())
        self._snapshot: Snapshot | None = None
        self._cause: str | None = None
        # Each tensor's storage signature, from the last time that the tower was supported.
        self._signatures: dict[str, object] = {}
        self._weights: Weights | None = None
        self._borrowed: list[Tensor] = []
        self._addresses: list[int] = []
        self._is_checked = False

    def current(self) -> Weights:
        """The borrowed weights. The same object is returned while graphs on it remain valid."""
        if not self._is_checked:
            self._check()
        if self._weights is None:
            tensors, spec = self._tensors(), self._adapter.spec
            frequencies = tensors[self._stock.frequencies].detach()
            names = self._adapter.record.weight_names
            self._weights = borrow_weights(spec, names, tensors, frequencies)
            self._borrowed = [*self._weights.named.values(), frequencies]
            self._addresses = list(map(Tensor.data_ptr, self._borrowed))
        return self._weights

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
            modules = dict(self._visual.named_modules(remove_duplicate=False))
            self._examine(modules)
            self._snapshot = Snapshot(list(modules.values()))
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
        self._snapshot, self._weights = None, None
        self._signatures, self._borrowed, self._addresses = {}, [], []
        self._on_move()

    def _tensors(self) -> dict[str, Tensor]:
        tensors = dict(self._visual.named_parameters(remove_duplicate=False))
        name = self._stock.frequencies
        return tensors | {n: buffer for n, buffer in self._visual.named_buffers() if n == name}
