"""What every family shares: checkpoint names, capture inputs and their replay twin."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tower.layers import Block, Linear, Merger, Norm, Tower
from ..tower.layout import LayoutFormat
from ..tower.spec import Grid, TowerSpec

Parts = dict[str, Linear | Norm]

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}


class CaptureInputs(NamedTuple):
    pixel_values: Tensor  # [patches, C, T, P, P]
    grid_thw: Tensor  # [items, 3]
    token_capacity: int


class Adapter(ABC):
    """One family's knowledge, built from transformers' config of its vision tower."""

    # The published preprocessor settings, for a checkpoint that comes without its own.
    image_settings: ClassVar[dict[str, Any]]
    video_settings: ClassVar[dict[str, Any]] = {}
    video_processor: ClassVar[str] = "Qwen2VLVideoProcessor"
    video_size_is_per_clip: ClassVar[bool] = False

    def __init__(self, model_type: str, vision_config: Any) -> None:
        self.model_type, self.vision_config = model_type, vision_config
        if vision_config.hidden_act not in _ACTIVATIONS:
            raise ValueError(
                f"hidden_act {vision_config.hidden_act!r} is not one of {', '.join(_ACTIVATIONS)}"
            )
        rope = vision_config.rope_parameters
        if rope["rope_type"] != "axial":
            raise ValueError(f"rope_type {rope['rope_type']!r} is not 'axial'")
        self.spec = TowerSpec(
            depth=vision_config.depth,
            heads=vision_config.num_heads,
            patch=vision_config.patch_size,
            temporal_patch=vision_config.temporal_patch_size,
            merge=vision_config.spatial_merge_size,
            channels=vision_config.in_channels,
            rope_theta=float(rope["rope_theta"]),
            activation=_ACTIVATIONS[vision_config.hidden_act],
            **self._spec_fields(vision_config),
        )

    @abstractmethod
    def _spec_fields(self, config: Any) -> dict[str, Any]:
        """The fields of `TowerSpec` that this family's config spells in its own way."""

    @abstractmethod
    def _mlp_parts(self, block: Block) -> Parts:
        """A block's MLP under the checkpoint's names."""

    def _merger_parts(self, merger: Merger) -> Parts:
        return {"ln_q": merger.norm, "mlp.0": merger.up, "mlp.2": merger.down}

    def _unpadded_up(self, block: Block, half: int = 0) -> Linear:
        start = half * self.spec.padded_mlp_width
        rows = slice(start, start + self.spec.mlp_width)
        return Linear(block.up.weight[rows], block.up.bias[rows])

    def _unpadded_down(self, block: Block) -> Linear:
        return Linear(block.down.weight[:, : self.spec.mlp_width], block.down.bias)

    def weight_views(self, tower: Tower) -> dict[str, Tensor]:
        """Each checkpoint tensor's place in the tower's fused, padded storage, in its own shape."""
        embed = Linear(tower.embed.weight.view(-1, *self.spec.patch_shape), tower.embed.bias)
        groups: dict[str, Parts] = {"patch_embed": {"proj": embed}}
        for index, block in enumerate(tower.blocks):
            groups[f"blocks.{index}"] = {
                "norm1": block.norm1,
                "norm2": block.norm2,
                "attn.qkv": block.qkv,
                "attn.proj": block.proj,
            }
            groups[f"blocks.{index}.mlp"] = self._mlp_parts(block)
        groups["merger"] = self._merger_parts(tower.merger)
        for index, merger in enumerate(tower.deepstack):
            groups[f"deepstack_merger_list.{index}"] = self._merger_parts(merger)
        views = {
            f"{group}.{name}.{kind}": tensor
            for group, parts in groups.items()
            for name, part in parts.items()
            for kind, tensor in part._asdict().items()
            if tensor is not None
        }
        if not self.spec.embed_bias:
            del views["patch_embed.proj.bias"]  # it stays zero
        if self.spec.position_side:
            views["pos_embed.weight"] = tower.position_table.flatten(0, 1)
        return views

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        views = self.weight_views(Tower(self.spec, torch.device("meta"), torch.float32))
        return {name: tuple(view.shape) for name, view in views.items()}

    def prepare_capture_inputs(self, token_budget: int, max_items: int) -> CaptureInputs:
        """Dummy inputs for one graph: `max_items` strips that together cover the budget."""
        for name, value in (("token_budget", token_budget), ("max_items", max_items)):
            if value < 1:
                raise ValueError(f"{name} must be positive, not {value}")
        # Rounded up: rounding down would hold less than the budget, and nothing at all
        # once there are more items than tokens.
        item_tokens = -(-token_budget // max_items)
        capacity, merge = item_tokens * max_items, self.spec.merge
        grid = torch.tensor([1, merge, merge * item_tokens], device="cpu").repeat(max_items, 1)
        # One patch stands for all, so that sizing a whole ladder takes no memory.
        patch = torch.zeros(self.spec.patch_shape, dtype=torch.float32, device="cpu")
        pixels = patch.expand(capacity * self.spec.patches_per_token, *patch.shape)
        return CaptureInputs(pixels, grid, capacity)

    def prepare_replay_inputs(
        self, grids: Iterable[Grid], layout: LayoutFormat, packed: np.ndarray
    ) -> None:
        """Write the layout of real frames in the form that a graph was captured with."""
        layout.write(grids, packed)
