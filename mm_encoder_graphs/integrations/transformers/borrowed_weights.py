"""A transformers tower's own parameters, as the weights that an engine reads.

A graph reads their own storage, so it sees in-place edits. Any other change shows in a snapshot
that is compared before each call, and only then is the tower examined in full.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...adapters.base import FUSED_LAYER, Adapter
from ...tower.layers import Tower
from ...tower.weights import WeightSource
from .snapshot import Snapshot, storage_signatures
from .stock_causes import NeedsStockPath, StockTower, has_grad_hook


class Checked(NamedTuple):
    """What a call needs to know of a tower that the graphs can serve."""

    tensors: list[Tensor]
    # A head that lies beside the tower runs after it, on transformers' code and with gradients.
    # These leave out its tensors.
    replayed: list[Tensor]
    has_grad_hook: bool


class BorrowedWeights:
    """Call with the engine's lock held. `on_move` runs when the borrowed weights go stale."""

    def __init__(self, holder: Any, adapter: Adapter, on_move: Callable[[], None]) -> None:
        self._holder, self._visual = holder, adapter.record.tower_in(holder)
        self._adapter, self._on_move = adapter, on_move
        self._stock = StockTower(adapter, self._visual)
        self._snapshot: Snapshot | None = None
        self._cause: str | None = None  # why the tower in the snapshot needs the stock path
        # Both hold as long as the snapshot does, so that no call walks the modules for them.
        self._replayed_count, self._has_grad_hook = 0, False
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
    def checked(self) -> Iterator[Checked]:
        """Check once for several uses of `current`."""
        tensors = self._check()
        self._is_checked = True
        try:
            yield Checked(tensors, tensors[: self._replayed_count], self._has_grad_hook)
        finally:
            self._is_checked = False

    def refresh(self) -> list[Tensor]:
        """Detect changes, release weights that the model no longer has, and return its tensors."""
        if self._snapshot and (tensors := self._snapshot.tensors_if_current()) is not None:
            return tensors
        self._snapshot = None  # in case the examination is interrupted
        modules = self._named_modules()
        self._examine(modules)
        self._snapshot = Snapshot(list(modules.values()), self._holder)
        return self._snapshot.tensors()

    def _check(self) -> list[Tensor]:
        tensors = self.refresh()
        if self._cause is not None:
            raise NeedsStockPath(self._cause)
        return tensors

    def _examine(self, modules: dict[str, nn.Module]) -> None:
        tensors = self._tensors(modules)
        signatures = dict(zip(tensors, storage_signatures(list(tensors.values())), strict=True))
        try:
            if self._visual not in (self._holder, *self._holder.children()):
                raise NeedsStockPath("the model's tower has been replaced; call accelerate again")
            self._stock.check_modules(modules)
            self._stock.check_tensors(tensors)
            self._replayed_count = _count_tensors(self._visual)
            self._has_grad_hook = has_grad_hook(self._visual)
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


def _count_tensors(module: nn.Module) -> int:
    """A tied tensor counts once for each of its places, as in a snapshot."""
    kinds = module.named_parameters, module.named_buffers
    return sum(len(list(named(remove_duplicate=False))) for named in kinds)
