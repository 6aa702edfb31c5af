"""The adapter: all that the library asks of a family of towers."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..output import EncoderOutput
from ..tower.layers import Tower
from ..tower.limits import MAX_TOKENS, require_at_most
from ..tower.spec import TowerSpec
from ..tower.weights import WeightSource
from .records import ModelType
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


class UnsupportedTower(ValueError):
    def __str__(self) -> str:
        known = ", ".join(import_module(__package__).MODEL_TYPES)
        return f"{self.args[0]}; use a checkpoint of {known}"


class CaptureInputs(NamedTuple):
    pixel_values: Tensor  # [patches, C, T, P, P]
    grid_thw: Tensor  # [items, 3]
    token_capacity: int


class VideoCaps(NamedTuple):
    """Bounds on a video that the model's makers apply outside its processor."""

    frame_pixels: int | None = None
    tokens: int | None = None  # of the whole video


class Adapter(ABC):
    """One family of towers. `config` is transformers' object at the record's `config_path`."""

    # How the names of the family's tensors can start, including those that a config leaves out.
    name_starts: tuple[str, ...]
    # What some checkpoints have in place of a held module's name.
    old_names: ClassVar[Mapping[str, str]] = {}
    unread_starts: tuple[str, ...] = ()  # of tensors that no embedding depends on
    # Where `config` is the whole model's: the keys that are read beside its sub-configs, and the
    # type of its vision config.
    top_keys: tuple[str, ...] | None = None
    vision_types: tuple[str, ...] = ()
    # The index in the tower's `hidden_states` that the head reads, if it reads those.
    feature_layer: int | None = None
    takes_tiles = takes_pictures = False  # what transformers' tower takes, if not patches
    pixel_options: tuple[str, ...] = ("min_pixels", "max_pixels")  # that the sizing rule honours
    # The image processor's settings that only this family follows, which a caller may also give.
    own_settings: tuple[str, ...] = ()
    prompt_options: tuple[str, ...] = ()  # that `tokenize` takes beside the tokenizer's
    # Whether every model that holds this tower reads our head's output. Many hold a SigLIP, and
    # read something else.
    implies_its_head = False

    def __init__(self, record: ModelType, config: Any) -> None:
        self.record, self.model_type, self.config = record, record.name, config
        vision_config = getattr(config, "vision_config", config)
        self._check_vision_type(type(vision_config).model_type)
        self.spec = self._read_spec(config)
        check_combined_sizes(self.spec, vision_config)

    @classmethod
    def build_config(cls, config_class: Any, fields: dict[str, Any]) -> Any:
        """Build transformers' config from the part of config.json at `config_path`."""
        if cls.top_keys is None:
            return config_class(**_tower_fields(fields))
        parts = {key: fields[key] for key in fields.keys() & cls.top_keys}
        if (vision := fields.get("vision_config")) is not None:
            cls._check_vision_type(vision.get("model_type"))
            parts["vision_config"] = _tower_fields(vision)
        return config_class(text_config=_text_fields(fields.get("text_config") or fields), **parts)

    @classmethod
    def _check_vision_type(cls, found: object) -> None:
        if found and cls.vision_types and found not in cls.vision_types:
            raise UnsupportedTower(f"this model's tower is a {found}, not a {cls.vision_types[0]}")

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
        name = self.renamed(stored).replace(FUSED_LAYER, "patch_embed.proj")
        # Some exports store these buffers, which the config determines.
        is_buffer = name.endswith(("inv_freq", "position_ids"))
        return None if is_buffer or name.startswith(self.unread_starts) else name

    def renamed(self, stored: str) -> str:
        for old, new in self.old_names.items():
            stored = stored.replace(old, new)
        return stored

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

    def check_processor_kwargs(self, given: object) -> None:
        if not isinstance(given, Mapping):
            raise ValueError(f"processor_kwargs must be a dict, not {given!r:.80}")
        for key, value in given.items():
            if key not in self.own_settings:
                known = ", ".join(self.own_settings) or "none"
                raise ValueError(
                    f"{key!r} is not among {self.model_type}'s processor_kwargs: {known}"
                )
            is_switch = key.startswith("do_")
            if not isinstance(value, int | float) or isinstance(value, bool) != is_switch:
                wanted = "true or false" if is_switch else "a number"
                raise ValueError(f"{key} must be {wanted}, not {value!r:.80}")

    def build_processor(self, kind: str, processor_class: Any, settings: dict[str, Any]) -> Any:
        """Raises ValueError for settings that do not fit the tower."""
        return processor_class.from_dict(settings)

    @staticmethod
    def area_range(processor: Any, spec: TowerSpec) -> tuple[float, float]:
        """The pixels that the processor allows a frame, or a whole video if it `sizes_clips`."""
        return processor.size.shortest_edge, processor.size.longest_edge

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

    # Results in place of pictures

    @staticmethod
    def described_for_prompts(processor: Any, images: Sequence[EncoderOutput]) -> dict[str, Any]:
        """What the processor's `replace_image_token` reads about these pictures."""
        return {"image_grid_thw": [image.grid_thw[0] for image in images]}

    @staticmethod
    def tokenize(processor: Any, prompts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        """What the processor makes of prompts once it has expanded their placeholders."""
        return dict(processor.tokenizer(prompts, **options))

    @staticmethod
    def pooler_output(embeddings: Sequence[Tensor], frames: int) -> Any:
        """The items' embeddings, of this many frames in all, as `get_image_features` has them."""
        return tuple(embeddings)

    # transformers' own modules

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

    def stock_with(self, weights: Iterable[tuple[str, Tensor]], attention: str) -> Any:
        """`stock_skeleton` on these tensors, with zeros for those that we leave unread."""
        stock, state = self.stock_skeleton(attention), dict(weights)
        like = next(iter(state.values()))
        for name, parameter in stock.named_parameters():
            if self.weight_name(name) is None:
                state[name] = like.new_zeros(parameter.shape)
        stock.load_state_dict(state, assign=True)
        return stock

    def stock_tokens(
        self, stock: Any, pixels: Tensor, grid_thw: Tensor, /, **options: Any
    ) -> Tensor:
        """The [tokens, out width] that transformers' tower and head make of these pixels."""
        return stock(pixels, **options).pooler_output

    def tower_output(self, tower: Any, hidden: Tensor) -> dict[str, Any]:
        """What transformers' tower returns beside our head's results, given `last_hidden_state`."""
        return {"last_hidden_state": hidden}


def _tower_fields(fields: dict[str, Any]) -> dict[str, Any]:
    check_depth(fields)
    return {key: value for key, value in fields.items() if key not in _UNREAD_KEYS}


def _text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Only what a head reads, so that nothing else about the language model can stop a load."""
    from transformers import CONFIG_MAPPING

    kept = {"num_attention_heads": 1, "num_key_value_heads": 1}
    named = str(fields.get("model_type"))
    defaults = CONFIG_MAPPING[named] if named in CONFIG_MAPPING else None  # noqa: SIM401
    for key in ("hidden_size", "rms_norm_eps"):
        if (value := fields.get(key, getattr(defaults, key, None))) is not None:
            kept[key] = value
    return kept


def transformers_release() -> tuple[int, ...]:
    """The installed major and minor version."""
    return tuple(map(int, import_module("transformers").__version__.split(".")[:2]))


def activation_of(config: Any, key: str = "hidden_act") -> str:
    if (name := getattr(config, key)) not in _ACTIVATIONS:
        raise ValueError(f"{key} {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
