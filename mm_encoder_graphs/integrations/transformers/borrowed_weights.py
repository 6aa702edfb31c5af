"""A transformers tower's own parameters, as the weights that a runtime reads.

A graph reads them where they lie, so it sees in-place edits. Any other change shows in a snapshot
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
    """Its user holds the runtime's lock. `on_move` is called once lent weights are out of date."""

    def __init__(self, visual: Any, adapter: Adapter, on_move: Callable[[], None]) -> None:
        self._visual, self._adapter, self._on_move = visual, adapter, on_move
        self._stock = StockTower(visual, adapter.weight_shapes())
        self._snapshot: Snapshot | None = None
        self._cause: str | None = None
        self._places: dict[str, object] = {}  # of the tensors when the tower was last supported
        self._weights: Weights | None = None
        self._lent: list[Tensor] = []
        self._addresses: list[int] = []
        self._is_checked = False

    def current(self) -> Weights:
        """The same object for as long as graphs on it stay right."""
        if not self._is_checked:
            self._check()
        if self._weights is None:
            tensors, spec = self._tensors(), self._adapter.spec
            frequencies = tensors[self._stock.frequencies].detach()
            names = self._adapter.record.weight_names
            self._weights = borrow_weights(spec, names, tensors, frequencies)
            self._lent = [*self._weights.named.values(), frequencies]
            self._addresses = list(map(Tensor.data_ptr, self._lent))
        return self._weights

    @contextmanager
    def checked(self) -> Iterator[list[Tensor]]:
        """Check once for several uses of `current`. Gives the tower's tensors."""
        tensors = self._check().tensors()
        self._is_checked = True
        try:
            yield tensors
        finally:
            self._is_checked = False

    def refresh(self) -> Snapshot:
        """Notice what has changed, and let go of weights that the model no longer has."""
        # A storage that is freed in place leaves its address free for the parameter's next one.
        if list(map(Tensor.data_ptr, self._lent)) != self._addresses:
            self._moved()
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
        places = dict(zip(tensors, storage_signatures(list(tensors.values())), strict=True))
        try:
            self._stock.check_modules(modules)
            self._stock.check_tensors(tensors)
        except NeedsStockPath as error:
            self._cause = str(error)
            # A hook or an adapter leaves the weights where they are, and the graphs serve again.
            if not set(self._places.values()) <= set(places.values()):
                self._moved()
        else:
            self._cause = None
            if places != self._places:
                self._moved()
                self._places = places

    def _moved(self) -> None:
        self._snapshot, self._weights = None, None
        self._places, self._lent, self._addresses = {}, [], []
        self._on_move()

    def _tensors(self) -> dict[str, Tensor]:
        tensors = dict(self._visual.named_parameters(remove_duplicate=False))
        name = self._stock.frequencies
        return tensors | {n: buffer for n, buffer in self._visual.named_buffers() if n == name}
