"""Find the tower, and the settings for its pictures, in whatever `accelerate` was given."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from torch import nn

from ...adapters import MODEL_TYPES
from ...adapters.base import Adapter
from ...adapters.records import ModelType
from ...checkpoint.files import LORA_CONFIG, Folder, Subfolder, open_files
from ...checkpoint.lora import weights_folder
from ...checkpoint.processor_settings import ProcessorSettings, find_settings, preprocessor_of
from ...errors import CheckpointError
from ...media.preprocess import NoProcessor, Notice, Preprocessor

_TOWERS = {record.transformers_tower for record in MODEL_TYPES.values()}
_ANY_REVISION = " at main, whatever was loaded"
_PASS_PROCESSOR = "pass accelerate(model, processor=processor) to use your processor's"


def find_tower(holder: object) -> tuple[str, Any]:
    """The model type, and the module from which weights are named: the tower, or its holder."""
    modules = list(dict.fromkeys(modules_in(holder)))
    towers = [module for module in modules if tower_class_of(module)]
    found = [place for tower in towers if (place := _place_of(tower, modules))]
    # Some pipelines have a SigLIP beside their language model. It is taken only if it is alone.
    found = [place for place in found if place[0].adapter.implies_its_head] or found
    if len(found) != 1:
        cause = f"{type(holder).__name__} has {len(found)} supported vision towers; pass one"
        if towers and towers[0] is holder:
            cause = f"{type(holder).__name__}'s head lies beside its tower; pass the whole model, a"
        raise ValueError(f"{cause} transformers model of type {', '.join(MODEL_TYPES)}")
    ((own, visual),) = found
    tower_type = own.name
    if own.holder:
        return tower_type, visual
    for module in modules:  # ColQwen2 and Cosmos 3 have no tower class of their own
        record = MODEL_TYPES.get(getattr(getattr(module, "config", None), "model_type", ""))
        if (
            record
            and (record.wraps or record.tower_of == tower_type)
            and visual in module.modules()
        ):
            return record.name, visual
    return tower_type, visual


def _place_of(tower: Any, modules: list[nn.Module]) -> tuple[ModelType, Any] | None:
    """The tower's record, with its holder or else itself. Many models hold the same classes."""
    name = tower_class_of(tower).__name__
    records = [r for r in MODEL_TYPES.values() if r.transformers_tower == name and not r.tower_of]
    for module in (module for module in modules if tower in module.children()):
        children, classes = dict(module.named_children()), type(module).__mro__
        model_type = getattr(getattr(module, "config", None), "model_type", None)
        for record in records:
            is_holder = model_type == record.name or record.holder in (c.__name__ for c in classes)
            if record.holder and is_holder and children.keys() >= {*record.held_modules}:
                return record, module
    alone = next((record for record in records if not record.holder), None)
    return (alone, tower) if alone and getattr(tower, "use_head", True) else None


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
        return _from_processor(processor, holder, adapter)
    for name in ("processor", "image_processor"):
        try:
            return _from_processor(getattr(holder, name, None), holder, adapter)
        except ValueError:
            continue  # diffusers' `image_processor`, for one, belongs to the VAE
    return _from_checkpoint(holder, adapter)


def _from_processor(
    processor: Any, holder: object, adapter: Adapter
) -> tuple[Preprocessor, Notice | None]:
    images = getattr(processor, "image_processor", processor)
    videos, notice = getattr(processor, "video_processor", None), None
    try:
        if not hasattr(images, "to_dict"):
            raise ValueError(f"a {type(images).__name__} is not a transformers image processor")
        if videos is None and adapter.record.processors.video_class:
            settings = _checkpoint_settings(holder)
            videos = settings.video
            source = f"those of {settings.where}" if videos else "the defaults"
            notice = Notice(logging.INFO, f"images get the processor's settings, videos {source}")
        return Preprocessor(adapter, images, videos), notice
    except ValueError as error:
        raise ValueError(f"the processor does not fit {adapter.model_type}: {error}") from None


