"""The module that replaces a server's vision tower, and when it cannot, in vLLM and SGLang."""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.base import Adapter
from ..engine.config import CaptureConfig
from ..engine.engine import Engine
from ..engine.items import GridInput, items_of_call
from ..engine.options import checked_device
from ..engine.transfer import release_cached_memory
from ..kernels.target import has_bfloat16
from ..tower.spec import TowerSpec
from .results import concatenate_levels

# These hand the checkpoint's tensors to `load_weights`. The rest restore the server's own layout.
LOAD_FORMATS = (
    "auto",
    "safetensors",
    "fastsafetensors",
    "instanttensor",
    "runai_streamer",
    "pt",
    "npcache",
    "mistral",
    "dummy",
)


class GraphedTower(nn.Module):
    """A module whose parameters are the engine's weights, under the checkpoint's names.

    `dtype` is the language model's. A float16 server gets a bfloat16 tower: trained towers can
    overflow float16, and the encoder's error for that would end the engine and every request.
    """

    logger: logging.Logger  # a server shows only the loggers under its own name

    def __init__(
        self,
        adapter: Adapter,
        device: torch.device,
        dtype: torch.dtype,
        capture: CaptureConfig,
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
        self._log_seconds, self._logged_at = log_seconds, time.monotonic()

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
        self.logger.info("mm_encoder_graphs ready in %.1f s: %s; %s", seconds, description, memory)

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
        self.logger.info(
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


def tower_fallback_reasons(stock: Any, device: torch.device) -> Iterator[str]:
    """Reasons why the stock tower cannot be replaced. Each ends with what the user can change."""
    for name, module in stock.named_modules():
        method = getattr(module, "quant_method", None)
        if method is not None and not type(method).__name__.startswith("Unquantized"):
            yield (
                f"the tower is quantised ({name} uses {type(method).__name__}); "
                "quantise the language model alone"
            )
    if device.type not in ("cuda", "cpu"):
        yield f"{device.type} devices are not supported; use a CUDA device"
    if stock.dtype == torch.float16 and not has_bfloat16(device):
        yield "float16 can overflow in the tower, and this GPU has no bfloat16; use --dtype float32"


def interface_differences(stock: Any, spec: TowerSpec) -> Iterator[str]:
    """How the stock tower's call signature and attributes differ from ours."""
    parameters = inspect.signature(stock.forward).parameters.values()
    required = [each.name for each in parameters if each.default is inspect.Parameter.empty]
    if required[1:] != ["grid_thw"]:
        yield f"its tower takes {', '.join(required)}"
    ours = {"spatial_merge_size": spec.merge, "out_hidden_size": spec.out_width * spec.outputs}
    for name, value in ours.items():
        if getattr(stock, name, value) != value:
            yield f"its tower's {name} is {getattr(stock, name)}, not {value}"
