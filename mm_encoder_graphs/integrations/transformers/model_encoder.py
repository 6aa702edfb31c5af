"""An encoder on a model's own weights, which decides for each call: a replay, or the stock path."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, get_args
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...adapters.base import Adapter
from ...encoder import VisionEncoder
from ...engine.config import CaptureConfig
from ...engine.engine import Stats
from ...engine.items import Item
from ...engine.options import check_options
from ...errors import SelfCheckError
from ...media.preprocess import Preprocessor
from ...output import EncoderOutput
from ...tower.layout import to_raster_order
from .arguments import items_of_arguments
from .borrowed_weights import BorrowedWeights, Checked
from .discovery import tower_class_of
from .hidden_states import check_deferrable, defer_hidden_states
from .patching import Method, Override, has_wrapped_forward
from .stock_causes import TRACED, NeedsStockPath, check_call

logger = logging.getLogger(__name__)

# A capture takes far longer than a stock call. Once this many in a row have each served fewer
# than SETTLED_CALLS calls, the next waits until the weights have stayed in place for that many.
WASTED_CAPTURES = 4
SETTLED_CALLS = 8

# The latest encoder of each tower, by the tower's `id`.
_encoders: WeakValueDictionary[int, ModelEncoder] = WeakValueDictionary()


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
        self._visual = visual = adapter.record.tower_in(stock)
        device, dtype = visual.device, visual.dtype
        check_options(kernels, capture)
        self._borrowed = BorrowedWeights(stock, adapter, self._release_graphs)
        borrow = self._borrowed.current
        super().__init__(adapter, preprocessor, device, dtype, kernels, capture, borrow=borrow)
        self._strict = strict
        self._tower_class = tower_class_of(visual)
        self._covers_wrapper = has_wrapped_forward(visual)
        self._overrides: list[Override] = []
        self._stock_calls = 0
        self._logged = set[str]()
        self._calls_since_move = self._wasted_captures = 0
        self._capture_failure: str | None = None

    def start(self) -> None:
        """Capture, and only then take the model over, so that a failure leaves it as it was."""
        handlers: dict[str, Method] = {
            "forward": self._forward,
            "_apply": self._move,  # what `.to`, `.cpu` and `.half` call on every module
            "__getstate__": self._state,  # what `copy` and `pickle` call
            "_replicate_for_data_parallel": self._replicate,
        }
        try:
            try:
                self._check_forward()
                self.capture()
            except NeedsStockPath as error:
                self._report(str(error))
            if earlier := _encoders.get(id(self._visual)):
                earlier.close()
            _encoders[id(self._visual)] = self
            for name, handler in handlers.items():
                self._overrides.append(Override(self._visual, name, handler))
        except BaseException:
            self.close()
            raise

    def stats(self) -> Stats:
        return replace(super().stats(), stock_calls=self._stock_calls)

    def close(self) -> None:
        """Close, and restore the tower's own methods. Calls in progress finish."""
        self._scheduler.close()  # before taking the lock, which the requests need
        with self.engine.lock:
            if not self.engine.closed:
                self._remove_overrides(self._visual.__dict__)
                self.engine.close()
                # These references would keep the tower alive.
                self._overrides = []
                del self._visual, self._borrowed

    # The overrides of the tower's methods

    def _forward(self, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        # Given a precomputed layout, the stock tower can be exported or compiled whole, and a
        # replay would cause a graph break.
        is_traced_whole = torch.compiler.is_compiling() and kwargs.get("cu_seqlens") is not None
        if not (is_traced_whole or self.engine.closed):
            output = self._try_replay(stock, args, kwargs)
            if output is not None:
                return output
        return stock(*args, **kwargs)

    def _move(self, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Free the graphs of a moved model, so that the old device's memory is released at once."""
        moved = stock(*args, **kwargs)
        with self.engine.lock:
            if not self.engine.closed:
                self._borrowed.refresh()
                # `submit` records its caller's stream on the engine's device before any call has
                # adopted the moved weights, so the device is updated here.
                self.engine.device, self.engine.dtype = self._visual.device, self._visual.dtype
        return moved

    def _state(self, stock: Method) -> dict[str, Any]:
        state = dict(stock())
        self._remove_overrides(state)
        return state

    def _replicate(self, stock: Method) -> Any:
        self._count_stock_call("DataParallel runs copies of the tower (use DDP)")
        replica = stock()
        self._remove_overrides(replica.__dict__)
        return replica

    def _remove_overrides(self, attributes: dict[str, Any]) -> None:
        for override in self._overrides:
            override.remove_from(attributes)

    # One call

    @torch.compiler.disable
    def _try_replay(self, stock: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The tower's output, or None where the stock `forward` must run."""
        with self.engine.lock:
            if self.engine.closed:
                return None
            try:
                self._check_forward()
                # Before the snapshot: reading a weight outside the traced module ends the trace.
                if torch.jit.is_tracing():
                    raise NeedsStockPath(TRACED)
                with self._borrowed.checked() as tower:
                    return self._replay_call(stock, tower, args, kwargs)
            except NeedsStockPath as error:
                cause = str(error)
            self._count_stock_call(cause)
        return None

    def _replay_call(
        self, stock: Method, tower: Checked, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        visual, takes_tiles = self._visual, self.adapter.takes_tiles
        signature, output_class = _interface_of(self._tower_class.forward)
        named = signature.bind(visual, *args, **kwargs).arguments
        pixels, options = list(named.values())[1], named | kwargs

        def option(name: str) -> Any:
            return options.get(name, getattr(visual.config, name, None))

        self._calls_since_move += 1
        check_call(pixels, options, visual.device, visual.dtype, tower.replayed)
        if option("output_attentions"):
            raise NeedsStockPath("the call sets output_attentions")
        layer, selection = self.adapter.feature_layer, option("output_hidden_states")
        # Newer releases ask for the one hidden state that the head reads, and older ones for all.
        is_selected = layer is not None and type(selection) is int and selection == layer
        is_deferred = bool(selection) and not is_selected
        if is_deferred:
            # No language model shares the option with a tower of tiles, so they will be read.
            if (takes_tiles and layer is None) or (layer is not None and selection is not True):
                raise NeedsStockPath("the call sets output_hidden_states")
            check_deferrable(is_for_the_head=layer is not None)
        items = items_of_arguments(self.adapter, pixels, options)
        if not self.engine.is_captured:
            self._capture_again()
        steps: list[Tensor] = []
        result = self.engine.encode(items, steps)
        needs_grad = tower.has_grad_hook and torch.is_grad_enabled()
        hidden = self._last_hidden_state(steps, items, needs_grad)
        output = output_class(**self._output_fields(result, hidden, needs_grad))
        if is_selected:
            states: list[Tensor | None] = [None] * (visual.config.num_hidden_layers + 1)
            states[selection] = hidden
            output["hidden_states"] = tuple(states)
        elif is_deferred:

            def run_stock() -> Any:
                self._count_stock_call("the caller read the tower's own hidden states")
                asked = {"output_hidden_states": selection, "return_dict": True}
                return stock(*args, **kwargs | asked)

            inputs, known = [pixels, *tower.tensors], {} if layer is None else {layer: hidden}
            output["hidden_states"] = defer_hidden_states(run_stock, inputs, output, known)
        return output.to_tuple() if option("return_dict") is False else output

    def _last_hidden_state(
        self, steps: list[Tensor], items: list[Item], needs_grad: bool
    ) -> Tensor:
        """`steps` are its parts, one from each step of the plan."""
        spec = self.adapter.spec
        steps = steps or [torch.empty(0, spec.width, device=self.device, dtype=self.dtype)]
        hidden = steps[0] if len(steps) == 1 else torch.cat(steps)
        if spec.raster_patches:
            hidden = to_raster_order(hidden, [item.grid for item in items], spec.merge)
        hidden = hidden[None] if self.adapter.takes_pictures else hidden
        return hidden.requires_grad_().clone() if needs_grad else hidden

    def _output_fields(
        self, result: EncoderOutput, hidden: Tensor, needs_grad: bool
    ) -> dict[str, Any]:
        fields = self.adapter.tower_output(self._visual, hidden)
        if self.adapter.record.holder:
            return fields
        # Clone, since a caller may edit these in place, which autograd refuses on views of one
        # tensor.
        embeddings, *levels = (
            level.detach().requires_grad_(needs_grad).clone()
            for level in (result.embeddings, *result.deepstack)
        )
        fields["pooler_output"] = embeddings
        if hasattr(self._visual, "deepstack_merger_list"):
            fields["deepstack_features"] = levels
        return fields

    def _check_forward(self) -> None:
        if self._covers_wrapper:
            raise NeedsStockPath(
                "the tower's forward was wrapped before accelerate, and a replay would skip the "
                "wrapper (call accelerate first)"
            )

    # After a move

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

    # The stock path

    def _count_stock_call(self, cause: str) -> None:
        with self.engine.lock:
            if not self.engine.closed:
                self._report(cause)
                self._stock_calls += 1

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
