"""The shared tower, with what SGLang alone needs of it. This does not import SGLang."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoint.tensors import missing_tensors
from ...engine.config import ENV_VAR
from ...errors import CheckpointError
from ..serving import GraphedTower
from . import logger

NamedTensors = Iterable[tuple[str, Tensor]]
_TOWER_KEY = re.compile(r"(?:^|\.)visual\.(.+)")
_OTHER_LAYOUT = "mm_encoder_graphs keeps the vision tower in the checkpoint's layout, not SGLang's"


class CaptureAfterLoading:
    """SGLang's loaders call this for each module with a `quant_method`, once all is loaded."""

    def process_weights_after_loading(self, tower: GraphedTower) -> None:
        tower.process_weights_after_loading()


class SglangTower(GraphedTower):
    logger = logger
    quant_method = CaptureAfterLoading()
    # SGLang refuses these operations, with these messages, if any module has the attribute.
    _direct_weight_update_error = f"{_OTHER_LAYOUT}; send the update without load_format='direct'"
    _weight_export_error = f"{_OTHER_LAYOUT}; export from a server without {ENV_VAR}"

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.encoder.dtype != self.dtype:
            # --encoder-only takes the embeddings' dtype to be that of the model's first parameter.
            empty = torch.empty(0, dtype=self.dtype, device=self.device)
            self.dtype_marker = nn.Parameter(empty, requires_grad=False)
        self._loaded: set[str] = set()

    def install(self, model: Any) -> None:
        """Replace the stock tower, and intercept the tower's weights in every load."""
        model.visual = self
        # The model's own loader renames the tower's keys, and skips any that it cannot place.
        model.load_weights = partial(self._load_model, model.load_weights)
        # SGLang calls these around the load of a whole checkpoint, and undoes a reload that fails.
        model.begin_full_weight_load = self._loaded.clear
        model.validate_loaded_weights = self._refuse_partial_load

    def _load_model(
        self, stock_load: Callable[..., Any], weights: NamedTensors, *args: Any, **kwargs: Any
    ) -> Any:
        with self.encoder.loading() as load:
            return stock_load(self._load_tower_weights(weights, load), *args, **kwargs)

    def _load_tower_weights(
        self, weights: NamedTensors, load: Callable[[str, Tensor], None]
    ) -> Iterator[tuple[str, Tensor]]:
        """Load the tower's tensors, and yield the others for the model's own loader."""
        for key, tensor in weights:
            if not (match := _TOWER_KEY.search(key)):
                yield key, tensor
            elif not key.endswith("inv_freq"):
                load(name := match[1].replace(".qkv_proj.", ".qkv."), tensor)
                self._loaded.add(name)

    def _refuse_partial_load(self) -> None:
        """A reload may skip the whole tower, but not a part. At start-up, capture needs it all."""
        if self._loaded and (missing := sorted(self.encoder.weights.keys() - self._loaded)):
            raise CheckpointError(f"the checkpoint lacks {missing_tensors(missing)}")
