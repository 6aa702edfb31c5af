"""What is known of a model type: its adapter, its parts, and transformers' classes for it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from ..tower.layers import Parts

if TYPE_CHECKING:
    from .base import Adapter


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
    videos_as_images: bool = False  # the prompt gives each of a video's frames as an image
    also_fits: tuple[str, ...] = ()  # what else checkpoints name in place of `processor_class`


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
    vllm_modules: tuple[str, ...] = ()  # their paths in vLLM's model, if those differ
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

    @property
    def vllm_paths(self) -> tuple[str, ...]:
        return self.vllm_modules or self.held_modules

    def tower_in(self, stock: Any) -> Any:
        """transformers' tower, given the module from which the weights are named."""
        return stock.get_submodule(self.held_modules[0]) if self.holder else stock
