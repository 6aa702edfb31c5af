"""What a family provides: a record for each of its model types, and an adapter."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..output import EncoderOutput
from ..tower.layers import Parts, Tower
from ..tower.limits import MAX_TOKENS, require_at_most
from ..tower.spec import TowerSpec
from ..tower.weights import WeightSource
from .sizes import check_combined_sizes, check_depth

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}
# transformers would generate `num_labels` label names, however many, and a tower has no labels.
_UNREAD_KEYS = ("model_type", "num_labels")
# What transformers' `fusion_config` puts in the place of `patch_embed.proj`: the same, flattened.
FUSED_LAYER = "patch_embed.linear_proj"


class CaptureInputs(NamedTuple):
    pixel_values: Tensor  # [patches, C, T, P, P]
    grid_thw: Tensor  # [items, 3]
    token_capacity: int


class Processors(NamedTuple):
    """transformers' processors, with fallback settings for a checkpoint that has none."""

    processor_class: str
    image_class: str
    defaults_for: str  # the model type that the fallback settings are for
    image_settings: dict[str, Any] | None = None
    video_class: str | None = None  # None where we encode no videos
    video_settings: dict[str, Any] | None = None
    time_input: str | None = None  # how a video's times reach the model, by vLLM's name for them
    video_size: dict[str, int] | None = None  # `processor_class` forces this size on videos


class VideoCaps(NamedTuple):
    """Bounds on a video that the model's makers apply outside its processor."""

    frame_pixels: int | None = None
    tokens: int | None = None  # of the whole video


class ModelType(NamedTuple):
    """All that is known of one `model_type` of transformers."""

    name: str
    adapter: type[Adapter]
    parts: Parts
    processors: Processors
    transformers_tower: str  # the class in transformers' modeling file for `tower_type`
    architecture: str  # the whole model's class, under which serving stacks register it too
    # From the top of a config of `tower_type` to the part that the adapter reads.
    config_path: tuple[str, ...] = ("vision_config",)
    # Where the head lies beside the tower: the class that holds both, and their names in it, the
    # tower first. Weights are then named from that holder.
    holder: str | None = None
    held_modules: tuple[str, ...] = ()
    served_by: tuple[str, ...] = ()  # the plug-ins whose tests run this type in the real stack
    tower_of: str | None = None  # another model type, whose tower class this one reuses
    wraps: str | None = None  # the config key of the wrapped model, which may be of another type
    takes_results: bool = True  # whether we can build its prompts for results in place of pictures

    @property
    def tower_type(self) -> str:
        return self.tower_of or self.name

    @property
    def takes_tiles(self) -> bool:
        return self.adapter.takes_tiles

    def tower_in(self, stock: Any) -> Any:
        """transformers' tower, given the module from which the weights are named."""
        return stock.get_submodule(self.held_modules[0]) if self.holder else stock


