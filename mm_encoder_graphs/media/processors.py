"""Build transformers' image or video processor, from a checkpoint's settings or from a user's own.

Only Qwen's processors are built, because the preprocessor reimplements their steps and no others.
"""

from __future__ import annotations

import re
from copy import deepcopy
from typing import Any, NamedTuple

from ..adapters.base import Adapter

CLIP_SIZED_PROCESSOR = "Qwen3VLVideoProcessor"  # its `size` bounds a whole clip, not a frame
_QWEN_CLASSES = {
    "image": ("Qwen2VLImageProcessor",),
    "video": ("Qwen2VLVideoProcessor", CLIP_SIZED_PROCESSOR),
}
_ANY_QWEN_CLASS = re.compile(r"Qwen[\d_]+(VL|Omni)?(Moe)?(Image|Video)Processor(Fast|Pil)?")
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class NoProcessor(NamedTuple):
    """A placeholder for a processor that is unavailable. Patches can still be encoded."""

    cause: str


def build_processor(adapter: Adapter, kind: str, source: Any) -> Any:
    """`kind` is "image" or "video". The result is a processor or a `NoProcessor`.

    `source` is a dict of settings, a processor, None for the family's defaults, or a `NoProcessor`.
    """
    import transformers

    if isinstance(source, NoProcessor):
        return source
    known = adapter.record.processors
    spec = adapter.spec
    geometry = {
        "patch_size": spec.patch,
        "temporal_patch_size": spec.temporal_patch,
        "merge_size": spec.merge,
    }
    default_class = known.video_class if kind == "video" else known.image_class
    if source is None:
        source = (known.video_settings if kind == "video" else known.image_settings) | geometry
    elif not isinstance(source, dict):
        source = _settings_of(source, kind, default_class)
    name = _class_name(source, kind, default_class)
    if name not in _QWEN_CLASSES[kind]:
        return NoProcessor(f"this model's {kind} processor is {name}, not Qwen's")

    processor_class = getattr(transformers, name)
    settings = deepcopy(source)
    if kind == "video" and known.video_size:
        settings = {key: settings[key] for key in settings.keys() - _EDGES.keys()}
        settings["size"] = known.video_size
    settings["size"] = _size(settings.get("size") or {}, processor_class.size)
    processor = processor_class.from_dict(settings)
    for name, value in geometry.items():
        if getattr(processor, name) != value:
            raise ValueError(f"{name} is {getattr(processor, name)}, but the tower's is {value}")
    for edge in _EDGES.values():
        if not isinstance(pixels := processor.size[edge], int | float) or pixels <= 0:
            raise ValueError("neither size nor min_pixels and max_pixels give a range of pixels")
    return processor


def _settings_of(processor: Any, kind: str, default_class: str) -> dict[str, Any]:
    # Match by prefix, since each back end has a class of its own, such as `...Pil`.
    for cls in type(processor).__mro__:
        if cls.__name__.startswith((default_class, *_QWEN_CLASSES[kind])):
            return processor.to_dict() | {f"{kind}_processor_type": cls.__name__}
    raise ValueError(f"it holds a {type(processor).__name__}, not a {default_class}")


def _class_name(settings: dict[str, Any], kind: str, default_class: str) -> str:
    """The class that the settings name. Videos may share the file that is meant for images."""
    named = str(
        settings.get(f"{kind}_processor_type") or settings.get("image_processor_type") or ""
    )
    if named in _QWEN_CLASSES[kind] or (named and not _ANY_QWEN_CLASS.fullmatch(named)):
        return named
    # Qwen's image processor has had several names, such as Qwen2_5_VLImageProcessor and ...Fast.
    return _QWEN_CLASSES[kind][0] if named and kind == "image" else default_class


def _size(given: Any, default: Any) -> Any:
    """The `size` setting, as a new dict.

    Some releases of transformers write min_pixels and max_pixels into the dict that they get.
    """
    if not isinstance(given, dict):
        return given
    # Older releases saved the edges as min_pixels and max_pixels, sometimes beside the edge keys.
    legacy = {edge: given[key] for key, edge in _EDGES.items() if given.get(key) is not None}
    size = {key: value for key, value in given.items() if key not in _EDGES and value is not None}
    return (dict(default) if legacy or not size else {}) | legacy | size
