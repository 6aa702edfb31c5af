"""An encoder on a model's own weights, which decides for each call: a replay, or the stock path."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, get_args

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...adapters.base import Adapter
from ...encoder import VisionEncoder
from ...engine.config import CaptureConfig
from ...engine.engine import Stats
from ...engine.items import Item, items_of_call
from ...engine.options import check_options
from ...errors import SelfCheckError
from ...media.limits import FrameTooLarge
from ...media.preprocess import Preprocessor
from ...media.tiling import is_tile_shape
from .borrowed_weights import BorrowedWeights
from .discovery import tower_class_of
from .hidden_states import check_deferrable, defer_hidden_states
from .patching import TowerPatch
from .stock_causes import TRACED, NeedsStockPath, check_call, outputs_require_grad

logger = logging.getLogger(__name__)

# A capture takes far longer than a stock call. Once this many in a row have each served fewer
# than SETTLED_CALLS calls, the next waits until the weights have stayed in place for that many.
WASTED_CAPTURES = 4
SETTLED_CALLS = 8


class ModelEncoder(VisionEncoder):
    def __init__(
        self,
        stock: Any,
        adapter: Adapter,
        preprocessor: Preprocessor,
        kernels: str,
        capture: CaptureConfig,
        strict: bool,
    ) -> None:
        """`stock` is transformers' tower, or the holder of a tower whose head lies beside it."""
        visual = adapter.record.tower_in(stock)
        device, dtype = visual.device, visual.dtype
        check_options(kernels, capture)
        self._borrowed = BorrowedWeights(stock, adapter, self._release_graphs)
        borrow = self._borrowed.current
        super().__init__(adapter, preprocessor, device, dtype, kernels, capture, borrow=borrow)
        self._visual, self._patch = visual, TowerPatch.of(visual)
        self._strict = strict
        self._has_deepstack = hasattr(visual, "deepstack_merger_list")
        self._tower_class = tower_class_of(visual)
        self._stock_calls = 0
        self._logged = set[str]()
        self._calls_since_move = self._wasted_captures = 0
        self._capture_failure: str | None = None

    def start(self) -> None:
        """Capture, and only then take the model over, so that a failure leaves it as it was."""
        try:
            try:
                self._check_forward()
                self.capture()
            except NeedsStockPath as error:
                self._report(str(error))
            self._patch.attach(self)
        except BaseException:
            self.close()
            raise

    def stats(self) -> Stats:
        return replace(super().stats(), stock_calls=self._stock_calls)

    def close(self) -> None:
        """Close, and restore the model's own `forward`. Calls in progress finish."""
        if (patch := getattr(self, "_patch", None)) is not None:
            patch.detach(self)
        self._scheduler.close()  # before taking the lock, which the requests need
        with self.engine.lock:
            if not self.engine.closed:
                self.engine.close()
                # These references would keep the tower alive.
                del self._visual, self._patch, self._borrowed

    @torch.compiler.disable
    def replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The tower's output, or None where the stock `forward` must run."""
        with self.engine.lock:
            if self.engine.closed:
                return None
            try:
                self._check_forward()
                # Before the snapshot: reading a weight outside the traced module ends the trace.
                if torch.jit.is_tracing():
                    raise NeedsStockPath(TRACED)
                with self._borrowed.checked() as tensors:
                    return self._replay(tensors, args, kwargs)
            except NeedsStockPath as error:
                cause = str(error)
            self.count_stock_call(cause)
        return None

    def count_stock_call(self, cause: str) -> None:
        with self.engine.lock:
            if not self.engine.closed:
                self._report(cause)
                self._stock_calls += 1

    def after_move(self) -> None:
        """Free the graphs of a moved model, so that the old device's memory is released at once."""
        with self.engine.lock:
            if not self.engine.closed:
                self._borrowed.refresh()
                # `submit` records its caller's stream on the engine's device before any call has
                # adopted the moved weights, so the device is updated here.
                self.engine.device, self.engine.dtype = self._visual.device, self._visual.dtype

    def _replay(self, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature, output_class = _interface_of(self._tower_class.forward)
        named = signature.bind(self._visual, *args, **kwargs).arguments
        pixels, options = list(named.values())[1], named | kwargs

        def option(name: str) -> Any:
            return options.get(name, getattr(self._visual.config, name, None))

        self._calls_since_move += 1
        # A head that lies beside the tower runs after it, on transformers' code and with gradients.
        has_head = not self.adapter.record.holder
        device, dtype = self._visual.device, self._visual.dtype
        check_call(
            pixels, options, device, dtype, tensors if has_head else self._visual.parameters()
        )
        if option("output_attentions"):
            raise NeedsStockPath("the call sets output_attentions")
        if option("output_hidden_states"):
            if self.adapter.spec.tile:  # no language model shares the option, so they will be read
                raise NeedsStockPath("the call sets output_hidden_states")
            check_deferrable()
        items = (
            self._tiles(pixels, options)
            if self.adapter.spec.tile
            else self._patches(pixels, options)
        )
        if not self.engine.is_captured:
            self._capture_again()
        steps: list[Tensor] = []
        result = self.engine.encode(items, steps)
        steps = steps or [torch.empty(0, self.adapter.spec.width, device=device, dtype=dtype)]
        last_hidden = steps[0] if len(steps) == 1 else torch.cat(steps)

        # Clone, since a caller may edit these in place, which autograd refuses on views of one
        # tensor.
        needs_grad = outputs_require_grad(self._visual)
        embeddings, *levels = (
            level.detach().requires_grad_(needs_grad).clone()
            for level in (result.embeddings, *result.deepstack)
        )
        output = output_class(
            last_hidden_state=last_hidden.requires_grad_().clone() if needs_grad else last_hidden,
            **({"pooler_output": embeddings} if has_head else {}),
            **({"deepstack_features": levels} if self._has_deepstack else {}),
        )
        if selection := option("output_hidden_states"):
            kwargs = kwargs | {"output_hidden_states": selection, "return_dict": True}
            run_stock = partial(self._patch.stock_forward, *args, **kwargs)
            run_stock = partial(self._run_for_hidden_states, run_stock)
            inputs = [pixels, *tensors]
            output["hidden_states"] = defer_hidden_states(run_stock, inputs, result.embeddings)
        return output.to_tuple() if option("return_dict") is False else output

    def _patches(self, pixels: Any, options: dict[str, Any]) -> list[Item]:
        spec, grid_thw = self.adapter.spec, options["grid_thw"]
        if isinstance(grid_thw, Tensor) and grid_thw.ndim == 2:
            # A collator may pad the grids with rows of zeros.
            grid_thw = [grid for grid in grid_thw.tolist() if all(grid)]
        if isinstance(pixels, Tensor) and pixels.numel() % spec.patch_features == 0:
            # The stock tower takes any shape, and does not normalise integers.
            pixels = pixels.reshape(-1, spec.patch_features)
            pixels = pixels if pixels.is_floating_point() else pixels.float()
        try:
            return items_of_call(pixels, grid_thw, spec)
        except FrameTooLarge:
            raise NeedsStockPath("a frame has more tokens than our limit") from None

    def _tiles(self, pixels: Any, options: dict[str, Any]) -> list[Item]:
        spec, mask = self.adapter.spec, options.get("patch_attention_mask")
        if not (
            isinstance(pixels, Tensor) and is_tile_shape(pixels.shape[1:], spec) and len(pixels)
        ):
            raise NeedsStockPath("the pixels are not tiles of the config's image_size")
        # SigLIP resamples its positions for a tile that is not square, even by a pixel.
        if options.get("interpolate_pos_encoding") and pixels.shape[2] != pixels.shape[3]:
            raise NeedsStockPath("the call sets interpolate_pos_encoding")
        if mask is not None and not mask.all():
            raise NeedsStockPath("the call's patch_attention_mask hides some patches")
        return items_of_call(pixels if pixels.is_floating_point() else pixels.float(), None, spec)

    def _check_forward(self) -> None:
        if self._patch.shadows_wrapper:
            raise NeedsStockPath(
                "the tower's forward was wrapped before accelerate, and a replay would skip the "
                "wrapper (call accelerate first)"
            )

    def _capture_again(self) -> None:
        if self._wasted_captures >= WASTED_CAPTURES and self._calls_since_move < SETTLED_CALLS:
            raise NeedsStockPath(
                "the weights move every few calls, as under offloading or sharding"
            )
        if self._capture_failure is None:
            try:
                self.capture()
            except (ValueError, SelfCheckError, torch.OutOfMemoryError) as error:
                self._capture_failure = f"the tower cannot be captured where it now is: {error}"
        if self._capture_failure is not None:
            raise NeedsStockPath(self._capture_failure)

    def _release_graphs(self) -> None:
        if self._calls_since_move >= SETTLED_CALLS:
            self._wasted_captures = 0
        elif self.engine.is_captured:
            self._wasted_captures += 1
        self._calls_since_move = 0
        self._capture_failure = None
        self.engine.release()

    def _run_for_hidden_states(self, run_stock: Callable[[], Any]) -> Any:
        self.count_stock_call("the caller read the tower's own hidden states")
        return run_stock()

    def _report(self, cause: str) -> None:
        if self._strict:
            raise NeedsStockPath(f"strict=True forbids the stock path: {cause}") from None
        if cause not in self._logged:
            self._logged.add(cause)
            logger.warning("using transformers' own vision tower: %s", cause)


@cache
def _interface_of(forward: Callable[..., Any]) -> tuple[inspect.Signature, Any]:
    """A tower's signature and its output's class. Some towers' annotations name no class."""
    signature = inspect.signature(forward)
    named = (cls for cls in get_args(signature.return_annotation) if hasattr(cls, "to_tuple"))
    return signature, next(named, BaseModelOutputWithPooling)
