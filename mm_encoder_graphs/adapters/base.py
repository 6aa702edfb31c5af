"""What every family shares: reading a config, and sizing the inputs of a capture."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tower.limits import MAX_TOKENS, require_at_most
from ..tower.spec import TowerSpec
from ..tower.weights import WeightNames, weight_shapes
from .sizes import check_combined_sizes, size_of

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}
# Up to this many dummy grids get real memory, so that callers can write their own grids there.
_MAX_WRITABLE_GRIDS = 1024


class CaptureInputs(NamedTuple):
    pixel_values: Tensor  # [patches, C, T, P, P]
    grid_thw: Tensor  # [items, 3]
    token_capacity: int


class Processors(NamedTuple):
    """transformers' processors, with fallback settings for a checkpoint that has none.

    The fallbacks are the published settings, except for Qwen2-VL's pixel limit (see qwen2_vl.py).
    """

    image_settings: dict[str, Any]
    video_settings: dict[str, Any]
    defaults_for: str  # the model type that the fallback settings are for
    processor_class: str
    time_input: str | None = None  # how a video's times reach the model, by vLLM's name for them
    image_class: str = "Qwen2VLImageProcessor"
    video_class: str = "Qwen2VLVideoProcessor"
    video_size: dict[str, int] | None = None  # `processor_class` forces this size on videos
    caps_videos: bool = False  # whether a video over Qwen's token budget is shrunk by default


class ModelType(NamedTuple):
    """All that is known of one `model_type` of transformers."""

    name: str
    adapter: type[Adapter]
    weight_names: WeightNames
    processors: Processors
    transformers_tower: str  # the class in transformers' modeling file for `tower_type`
    architecture: str  # the whole model's class, under which serving stacks register it too
    config_path: tuple[str, ...] = ("vision_config",)  # from the top of a config of `tower_type`
    served_by: tuple[str, ...] = ()  # the plug-ins whose tests run this type in the real stack
    tower_of: str | None = None  # another model type, whose tower class this one reuses
    wraps: str | None = None  # the config key of the wrapped model, which may be of another type
    takes_results: bool = True  # whether we can build its prompts for results in place of pictures

    @property
    def tower_type(self) -> str:
        return self.tower_of or self.name


class Adapter(ABC):
    """Describes one family of towers, given transformers' config of the vision tower."""

    def __init__(self, record: ModelType, vision_config: Any) -> None:
        self.record, self.model_type, self.vision_config = record, record.name, vision_config
        if vision_config.hidden_act not in _ACTIVATIONS:
            raise ValueError(
                f"hidden_act {vision_config.hidden_act!r} is not one of {', '.join(_ACTIVATIONS)}"
            )
        rope = vision_config.rope_parameters
        if rope["rope_type"] != "axial":
            raise ValueError(f"rope_type {rope['rope_type']!r} is not 'axial'")
        self.spec = TowerSpec(
            depth=size_of(vision_config, "depth"),
            heads=size_of(vision_config, "num_heads"),
            patch=size_of(vision_config, "patch_size"),
            temporal_patch=size_of(vision_config, "temporal_patch_size"),
            merge=size_of(vision_config, "spatial_merge_size"),
            channels=size_of(vision_config, "in_channels"),
            rope_theta=float(rope["rope_theta"]),
            activation=_ACTIVATIONS[vision_config.hidden_act],
            **self._spec_fields(vision_config),
        )
        check_combined_sizes(self.spec, vision_config)

    @abstractmethod
    def _spec_fields(self, config: Any) -> dict[str, Any]:
        """The fields of `TowerSpec` that this family's config spells in its own way."""

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return weight_shapes(self.spec, self.record.weight_names)

    def prepare_capture_inputs(self, token_budget: int, max_items: int) -> CaptureInputs:
        """Dummy inputs for one graph: `max_items` strips that together cover the budget."""
        for name, value in (("token_budget", token_budget), ("max_items", max_items)):
            if value < 1:
                raise ValueError(f"{name} must be positive, not {value}")
            require_at_most(name, value, MAX_TOKENS)
        # Ceiling division. A floor would hold less than the budget, and zero elements once there
        # are more items than tokens: see tests/test_zero_element_capture.py.
        item_tokens = -(-token_budget // max_items)
        capacity, merge = item_tokens * max_items, self.spec.merge
        require_at_most("token_budget, rounded up by max_items,", capacity, MAX_TOKENS)
        # Stride-0 views of one grid and one patch, so sizing a whole ladder takes little memory.
        grid = torch.tensor([1, merge, merge * item_tokens], device="cpu").expand(max_items, 3)
        if max_items <= _MAX_WRITABLE_GRIDS:
            grid = grid.contiguous()
        patch = torch.zeros(self.spec.patch_shape, dtype=torch.float32, device="cpu")
        pixels = patch.expand(capacity * self.spec.patches_per_token, *patch.shape)
        return CaptureInputs(pixels, grid, capacity)
