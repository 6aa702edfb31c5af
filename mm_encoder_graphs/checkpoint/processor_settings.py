"""Find a checkpoint's preprocessor settings, which may not be stored beside its weights."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..adapters.base import Adapter
from ..errors import CheckpointError, first_line
from ..media.preprocess import NoProcessor, Preprocessor
from .files import PIPELINE_INDEX, Folder, Subfolder
from .hub import NotCached

logger = logging.getLogger(__name__)


class ProcessorSettings(NamedTuple):
    """The sources for `Preprocessor`, and the name of the folder that they come from."""

    image: Any
    video: Any
    where: str


def find_settings(files: Folder, base: Folder) -> ProcessorSettings:
    """The nearest settings of each kind. `base` holds the weights, and is searched last."""
    (image, where), (video, _) = (_nearest(kind, files, base) for kind in ("image", "video"))
    return ProcessorSettings(image, video, where)


def preprocessor_of(
    settings: ProcessorSettings,
    adapter: Adapter,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
    processor_kwargs: Mapping[str, Any] | None = None,
) -> Preprocessor:
    options = min_pixels, max_pixels, processor_kwargs
    try:
        preprocessor = Preprocessor(adapter, settings.image, settings.video, *options)
    except (ValueError, TypeError) as error:
        if processor_kwargs:
            preprocessor_of(settings, adapter)  # raises if the checkpoint is at fault
            raise ValueError(f"processor_kwargs are not usable: {first_line(error)}") from None
        raise CheckpointError(
            f"the preprocessor_config.json or processor_config.json of {settings.where} is not "
            f"usable ({first_line(error)}); restore the one that was published with the model"
        ) from None
    sources = {"image": settings.image, "video": settings.video}
    if unset := [kind for kind in sources if sources[kind] is None and preprocessor.supports(kind)]:
        logger.warning(
            "%s has no preprocessor settings for %s; using the defaults of %s",
            settings.where,
            " or ".join(f"{kind}s" for kind in unset),
            adapter.record.processors.defaults_for,
        )
    return preprocessor


def _nearest(kind: str, files: Folder, base: Folder) -> tuple[Any, str]:
    """The order of files is transformers'. None stands for the family's defaults."""
    names = ["video_preprocessor_config.json"] * (kind == "video") + ["preprocessor_config.json"]
    try:
        for root in dict.fromkeys((files, base)):
            for folder in _candidate_folders(root):
                found = (folder.read_json("processor_config.json") or {}).get(f"{kind}_processor")
                for name in names:
                    found = folder.read_json(name) if found is None else found
                if found is not None:
                    return found, folder.name
            root.raise_if_unreachable(names[0])
    except NotCached as error:  # other settings would make the results depend on the network
        return NoProcessor(f"the preprocessor settings are unknown ({error})"), files.name
    return None, files.name


def _candidate_folders(files: Folder) -> Iterator[Folder]:
    yield files
    yield _processor_folder(files, component=None)
    while files.parent is not None:
        yield _processor_folder(files.parent, component=files.folder.absolute().name)
        yield (files := files.parent)


def _processor_folder(pipeline: Folder, component: str | None) -> Folder:
    """The subfolder in which a diffusers pipeline keeps its processor, as named by its index."""
    usual = Subfolder(pipeline, "processor")
    try:
        index = pipeline.read_json(PIPELINE_INDEX) or {}
    except NotCached:  # transformers downloads a pipeline's parts without it
        if not usual.folder.is_dir():
            raise
        return usual
    names = [name for name, entry in index.items() if _is_qwen_processor(name, entry)]
    if len(names) > 1 and component is not None:  # tokenizer_2 belongs to text_encoder_2
        names = [
            name for name in names if _trailing_digits(name) == _trailing_digits(component)
        ] or names
    if len(names) > 1:
        raise CheckpointError(
            f"{pipeline.name} has several processors ({', '.join(names)}); "
            "copy the right one's files into the model's own folder"
        )
    return Subfolder(pipeline, names[0]) if names else usual


def _is_qwen_processor(name: str, entry: Any) -> bool:
    """Whether an entry of the pipeline index, which is [library, class], is a Qwen processor."""
    is_component = name.isidentifier() and isinstance(entry, list) and len(entry) == 2
    return is_component and re.match("Qwen.*Processor", str(entry[1])) is not None


def _trailing_digits(component: str) -> str:
    return component[len(component.rstrip("0123456789")) :]
