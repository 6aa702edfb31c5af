"""The shared tower, with what vLLM alone needs of it. This does not import vLLM."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ... import __version__
from ...adapters.base import Adapter
from ...engine.buffers import Buffers
from ...engine.config import CaptureConfig
from ...engine.items import GridInput, checked_grids, grids_of_pictures, patches_of_pictures
from ...tower.layout import LayoutFormat
from ...tower.spec import Grid, TowerSpec
from ..serving import GraphedTower


def _normalisation(
    input_norm: nn.Module | None, spec: TowerSpec, device: torch.device
) -> list[Tensor | None]:
    """The look-up tables for images and videos. vLLM uses the image settings for both."""
    if input_norm is None:  # the model's processor has normalised already
        return [None, None]
    values = torch.arange(256, dtype=torch.uint8, device=device).repeat(1, spec.channels)
    if spec.tile:  # as a picture, and not as a row of patches
        values = values.view(1, spec.channels, 16, 16)
    return [input_norm(values, torch.float32).reshape(spec.channels, 256)] * 2


def pixels_and_grids(fields: Mapping[str, Any], adapter: Adapter) -> tuple[Tensor, Sequence[Grid]]:
    """Read the fields of what vLLM gives a model whose head lies beside its tower."""
    spec, pixels = adapter.spec, fields["data" if "data" in fields else "pixel_values"]
    if adapter.takes_pictures:
        grids = grids_of_pictures((x.shape[-2:] for x in pixels), spec.patch)
        return patches_of_pictures(pixels, grids, spec), grids
    if not spec.tile:
        return pixels.flatten(1), checked_grids(fields["image_grid_thw"], spec, any_size=True)
    # vLLM calls a tile a patch. Its processors make only whole tiles, so no mask is needed.
    counts = fields["num_patches"].tolist() if "num_patches" in fields else [1] * len(pixels)
    return pixels, [(tiles, spec.tile, spec.tile) for tiles in counts]


class VllmTower(GraphedTower):
    logger = logging.getLogger("vllm.mm_encoder_graphs")

    def __init__(
        self,
        adapter: Adapter,
        input_norm: nn.Module | None,
        device: torch.device,
        dtype: torch.dtype,
        capture: CaptureConfig,
        *,
        largest_image_tokens: int = 0,
        **options: Any,
    ) -> None:
        tables = _normalisation(input_norm, adapter.spec, device)
        super().__init__(adapter, device, dtype, capture, normalisation=tables, **options)
        for name in self.encoder.weights:
            # Without this flag, a reload moves the parameter to the meta device and waits for one
            # of vLLM's own loaders to fill it.
            self.get_submodule(name.rpartition(".")[0]).__dict__["_skip_layerwise_reload"] = True
        self.input_norm = input_norm
        self._profiled_tokens = capture.budgets(adapter.spec)[-1]
        self._largest_image_tokens = largest_image_tokens

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Write each tensor straight into its parameter, with no staging.

        vLLM plans a trainer's updates by tracing this method on tensors without data, and must see
        each write.
        """
        names = set()
        for name, tensor in weights:
            self.encoder.write_weight(name, tensor)
            names.add(name)
        return names

    def fingerprint(self) -> str:
        """A digest of what decides the captured tower's memory, without any file's name."""
        info = self.encoder.info()
        del info["device"]
        if table := info["tuning"]:  # it also chooses the kernels of frames that run eagerly
            info["tuning"] = Path(table).read_bytes()
        factors = __version__, self.encoder.config, self._largest_image_tokens, info
        return hashlib.sha256(repr(factors).encode()).hexdigest()[:16]

    def forward(self, pixel_values: Tensor, grid_thw: GridInput) -> Tensor:
        if self.input_norm is not None and pixel_values.dtype != torch.uint8:
            # Floats arrive raw if the server normalises, so apply `input_norm` as vLLM does.
            pixel_values = self.input_norm(pixel_values.to(self.device), self.encoder.dtype)
        grids = checked_grids(grid_thw, self.encoder.adapter.spec, any_size=True)
        out = super().forward(pixel_values, grids)
        self._profile_eager_frame_memory(grids)
        return out

    def _profile_eager_frame_memory(self, grids: Sequence[Grid]) -> None:
        """Make vLLM's memory profile count what a frame too large for any graph would take.

        The profile runs only the modality with the most tokens. A video's frames may all fit
        the graphs and take no memory, while a smaller image, being one frame, needs buffers.
        """
        spec = self.encoder.adapter.spec
        largest_item = max(map(spec.tokens, grids), default=0)
        largest = min(largest_item, self._largest_image_tokens)
        if largest > self._profiled_tokens:
            self._profiled_tokens = largest
            # A served video can be larger than the profiled one and reach this line. It must not
            # fail over buffers that are never used.
            with suppress(torch.OutOfMemoryError):
                Buffers.allocate(LayoutFormat(spec, largest, 1), self.device, self.encoder.dtype)
