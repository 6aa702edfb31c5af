"""A transformers tower's own parameters, as the weights that a runtime reads.

A graph reads them where they lie, so it sees in-place edits. Any other change shows in a snapshot
that is compared before each call, and only then is the tower examined in full.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn

from ...adapters.base import Adapter
from ...tower.weights import Weights, borrow_weights
from .discovery import tower_class_of
from .stock_causes import NeedsStockPath, StockTower, check_attention


class _Snapshot:
    """Tells quickly whether anything that the tower's code reads may have changed.

    It holds no parameter, so weights that leave the model are freed.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        classes = {tower_class_of(modules[0]), *map(type, modules)}
        files = {sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules}
        self.configs = list(
            {id(m.config): m.config for m in modules if "config" in vars(m)}.values()
        )
        self._modules = modules
        self._views = [
            *(vars(owner).values() for owner in (*modules, *self.configs, *classes, *files)),
            *(value for m in modules for value in vars(m).values() if type(value) is list),
            *(m._modules.values() for m in modules),
            *(m._forward_hooks.values() for m in modules[1:]),
            *(m._forward_pre_hooks.values() for m in modules[1:]),
        ]
        self._tensor_views = [
            tensors.values() for m in modules for tensors in (m._parameters, m._buffers) if tensors
        ]
        self._objects, self._places = self._read()

    def tensors(self) -> Iterator[Any]:
        return chain.from_iterable(self._tensor_views)

    def is_current(self) -> bool:
        objects, places = self._read()
        return (
            len(objects) == len(self._objects)
            and all(map(is_, objects, self._objects))
            and places == self._places
        )

    def _read(self) -> tuple[list[object], list[object]]:
        objects = [*map(type, self._modules), *chain.from_iterable(self._views)]
        return objects, list(map(_place, self.tensors()))


class BorrowedWeights:
    """Its user holds the runtime's lock. `on_move` is called once lent weights are out of date."""

    def __init__(self, visual: Any, adapter: Adapter, on_move: Callable[[], None]) -> None:
        self._visual, self._adapter, self._on_move = visual, adapter, on_move
        self._stock = StockTower(visual, adapter.weight_shapes())
        self._snapshot: _Snapshot | None = None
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
    def checked(self) -> Iterator[Iterator[Tensor]]:
        """Check once for several uses of `current`. Gives the tower's tensors."""
        tensors = self._check().tensors()
        self._is_checked = True
        try:
            yield (tensor for tensor in tensors if tensor is not None)
        finally:
            self._is_checked = False

    def refresh(self) -> _Snapshot:
        """Notice what has changed, and let go of weights that the model no longer has."""
        # A storage that is freed in place leaves its address free for the parameter's next one.
        if list(map(Tensor.data_ptr, self._lent)) != self._addresses:
            self._moved()
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = None
            modules = dict(self._visual.named_modules(remove_duplicate=False))
            self._examine(modules)
            self._snapshot = _Snapshot(list(modules.values()))
        return self._snapshot

    def close(self) -> None:
        self._snapshot, self._weights, self._lent, self._addresses = None, None, [], []

    def _check(self) -> _Snapshot:
        snapshot = self.refresh()
        if self._cause is not None:
            raise NeedsStockPath(self._cause)
        check_attention(snapshot.configs)
        return snapshot

    def _examine(self, modules: dict[str, nn.Module]) -> None:
        tensors = self._tensors()
        places = {name: _place(tensor) for name, tensor in tensors.items()}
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
        self.close()
        self._places = {}
        self._on_move()

    def _tensors(self) -> dict[str, Tensor]:
        tensors = dict(self._visual.named_parameters(remove_duplicate=False))
        name = self._stock.frequencies
        return tensors | {n: buffer for n, buffer in self._visual.named_buffers() if n == name}


def _place(tensor: Tensor | None) -> object:
    """None for a tensor that has no memory of its own, such as a sharded, sparse or traced one."""
    if type(tensor) not in (nn.Parameter, Tensor):
        return None
    assert tensor is not None
    try:
        return type(tensor), tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    except RuntimeError:
        return None
