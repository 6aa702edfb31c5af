"""The module that stands where vLLM's vision tower stood. This does not import vLLM."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor, nn

from ...adapters.base import Adapter
from ...capture.buffers import Buffers
from ...capture.config import CaptureConfig
from ...media.limits import MAX_FRAME_TOKENS
from ...output import EncoderOutput
from ...runtime.arguments import GridInput, checked_device, checked_grids, checked_pixels
from ...runtime.runtime import Runtime
from ...runtime.staging import items_of_patches
from ...tower.layout import LayoutFormat
from .embeds import concatenate_levels

# vLLM gives a handler and a level only to loggers under its own name.
logger = logging.getLogger("vllm.mm_encoder_graphs")


def _normalisation(input_norm: nn.Module, channels: int, device: torch.device) -> list[Tensor]:
    """vLLM normalises videos with the settings for images."""
    values = torch.arange(256, dtype=torch.uint8, device=device).repeat(1, channels)
    return [input_norm(values, torch.float32).reshape(channels, 256)] * 2


class GraphedTower(nn.Module):
    """Its parameters are the runtime's weights, under the checkpoint's names.

    `dtype` is the language model's. A float16 server gets a bfloat16 tower: trained towers can
    overflow float16, and the encoder's error for that would end the engine and every request.
    """

    def __init__(
        self,
        adapter: Adapter,
        input_norm: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        capture: CaptureConfig,
        *,
        dummy_weights: bool = False,
        largest_image_tokens: int = 0,
        log_seconds: float = 10.0,
    ) -> None:
        super().__init__()
        spec = adapter.spec
        tables, device = _normalisation(input_norm, spec.channels, device), checked_device(device)
        tower_dtype = torch.bfloat16 if dtype == torch.float16 else dtype
        self.encoder = Runtime(adapter, tables, device, tower_dtype, config=capture)
        self.input_norm, self.device, self.dtype = input_norm, device, dtype
        self.spatial_merge_size, self.out_hidden_size = spec.merge, spec.out_width * spec.outputs
        self._expose_weights()
        if dummy_weights:  # vLLM fills the parameters itself, and never calls `load_weights`
            self.encoder.load_weights(self.encoder.weights.items())
        self._is_ready = False
        self._room_for_tokens = capture.budgets()[-1]
        self._largest_image_tokens = min(largest_image_tokens, MAX_FRAME_TOKENS)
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
            # Otherwise a reload moves the parameter to the meta device and waits for a loader
            # of vLLM's own to fill it.
            module.__dict__["_skip_layerwise_reload"] = True

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        # One at a time: streaming loaders reuse a tensor's memory once the next is asked for.
        return {name for weight in weights for name in self.encoder.load_weights([weight])}

    def process_weights_after_loading(self) -> None:
        """vLLM calls this before its memory profile, and again after every reload."""
        if self._is_ready:
            return
        began, before = time.perf_counter(), self._memory_taken()
        self.encoder.capture()
        self._is_ready = True
        memory = f"{sum(weight.nbytes for weight in self.parameters()) / 2**20:.0f} MiB of weights"
        if self.device.type == "cuda":
            memory += (
                f", {(self._memory_taken() - before) / 2**20:.0f} MiB more in all after capture"
            )
        seconds, description = time.perf_counter() - began, self.encoder.describe()
        logger.info("mm_encoder_graphs ready in %.1f s: %s; %s", seconds, description, memory)

    def forward(self, pixel_values: Tensor, grid_thw: GridInput) -> Tensor:
        """[tokens, out_hidden_size], which the caller owns."""
        if pixel_values.dtype != torch.uint8:
            # As the stock tower does: floats are still raw where the server normalises.
            pixel_values = self.input_norm(pixel_values.to(self.device), self.encoder.dtype)
        spec = self.encoder.adapter.spec
        grids = checked_grids(grid_thw, spec)
        out = self.encoder.encode(
            items_of_patches(checked_pixels(pixel_values, grids, spec), grids)
        )
        self._show_room_for_a_large_frame(out)
        self._log_now_and_then()
        return concatenate_levels(out).to(self.dtype)

    def _show_room_for_a_large_frame(self, out: EncoderOutput) -> None:
        """Make vLLM's memory profile count what a frame too large for any graph would take.

        The profile runs only the modality with the most tokens. A video's frames may all fit
        the graphs and take no memory, while a smaller image, being one frame, needs buffers.
        """
        spec = self.encoder.adapter.spec
        largest_item = max(map(spec.tokens, out.grid_thw.tolist()), default=0)
        largest = min(largest_item, self._largest_image_tokens)
        if largest > self._room_for_tokens:
            self._room_for_tokens = largest
            # A served video can outgrow the profile's, and must not fail for unused memory.
            with suppress(torch.OutOfMemoryError):
                Buffers.allocate(LayoutFormat(spec, largest, 1), self.device, self.encoder.dtype)

    def _log_now_and_then(self) -> None:
        if (now := time.monotonic()) - self._logged_at < self._log_seconds:
            return
        self._logged_at, stats = now, self.encoder.stats()
        logger.info(
            "mm_encoder_graphs so far: %d replays, %d tokens, %.1f%% padding, %d eager items",
            stats.replays,
            stats.real_tokens,
            100 * stats.padded_tokens / max(1, stats.real_tokens + stats.padded_tokens),
            stats.eager_items,
        )

    def _memory_taken(self) -> int:
        if self.device.type != "cuda":
            return 0
        # Reserved memory includes the graphs' pool; without the cache, it is what stays taken.
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.device)
