"""Find the tower, and the settings for its pictures, in whatever `accelerate` was given."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from ...adapters.base import Adapter
from ...adapters.model_types import MODEL_TYPES
from ...checkpoint import read_preprocessor
from ...checkpoint.files import open_files
from ...errors import CheckpointError
from ...media.preprocess import Notice, Preprocessor

_TOWERS = {record.transformers_tower: name for name, record in MODEL_TYPES.items()}
_PASS_PROCESSOR = "pass accelerate(model, processor=processor) to use your processor's"


def find_tower(holder: object) -> tuple[str, Any]:
    """The model type, and the tower."""
    towers = {module: cls for module in modules_in(holder) if (cls := tower_class_of(module))}
    if len(towers) != 1:
        raise ValueError(
            f"{type(holder).__name__} has {len(towers)} supported vision towers; "
            f"pass one transformers model of type {', '.join(MODEL_TYPES)}"
        )
    ((visual, tower_class),) = towers.items()
    return _TOWERS[tower_class.__name__], visual


def tower_class_of(module: nn.Module) -> Any:
    """The supported tower that this module's class is, or derives from."""
    return next((cls for cls in reversed(type(module).__mro__) if cls.__name__ in _TOWERS), None)


def modules_in(holder: object, depth: int = 2) -> Iterator[nn.Module]:
    """A pipeline is not a module: it keeps its models as attributes, and may be wrapped itself."""
    if isinstance(holder, nn.Module):
        yield from holder.modules()
    elif depth:
        for value in getattr(holder, "__dict__", {}).values():
            yield from modules_in(value, depth - 1)


def choose_preprocessor(
    holder: object, processor: Any, adapter: Adapter
) -> tuple[Preprocessor, Notice | None]:
    """From the given processor, else a pipeline's own, else the model's checkpoint."""
    if processor is not None:
        return _from_processor(processor, adapter)
    for name in ("processor", "image_processor"):
        try:
            return _from_processor(getattr(holder, name, None), adapter)
        except ValueError:
            continue  # diffusers' `image_processor`, for one, belongs to the VAE
    return _from_checkpoint(holder, adapter)


def _from_processor(processor: Any, adapter: Adapter) -> tuple[Preprocessor, Notice | None]:
    images = getattr(processor, "image_processor", processor)
    videos = getattr(processor, "video_processor", None)
    try:
        if not hasattr(images, "to_dict"):
            raise ValueError(f"a {type(images).__name__} is not a transformers image processor")
        preprocessor = Preprocessor(adapter, images, videos)
    except ValueError as error:
        raise ValueError(f"the processor does not fit {adapter.model_type}: {error}") from None
    if videos is not None:
        return preprocessor, None
    text = f"images get the processor's settings, videos the published ones of {adapter.model_type}"
    return preprocessor, Notice(logging.INFO, text)


def _from_checkpoint(holder: object, adapter: Adapter) -> tuple[Preprocessor, Notice]:
    model: Any = next((m for m in modules_in(holder) if getattr(m, "name_or_path", "")), None)
    cause = "the model names no checkpoint"
    if model is not None:
        # Newer releases of transformers no longer say which commit a model came from.
        name, commit = model.name_or_path, getattr(model.config, "_commit_hash", None)
        is_folder = Path(name).is_dir()
        try:
            preprocessor = read_preprocessor(
                open_files(name, None if is_folder else commit), adapter
            )
        except CheckpointError as error:
            cause = str(error)
        else:
            where = name if is_folder else f"{name} at {commit or 'main, whatever was loaded'}"
            level = logging.INFO if is_folder or commit else logging.WARNING
            text = f"pictures get the preprocessor settings of {where}; {_PASS_PROCESSOR}"
            return preprocessor, Notice(level, text)
    text = (
        f"pictures get the published default preprocessor settings of {adapter.model_type} "
        f"({cause}); {_PASS_PROCESSOR}"
    )
    return Preprocessor(adapter), Notice(logging.WARNING, text)
