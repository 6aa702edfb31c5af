"""Run the tower of a transformers model through the encoder, without changing the model's keys."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from ...adapters import adapter_for
from ...adapters.base import Adapter
from ...adapters.model_types import MODEL_TYPES
from ...capture.config import CaptureConfig
from ...checkpoint import read_preprocessor
from ...checkpoint.files import open_files
from ...encoder import VisionEncoder
from ...errors import CheckpointError
from ...media.preprocess import Preprocessor
from .borrowed_weights import BorrowedWeights, UnsupportedTower

logger = logging.getLogger(__name__)

# With any of these, the caller has its own idea of the layout, which need not be the grid's.
_LAYOUT_ARGUMENTS = ("position_ids", "cu_seqlens", "window_index", "interp_indices")


def accelerate(
    model: nn.Module, capture: CaptureConfig | None = None, *, kernels: str = "auto"
) -> VisionEncoder:
    """Make `model` encode images and videos under graphs. Closing the result undoes it."""
    model_type, visual = _find_tower(model)
    if isinstance(visual.forward, _Forward):
        visual.forward.encoder.close()
    adapter = adapter_for(model_type, visual.config)
    encoder = _ModelEncoder(visual, adapter, _preprocessor(model, adapter), kernels, capture)
    forward = _Forward(visual, encoder)
    try:
        encoder.capture()
    except UnsupportedTower as error:
        forward.log_once(str(error))
    except BaseException:
        encoder.close()
        raise
    visual.forward = forward
    encoder.on_close.callback(forward.uninstall)
    return encoder


class _ModelEncoder(VisionEncoder):
    """An encoder on a model's own weights. Closing it also puts the model's `forward` back."""

    def __init__(
        self,
        visual: Any,
        adapter: Adapter,
        preprocessor: Preprocessor,
        kernels: str,
        capture: CaptureConfig | None,
    ) -> None:
        borrow = BorrowedWeights(visual, adapter).current
        device, dtype = visual.device, visual.dtype
        super().__init__(adapter, preprocessor, device, dtype, kernels, capture, borrow=borrow)
        self.on_close = ExitStack()

    def close(self) -> None:
        self.on_close.close()
        super().close()


class _Forward:
    """Stands in for the tower's `forward`, and hands over what only the stock tower can do."""

    def __init__(self, visual: Any, encoder: _ModelEncoder) -> None:
        self.visual, self.encoder, self._stock = visual, encoder, visual.forward
        self._replaced = vars(visual).get("forward")
        self._logged: set[str] = set()
        modeling = import_module(type(visual).__module__)
        self._has_deepstack = hasattr(visual, "deepstack_merger_list")
        self._output_class = getattr(
            modeling,
            "BaseModelOutputWithDeepstackFeatures"
            if self._has_deepstack
            else "BaseModelOutputWithPooling",
        )

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, grid_thw: Tensor, **kwargs: Any) -> Any:
        reason = self._why_stock(hidden_states, kwargs)
        if reason is None:
            try:
                out = self.encoder(hidden_states, grid_thw)
            except UnsupportedTower as error:
                reason = str(error)
            else:
                levels = {"deepstack_features": list(out.deepstack)} if self._has_deepstack else {}
                return self._output_class(pooler_output=out.embeddings, **levels)
        self.log_once(reason)
        return self._stock(hidden_states, grid_thw, **kwargs)

    def _why_stock(self, pixels: Tensor, kwargs: dict[str, Any]) -> str | None:
        def setting(name: str) -> Any:
            given = kwargs.get(name)
            return getattr(self.visual.config, name, None) if given is None else given

        if torch.is_grad_enabled() and (
            pixels.requires_grad or any(p.requires_grad for p in self.visual.parameters())
        ):
            return "the call needs gradients (use torch.no_grad() if it does not)"
        for name in ("output_hidden_states", "output_attentions"):
            if setting(name):
                return f"the call sets {name}"
        if setting("return_dict") is False:
            return "the call wants a tuple, which starts with the last hidden state"
        for name in _LAYOUT_ARGUMENTS:
            if kwargs.get(name) is not None:
                return f"the call brings its own {name}"
        return None

    def log_once(self, reason: str) -> None:
        if reason not in self._logged:
            self._logged.add(reason)
            logger.warning("using transformers' own vision tower: %s", reason)

    def uninstall(self) -> None:
        if self._replaced is None:
            del self.visual.forward
        else:
            self.visual.forward = self._replaced

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        # A copied or pickled model is a stock one. Sharing this object, it would go on computing
        # with the original's weights.
        return partial, (type(self.visual).forward, self.visual)


def _find_tower(model: nn.Module) -> tuple[str, Any]:
    model_types = {record.transformers_tower: name for name, record in MODEL_TYPES.items()}
    modules = model.modules() if isinstance(model, nn.Module) else ()
    towers = [module for module in modules if type(module).__name__ in model_types]
    if len(towers) != 1:
        raise ValueError(
            f"{type(model).__name__} has {len(towers)} supported vision towers; "
            f"pass one transformers model of type {', '.join(MODEL_TYPES)}"
        )
    return model_types[type(towers[0]).__name__], towers[0]


def _preprocessor(model: Any, adapter: Adapter) -> Preprocessor:
    """For those who also give the returned encoder pictures. The model itself never needs it."""
    if name := getattr(model, "name_or_path", None):
        try:
            files = open_files(name, getattr(model.config, "_commit_hash", None))
            return read_preprocessor(files, adapter)
        except CheckpointError as error:
            logger.warning("%s; encode_images will use the family's published values", error)
    return Preprocessor(adapter)
