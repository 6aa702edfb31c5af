"""The module that replaces a server's vision tower."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...adapters.base import Adapter
from ...engine.config import CaptureConfig
from ...engine.engine import Engine
from ...engine.items import GridInput, items_of_call
from ...engine.options import checked_device
from ...engine.transfer import release_cached_memory
from ..results import concatenate_levels


class GraphedTower(nn.Module):
    """A module whose parameters are the engine's weights, under the checkpoint's names.

    `dtype` is the language model's. A float16 server gets a bfloat16 tower: trained towers can
    overflow float16, and the encoder's error for that would end the engine and every request.
    """

    def __init__(
        self,
        adapter: Adapter,
        device: torch.device,
        dtype: torch.dtype,
        capture: CaptureConfig,
        logger: logging.Logger,
        *,
        normalisation: Sequence[Tensor | None] = (None, None),
        dummy_weights: bool = False,
        log_seconds: float = 10.0,
    ) -> None:
        super().__init__()
        spec = adapter.spec
        self.device, self.dtype = checked_device(device), dtype
        tower_dtype = torch.bfloat16 if dtype == torch.float16 else dtype
        self.encoder = Engine(adapter, normalisation, self.device, tower_dtype, config=capture)
        self.spatial_merge_size, self.out_hidden_size = spec.merge, spec.out_width * spec.outputs
        self._expose_weights()
        if dummy_weights:  # the server fills the parameters itself, and loads nothing
            self.encoder.load_weights(self.encoder.weights.items())
        self._logger, self._log_seconds = logger, log_seconds
        self._logged_at = time.monotonic()

    def _expose_weights(self) -> None:
        for name, view in self.encoder.weights.items():
            *path, leaf = name.split(".")
            module: nn.Module = self
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, nn.Module())
                module = module.get_submodule(part)
            module.register_parameter(leaf, nn.Parameter(view, requires_grad=False))

    def process_weights_after_loading(self) -> None:
        """Capture. Must run before the server sizes its KV cache, and runs after every reload."""
        if self.encoder.is_captured:
            return
        began, before = time.perf_counter(), self._reserved_memory()
        self.encoder.capture()
        memory = f"{sum(weight.nbytes for weight in self.parameters()) / 2**20:.0f} MiB of weights"
        if self.device.type == "cuda":
            memory += (
                f", {(self._reserved_memory() - before) / 2**20:.0f} MiB more in all after capture"
            )
        seconds, description = time.perf_counter() - began, self.encoder.describe()
        self._logger.info("mm_encoder_graphs ready in %.1f s: %s; %s", seconds, description, memory)

    def forward(self, pixel_values: Tensor, grid_thw: GridInput) -> Tensor:
        """Returns a [tokens, out_hidden_size] tensor that the caller owns."""
        # The server limits a request's size. An error of ours here would end its engine.
        items = items_of_call(pixel_values, grid_thw, self.encoder.adapter.spec, any_size=True)
        out = self.encoder.encode(items)
        self._log_stats_periodically()
        return concatenate_levels(out).to(self.dtype)

    def _log_stats_periodically(self) -> None:
        if (now := time.monotonic()) - self._logged_at < self._log_seconds:
            return
        self._logged_at, stats = now, self.encoder.stats()
        self._logger.info(
            "mm_encoder_graphs so far: %d replays, %d tokens, %.1f%% padding, %d eager items",
            stats.replays,
            stats.real_tokens,
            100 * stats.padded_tokens / max(1, stats.real_tokens + stats.padded_tokens),
            stats.eager_items,
        )

    def _reserved_memory(self) -> int:
        if self.device.type != "cuda":
            return 0
        # Reserved memory includes the graphs' pool. Free the allocator's cache and the replaced
        # tower first, so that only memory that stays in use is counted.
        release_cached_memory(self.device)
        return torch.cuda.memory_reserved(self.device)
