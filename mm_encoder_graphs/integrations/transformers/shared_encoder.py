"""An encoder whose weights are a transformers tower's own.

The tower's parameters are rebound as views of our fused storage. A copy could go stale unseen,
since `p.data.add_()` changes nothing that can be checked; with one storage, in-place edits are
simply there. Whatever rebinds a parameter changes its address, which every call checks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ...adapters.base import Adapter
from ...capture.config import CaptureConfig
from ...encoder import VisionEncoder
from ...inputs import DTYPES
from ...media.preprocess import Preprocessor
from ...tower.layers import Tower


class UnsupportedTower(RuntimeError):
    """As the model now stands, only its own tower computes the right result."""


class SharedEncoder(VisionEncoder):
    def __init__(
        self,
        visual: Any,
        adapter: Adapter,
        preprocessor: Preprocessor,
        kernels: str,
        capture: CaptureConfig | None,
    ) -> None:
        self._set_up(adapter, preprocessor, kernels, capture)
        self.device, self.dtype = visual.device, visual.dtype
        self.on_close: Callable[[], None] | None = None
        self._visual = visual
        self._shapes = adapter.weight_shapes()
        with torch.device("meta"):
            stock = type(visual)._from_config(deepcopy(visual.config))
        self._stock_types = {name: type(module) for name, module in stock.named_modules()}
        self._modules: list[tuple[nn.Module, dict[str, nn.Module | None]]] = []
        self._addresses: list[tuple[dict[str, Any], str, int]] = []

    @contextmanager
    def _turn(self) -> Iterator[Tower]:
        with self._lock:
            self._require_open()
            if not self._is_current():
                self._follow_model()
            with super()._turn() as tower:
                yield tower

    def _is_current(self) -> bool:
        return (
            bool(self._addresses)
            and all(module._modules == children for module, children in self._modules)
            and not any(_is_intercepted(module) for module, _ in self._modules[1:])
            and all(_address(owner[key]) == address for owner, key, address in self._addresses)
        )

    def _follow_model(self) -> None:
        parameters = self._supported_parameters()
        self._addresses = []
        if not all(_is_same_memory(p, self._weights.get(name)) for name, p in parameters.items()):
            self._share_storage(parameters)
        modules = list(self._visual.modules())
        self._modules = [(module, dict(module._modules)) for module in modules]
        self._addresses = [
            (module._parameters, key, _address(parameter))
            for module in modules
            for key, parameter in module._parameters.items()
        ]
        try:
            self.capture()
        except BaseException:
            self._addresses = []  # so that the next call tries again
            raise

    def _share_storage(self, parameters: dict[str, nn.Parameter]) -> None:
        # Always new storage, at the price of a recapture. Whoever rebound a parameter may still
        # hold the old tensor, to put back later, and writing into it would destroy that.
        first = next(iter(parameters.values()))
        self._free()
        self._allocate(first.device, first.dtype)
        with super()._turn(), torch.inference_mode(False), torch.no_grad():
            for name, parameter in parameters.items():
                parameter.data = self._weights[name].copy_(parameter)
        self._unloaded.clear()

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
        places = {(parameter.device, parameter.dtype) for parameter in parameters.values()}
        if len(places) > 1 or next(iter(places))[0].type not in ("cpu", "cuda"):
            found = ", ".join(sorted(f"{dtype} on {device}" for device, dtype in places))
            raise UnsupportedTower(f"the tower is not in one dtype on one CPU or GPU: {found}")
        return parameters

    def close(self) -> None:
        """Also put the model back as it was, with the weights that it has now."""
        with self._lock:
            if self._closed:
                return
            if self.on_close is not None:
                self.on_close()
            self._free_graphs()
            ours = {view.data_ptr() for view in self._weights.values()}
            with torch.inference_mode(False):
                for parameter in self._visual.parameters():
                    if _address(parameter) in ours:
                        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
            self._visual, self.on_close, self._modules, self._addresses = None, None, [], []
            super().close()


def _address(parameter: Tensor | None) -> int:
    """0 for a tensor subclass, which may have no memory of its own."""
    return parameter.data_ptr() if type(parameter) is nn.Parameter else 0


def _is_same_memory(parameter: Tensor, view: Tensor | None) -> bool:
    return view is not None and parameter.data_ptr() == view.data_ptr()


def _is_intercepted(module: nn.Module) -> bool:
    if "forward" in vars(module) or module._forward_pre_hooks:
        return True
    # transformers leaves idle hooks of its own behind once hidden states have been asked for.
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for hook in module._forward_hooks.values()
    )