def _from_checkpoint(holder: object, adapter: Adapter) -> tuple[Preprocessor, Notice]:
    settings = _checkpoint_settings(holder)
    if settings.image is None and settings.video is None:
        text = (
            "pictures get the default preprocessor settings of "
            f"{adapter.record.processors.defaults_for} ({settings.where} has none)"
        )
        return Preprocessor(adapter), Notice(logging.WARNING, f"{text}; {_PASS_PROCESSOR}")
    try:
        preprocessor = preprocessor_of(settings, adapter)
    except CheckpointError as error:
        preprocessor = preprocessor_of(_unknown_settings(error), adapter)
    level = logging.WARNING if settings.where.endswith(_ANY_REVISION) else logging.INFO
    text = f"pictures get the preprocessor settings of {settings.where}; {_PASS_PROCESSOR}"
    return preprocessor, Notice(level, text)


def _checkpoint_settings(holder: object) -> ProcessorSettings:
    """The model itself needs no settings, so a failure only makes raw pictures refused."""
    _, stock = find_tower(holder)
    holders = [module for module in modules_in(holder) if stock in module.modules()]
    model: Any = next((m for m in holders if getattr(m, "name_or_path", "")), None)
    if model is None:
        # transformers sets this on the parameters that it reads from a checkpoint.
        if any(getattr(p, "_is_hf_initialized", False) for p in holders[-1].parameters()):
            return _unknown_settings("the tower does not say which checkpoint it came from")
        return ProcessorSettings(None, None, "a model without a checkpoint")
    name = model.name_or_path
    try:
        first, *others = (
            find_settings(folder, weights_folder(folder)) for folder in possible_folders(model)
        )
    except CheckpointError as error:
        return _unknown_settings(f"cannot get the preprocessor_config.json of {name}: {error}")
    if any((other.image, other.video) != (first.image, first.video) for other in others):
        return _unknown_settings(
            f"the model may be any of {1 + len(others)} folders or revisions of {name}, "
            "whose preprocessor settings differ"
        )
    is_known = _possible_commits(model) != [None] or Path(name).is_dir()
    return first if is_known else first._replace(where=first.where + _ANY_REVISION)


def _unknown_settings(cause: object) -> ProcessorSettings:
    absent = NoProcessor(f"{cause}; {_PASS_PROCESSOR}")
    return ProcessorSettings(absent, absent, "")


def possible_folders(model: Any) -> Iterator[Folder]:
    """Each checkpoint that the model may have been loaded from."""
    for commit in _possible_commits(model):
        yield from _model_folders(open_files(model.name_or_path, commit, as_recorded=True), model)


def _possible_commits(model: Any) -> list[str | None]:
    """Newer releases of transformers record no commit, so any with cached weights is possible."""
    if commit := getattr(model.config, "_commit_hash", None):
        return [commit]
    cached = Path(constants.HF_HUB_CACHE, "--".join(("models", *model.name_or_path.split("/"))))
    paths = (path.relative_to(cached) for path in cached.glob("snapshots/**/*"))
    commits = {path.parts[1] for path in paths if path.suffix in (".safetensors", ".bin")}
    return [*sorted(commits)] or [None]


def _model_folders(files: Folder, model: Any) -> list[Folder]:
    """The folders that may hold this model, since transformers does not record `subfolder`."""
    names = sorted(path.parent.name for path in files.folder.glob("*/config.json"))
    found: list[Folder] = [files] if files.has("config.json") or files.has(LORA_CONFIG) else []
    for folder in (Subfolder(files, name) for name in names):
        with suppress(CheckpointError):  # a neighbour's broken config is not this model's fault
            if (folder.read_json("config.json") or {}).get("model_type") == model.config.model_type:
                found.append(folder)
    return found or [files]