class Adapter(ABC):
    """One family of towers. `config` is transformers' object at the record's `config_path`."""

    # How the names of the family's tensors can start, including those that a config leaves out.
    name_starts: tuple[str, ...]
    takes_tiles = False
    # Whether every model that holds this tower reads our head's output. Many hold a SigLIP, and
    # read something else.
    implies_its_head = False

    def __init__(self, record: ModelType, config: Any) -> None:
        self.record, self.model_type, self.config = record, record.name, config
        self.spec = self._read_spec(config)
        check_combined_sizes(self.spec, getattr(config, "vision_config", config))

    @classmethod
    def build_config(cls, config_class: Any, fields: dict[str, Any]) -> Any:
        """Build transformers' config from the part of config.json at `config_path`."""
        fields = {key: value for key, value in fields.items() if key not in _UNREAD_KEYS}
        check_depth(fields)
        return config_class(**fields)

    @abstractmethod
    def _read_spec(self, config: Any) -> TowerSpec: ...

    def allocate(self, device: torch.device, dtype: torch.dtype) -> Tower:
        return Tower(self.record.parts, WeightSource(self.spec, device, dtype))

    def skeleton(self) -> Tower:
        """The tower without memory, for its tensors' names and shapes."""
        return self.allocate(torch.device("meta"), torch.float32)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(weight.shape) for name, weight in self.skeleton().weights.items()}

    def weight_name(self, stored: str) -> str | None:
        """Our name for a checkpoint's tensor, given without its prefix. None leaves it unread."""
        # Some exports store these buffers, which the config determines.
        if stored.endswith(("inv_freq", "position_ids")):
            return None
        return stored.replace(FUSED_LAYER, "patch_embed.proj")

    def prepare_capture_inputs(self, token_budget: int, max_items: int) -> CaptureInputs:
        """Dummy inputs for one graph: `max_items` equal items that together cover the budget."""
        for name, value in (("token_budget", token_budget), ("max_items", max_items)):
            if value < 1:
                raise ValueError(f"{name} must be positive, not {value}")
            require_at_most(name, value, MAX_TOKENS)
        # Ceiling division. A floor would hold less than the budget, and zero elements once there
        # are more items than tokens: see tests/test_zero_element_capture.py.
        item = self.spec.grid_for(-(-token_budget // max_items))
        capacity = self.spec.tokens(item) * max_items
        require_at_most("token_budget, rounded up by max_items,", capacity, MAX_TOKENS)
        # Stride-0 views of one grid and one patch, so sizing a whole ladder takes little memory.
        grid = torch.tensor(item, device="cpu").expand(max_items, 3)
        patch = torch.zeros(self.spec.patch_shape, dtype=torch.float32, device="cpu")
        pixels = patch.expand(math.prod(item) * max_items, *patch.shape)
        return CaptureInputs(pixels, grid, capacity)

    def processor_classes(self, kind: str) -> tuple[str, ...]:
        """The "image" or "video" processors whose results we reproduce."""
        known = self.record.processors
        return (known.image_class if kind == "image" else str(known.video_class),)

    def processor_name(self, kind: str, named: str) -> str:
        """The class that a checkpoint's settings mean by `named`."""
        return re.sub("(Fast|Pil)$", "", named)

    def default_settings(self, kind: str) -> dict[str, Any]:
        known = self.record.processors
        return (known.image_settings if kind == "image" else known.video_settings) or {}

    def build_processor(self, kind: str, processor_class: Any, settings: dict[str, Any]) -> Any:
        """Raises ValueError for settings that do not fit the tower."""
        return processor_class.from_dict(settings)

    @staticmethod
    def frame_size(
        processor: Any, spec: TowerSpec, empty: Tensor, area: Any, cap: bool
    ) -> Sequence[int]:
        """The sizing rule for frames of any size: the height and width that the processor gives.

        `empty` has the shape of no images or no videos, so resizing it costs nothing. `area` is
        the range of pixels, and `cap` asks for the processor's token budget for videos.
        """
        raise NotImplementedError

    @staticmethod
    def sizes_clips(processor: Any) -> bool:
        """Whether the processor's `size` bounds a whole video, and not each of its frames."""
        return False

    def video_caps(self, video_processor: Any, image_processor: Any) -> VideoCaps:
        return VideoCaps()

    @classmethod
    def described_for_prompts(cls, images: Sequence[EncoderOutput]) -> dict[str, Any]:
        """What the processor's `replace_image_token` reads about these pictures."""
        return {"image_grid_thw": [image.grid_thw[0] for image in images]}

    def stock_skeleton(self, attention: str) -> Any:
        """transformers' own tower and head, on the meta device, with our names for the weights."""
        record = self.record
        modeling = import_module(
            f"transformers.models.{record.tower_type}.modeling_{record.tower_type}"
        )
        config = deepcopy(self.config)
        config._attn_implementation = attention
        # Not `_from_config`, which swaps in the classes that another model's load has registered.
        with torch.device("meta"):
            stock = getattr(modeling, record.holder or record.transformers_tower)(config)
        for name, _ in [*stock.named_children(), *stock.named_parameters(recurse=False)]:
            if record.holder and name not in record.held_modules:
                delattr(stock, name)
        return stock

    def stock_tokens(self, stock: Any, output: Any) -> Tensor:
        """The [tokens, out width] that transformers' head makes of its tower's output."""
        return output.pooler_output


def transformers_release() -> tuple[int, ...]:
    """The installed major and minor version."""
    return tuple(map(int, import_module("transformers").__version__.split(".")[:2]))


def activation_of(config: Any) -> str:
    if config.hidden_act not in _ACTIVATIONS:
        raise ValueError(
            f"hidden_act {config.hidden_act!r} is not one of {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[config.hidden_act]
