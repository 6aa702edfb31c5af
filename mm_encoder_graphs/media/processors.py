"""Build transformers' image or video processor, from a checkpoint's settings or from a user's own.

Only the classes that the adapter names are built, since the preprocessor reproduces no others.
"""

from __future__ import annotations

from copy import deepcopy
from typing import Any, NamedTuple

from ..adapters.base import Adapter


class NoProcessor(NamedTuple):
    """A placeholder for a processor that is unavailable. Patches can still be encoded."""

    cause: str


def build_processor(adapter: Adapter, kind: str, source: Any) -> Any:
    """`kind` is "image" or "video". The result is a processor or a `NoProcessor`.

    `source` is a dict of settings, a processor, None for the family's defaults, or a `NoProcessor`.
    """
    import transformers

    known = adapter.record.processors
    default_class = known.video_class if kind == "video" else known.image_class
    if default_class is None:
        return NoProcessor(f"{adapter.model_type} is supported for images only")
    if isinstance(source, NoProcessor):
        return source
    classes = adapter.processor_classes(kind)
    if source is None:
        source = adapter.default_settings(kind)
    elif not isinstance(source, dict):
        source = _settings_of(source, kind, (default_class, *classes))
    # Videos may share the file that is meant for images.
    named = source.get(f"{kind}_processor_type") or source.get("image_processor_type")
    name = adapter.processor_name(kind, str(named)) if named else default_class
    if name not in classes:
        return NoProcessor(f"this model's {kind} processor is {name}, not {' or '.join(classes)}")
    return adapter.build_processor(kind, getattr(transformers, name), deepcopy(source))


def _settings_of(processor: Any, kind: str, classes: tuple[str, ...]) -> dict[str, Any]:
    # Match by prefix, since each back end has a class of its own, such as `...Pil`.
    for cls in type(processor).__mro__:
        if cls.__name__.startswith(classes):
            return processor.to_dict() | {f"{kind}_processor_type": cls.__name__}
    raise ValueError(f"it holds a {type(processor).__name__}, not a {classes[0]}")
