"""Find the tower, and the settings for its pictures, in whatever `accelerate` was given."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from ...adapters.base import Adapter
from ...adapters.model_types import MODEL_TYPES
from ...checkpoint.files import Folder, Subfolder, open_files
from ...checkpoint.processor_settings import find_settings, preprocessor_of
from ...errors import CheckpointError
from ...media.preprocess import Notice, Preprocessor

_TOWERS = {record.transformers_tower: record.tower_type for record in MODEL_TYPES.values()}
_PASS_PROCESSOR = "pass accelerate(model, processor=processor) to use your processor's"


def find_tower(holder: object) -> tuple[str, Any]:
    """The model type, and the module from which weights are named: the tower, or its holder."""
    towers = {module: cls for module in modules_in(holder) if (cls := tower_class_of(module))}
    # Some pipelines have a SigLIP beside their language model. It is taken only if it is alone.
    towers = {m: cls for m, cls in towers.items() if _TOWERS[cls.__name__] != "siglip"} or towers
    if len(towers) != 1:
        raise ValueError(
            f"{type(holder).__name__} has {len(towers)} supported vision towers; "
            f"pass one transformers model of type {', '.join(MODEL_TYPES)}"
        )
    ((visual, tower_class),) = towers.items()
    tower_type = _TOWERS[tower_class.__name__]
    if (own := MODEL_TYPES[tower_type]).holder:
        for module in modules_in(holder):
            children = dict(module.named_children())
            if children.get(own.held_modules[0]) is visual and children.keys() >= {
                *own.held_modules
            }:
                return tower_type, module
        raise ValueError(f"{tower_type}'s head lies beside its tower; pass the whole model")
    for module in modules_in(holder):  # ColQwen2 and Cosmos 3 have no tower class of their own
        record = MODEL_TYPES.get(getattr(getattr(module, "config", None), "model_type", ""))
        if (
            record
            and (record.wraps or record.tower_of == tower_type)
            and visual in module.modules()
        ):
            return record.name, visual
    return tower_type, visual


def tower_class_of(module: nn.Module) -> Any:
    """The supported tower that this module's class is, or derives from."""
    return next((cls for cls in reversed(type(module).__mro__) if cls.__name__ in _TOWERS), None)


def modules_in(holder: object, depth: int = 2) -> Iterator[nn.Module]:
    """All modules in `holder`. A pipeline holds its models as attributes, and may be wrapped."""
    if isinstance(holder, nn.Module):
        yield from holder.modules()
    elif depth:
        for value in getattr(holder, "__dict__", {}).values():
            yield from modules_in(value, depth - 1)


def choose_preprocessor(
    holder: object, processor: Any, adapter: Adapter
) -> tuple[Preprocessor, Notice | None]:
    """Take the settings from `processor`, else from a pipeline's, else from the checkpoint."""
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
    if videos is not None or not preprocessor.supports("video"):
        return preprocessor, None
    defaults_for = adapter.record.processors.defaults_for
    text = f"images get the processor's settings, videos the defaults of {defaults_for}"
    return preprocessor, Notice(logging.INFO, text)


def _from_checkpoint(holder: object, adapter: Adapter) -> tuple[Preprocessor, Notice]:
    model: Any = next((m for m in modules_in(holder) if getattr(m, "name_or_path", "")), None)
    cause = "the model names no checkpoint"
    if model is not None:
        # Newer releases of transformers no longer say which commit a model came from.
        name, commit = model.name_or_path, getattr(model.config, "_commit_hash", None)
        is_folder = Path(name).is_dir()
        try:
            files = open_files(name, None if is_folder else commit)
            folders = _model_folders(files, model)
            if settings := find_settings(folders[0] if len(folders) == 1 else files):
                preprocessor = preprocessor_of(settings, adapter)
                revision_note = "" if is_folder else f" at {commit or 'main, whatever was loaded'}"
                level = logging.INFO if is_folder or commit else logging.WARNING
                text = f"pictures get the preprocessor settings of {settings.where}{revision_note}"
                if len(folders) > 1:
                    level = logging.WARNING
                    text += f", though the model may be any of {len(folders)} that lie there"
                return preprocessor, Notice(level, f"{text}; {_PASS_PROCESSOR}")
            files.raise_if_unreachable("preprocessor_config.json")
            cause = f"{name} has none"
        except CheckpointError as error:
            cause = str(error)
    text = (
        "pictures get the default preprocessor settings of "
        f"{adapter.record.processors.defaults_for} ({cause}); {_PASS_PROCESSOR}"
    )
    return Preprocessor(adapter), Notice(logging.WARNING, text)


def _model_folders(files: Folder, model: Any) -> list[Folder]:
    """The folders that may hold this model, since transformers does not record `subfolder`."""
    names = sorted(path.parent.name for path in files.folder.glob("*/config.json"))
    found: list[Folder] = [files] if files.has("config.json") else []
    for folder in (Subfolder(files, name) for name in names):
        with suppress(CheckpointError):  # a neighbour's broken config is not this model's fault
            if (folder.read_json("config.json") or {}).get("model_type") == model.config.model_type:
                found.append(folder)
    return found
