"""What the families with frames of any size share: 2-D rotary positions, and sizing by area."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..tower.layers import Run
from ..tower.spec import TowerSpec
from ..tower.weights import PatchEmbedding, WeightSource
from .base import Adapter, activation_of
from .sizes import size_of

EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class RotaryStem:
    def __init__(self, source: WeightSource, convolution: str = "patch_embed.proj") -> None:
        spec = source.spec
        flat = spec.channels, spec.patch, spec.patch
        kernel = flat if spec.raster_patches else spec.patch_shape  # those towers take no videos
        self._embed = PatchEmbedding(source, convolution, kernel)
        self._frequencies = source.constant("inv_freq", lambda: self._inverse_frequencies(spec))
        corners = [divmod(index, spec.merge) for index in range(spec.merge**2)]
        self._patch_in_token = torch.tensor(corners, dtype=torch.float32, device=source.device)

    def _inverse_frequencies(self, spec: TowerSpec) -> Tensor:
        """One set for both axes, or else the rows' and then the columns'."""
        half = spec.head_dim // 2
        return 1.0 / spec.rope_theta ** (torch.arange(0, half, 2, dtype=torch.float32) / half)

    def __call__(self, run: Run, pixels: Tensor) -> None:
        positions = torch.add(self._patch_in_token, run.layout.cells[:, None], alpha=run.spec.merge)
        frequencies = self._frequencies.float().view(-1, run.spec.head_dim // 4)
        run.rotate_by((positions[..., None] * frequencies).reshape(len(pixels), -1))
        self._write_residual(run, pixels, positions)

    def _write_residual(self, run: Run, pixels: Tensor, positions: Tensor) -> None:
        """`positions` is [tokens, patches of a token, 2]: each patch's row and column."""
        self._embed(pixels, run.scratch.residual)


def position_table(source: WeightSource, name: str) -> Tensor:
    side, width = source.spec.position_side, source.spec.width
    return source.tensor(name, (side**2, width)).view(side, side, width)


def add_centred_positions(run: Run, table: Tensor, positions: Tensor) -> None:
    """Stretch the table over each frame, edge to edge, and sample it at the patches' centres."""
    points = (positions + 0.5) * len(table) / run.layout.sizes[:, None] - 0.5
    residual, taps = run.scratch.residual, run.spec.position_taps
    run.kernels.add_positions(residual, table, points.reshape(-1, 2), taps)


def rope_theta_of(config: Any) -> float:
    if (rope := config.rope_parameters)["rope_type"] != "axial":
        raise ValueError(f"rope_type {rope['rope_type']!r} is not 'axial'")
    return float(rope["rope_theta"])


def shared_fields(config: Any) -> dict[str, Any]:
    """The fields of `TowerSpec` that Qwen's and GLM's configs spell alike."""
    return {
        "activation": activation_of(config),
        "rope_theta": rope_theta_of(config),
        "depth": size_of(config, "depth"),
        "heads": size_of(config, "num_heads"),
        "patch": size_of(config, "patch_size"),
        "temporal_patch": size_of(config, "temporal_patch_size"),
        "merge": size_of(config, "spatial_merge_size"),
        "channels": size_of(config, "in_channels"),
    }


class AreaAdapter(Adapter):
    """A family whose processor fits a picture into a range of pixels, and cuts it into patches."""

    implies_its_head = True

    def default_settings(self, kind: str) -> dict[str, Any]:
        return super().default_settings(kind) | self._geometry()

    def build_processor(self, kind: str, processor_class: Any, settings: dict[str, Any]) -> Any:
        settings["size"] = _size(settings.get("size") or {}, processor_class.size)
        processor = processor_class.from_dict(settings)
        for name, value in self._geometry().items():
            if (found := getattr(processor, name)) != value:
                raise ValueError(f"{name} is {found}, but the tower's is {value}")
        for edge in EDGES.values():
            if not isinstance(pixels := processor.size[edge], int | float) or pixels <= 0:
                raise ValueError(
                    "neither size nor min_pixels and max_pixels give a range of pixels"
                )
        return processor

    @staticmethod
    def frame_size(
        processor: Any, spec: TowerSpec, empty: Tensor, area: Any, cap: bool
    ) -> Sequence[int]:
        return processor.resize(
            empty,
            size=area,
            resample=processor.resample,
            factor=spec.patch * spec.merge,
            temporal_factor=spec.temporal_patch,
            cap_pixels_per_frame=cap or getattr(processor, "cap_pixels_per_frame", None),
        ).shape[-2:]

    def _geometry(self) -> dict[str, int]:
        spec = self.spec
        return {
            "patch_size": spec.patch,
            "temporal_patch_size": spec.temporal_patch,
            "merge_size": spec.merge,
        }


def _size(given: Any, default: Any) -> Any:
    """The `size` setting, as a new dict.

    Some releases of transformers write min_pixels and max_pixels into the dict that they get.
    """
    if not isinstance(given, dict):
        return given
    # Older releases saved the edges as min_pixels and max_pixels, sometimes beside the edge keys.
    legacy = {edge: given[key] for key, edge in EDGES.items() if given.get(key) is not None}
    size = {key: value for key, value in given.items() if key not in EDGES and value is not None}
    return (dict(default) if legacy or not size else {}) | legacy | size
