"""A transformers tower's own parameters, as the weights that a runtime reads.

A graph reads them where they lie, so it sees in-place edits. Whatever rebinds a parameter changes
its address, shape or dtype, which every call checks.
"""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ...adapters.base import Adapter
from ...kernels.target import has_bfloat16
from ...runtime.arguments import DTYPES
from ...tower.weights import PATCH_EMBED, Weights, borrow_weights


class UnsupportedTower(RuntimeError):
    """As the model now stands, only its own tower computes the right result."""


class BorrowedWeights:
    def __init__(self, visual: Any, adapter: Adapter) -> None:
        self._visual, self._adapter, self._shapes = visual, adapter, adapter.weight_shapes()
        with torch.device("meta"):
            stock = type(visual)._from_config(deepcopy(visual.config))
        self._stock_types = {name: type(module) for name, module in stock.named_modules()}
        self._weights: Weights | None = None
        self._modules: list[tuple[nn.Module, dict[str, nn.Module | None]]] = []
        self._places: list[tuple[dict[str, Any], str, object]] = []
        self._captured_on: dict[str, object] = {}

    def current(self) -> Weights:
        """The same object for as long as graphs on it stay right."""
        if self._weights is None or not self._is_unchanged():
            self._weights = self._borrow()
        return self._weights

    def _is_unchanged(self) -> bool:
        return (
            all(module._modules == children for module, children in self._modules)
            and not any(_is_intercepted(module) for module, _ in self._modules[1:])
            and all(_place(owner[key]) == place for owner, key, place in self._places)
        )

    def _borrow(self) -> Weights:
        parameters = self._supported_parameters()
        modules = list(self._visual.modules())
        self._modules = [(module, dict(module._modules)) for module in modules]
        self._places = [
            (module._parameters, key, _place(parameter))
            for module in modules
            for key, parameter in module._parameters.items()
        ]
        before, self._captured_on = self._captured_on, {n: _place(p) for n, p in parameters.items()}
        if self._weights is not None and before == self._captured_on:
            return self._weights
        return borrow_weights(self._adapter.spec, self._adapter.record.weight_names, parameters)

    def _supported_parameters(self) -> dict[str, nn.Parameter]:
        modules = dict(self._visual.named_modules())
        for name, module in modules.items():
            if type(module) is not self._stock_types.get(name):
                kind = f"{type(module).__module__}.{type(module).__name__}"
                raise UnsupportedTower(f"{name} is a {kind}, as in a LoRA or quantised tower")
            if name and _is_intercepted(module):
                raise UnsupportedTower(f"{name} has a hook, which a graph would not call")
        parameters = dict(self._visual.named_parameters())
        for name in sorted(parameters.keys() | self._shapes.keys()):
            parameter = parameters.get(name)
            if (
                type(parameter) is not nn.Parameter
                or parameter.shape != self._shapes.get(name)
                or parameter.dtype not in DTYPES.values()
            ):
                raise UnsupportedTower(
                    f"{name} is not the config's plain {' or '.join(DTYPES)} parameter; "
                    "it may be quantised or sharded"
                )
            if name != PATCH_EMBED and not parameter.is_contiguous():
                raise UnsupportedTower(f"{name} is not contiguous, as the kernels need it to be")
        places = {(parameter.device, parameter.dtype) for parameter in parameters.values()}
        device, dtype = next(iter(places))
        if len(places) > 1 or device.type not in ("cpu", "cuda"):
            found = ", ".join(sorted(f"{dtype} on {device}" for device, dtype in places))
            raise UnsupportedTower(f"the tower is not in one dtype on one CPU or GPU: {found}")
        if not all(parameter.untyped_storage().nbytes() for parameter in parameters.values()):
            raise UnsupportedTower("a parameter's storage has been freed, as sharding does")
        if dtype == torch.bfloat16 and not has_bfloat16(device):
            raise UnsupportedTower(f"{device} has no bfloat16; load the model in float16")
        return parameters


def _place(parameter: Tensor | None) -> object:
    """None for a tensor subclass, which may have no memory of its own."""
    if type(parameter) is not nn.Parameter:
        return None
    return parameter.data_ptr(), parameter.dtype, parameter.shape, parameter.stride()


def _is_intercepted(module: nn.Module) -> bool:
    if "forward" in vars(module) or module._forward_pre_hooks:
        return True
    # transformers leaves idle hooks of its own behind once hidden states have been asked for.
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for hook in module._forward_hooks.values()
    )
