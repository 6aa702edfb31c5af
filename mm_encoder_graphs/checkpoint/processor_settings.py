"""Find a checkpoint's preprocessor settings, which may not be stored beside its weights."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..adapters.base import Adapter
from ..errors import CheckpointError, first_line
from ..media.preprocess import Preprocessor
from ..media.processors import NoProcessor
from .files import PIPELINE_INDEX, Folder, Subfolder

logger = logging.getLogger(__name__)


class ProcessorSettings(NamedTuple):
    """The sources for `Preprocessor`, and the name of the folder that they come from."""

    image: Any
    video: Any
    where: str


def read_preprocessor(
    files: Folder, adapter: Adapter, min_pixels: int | None = None, max_pixels: int | None = None
) -> Preprocessor:
    unset = _unset_source(files)
    settings = find_settings(files) or ProcessorSettings(unset, unset, files.name)
    if settings.where != files.name:
        logger.info("%s gets the preprocessor settings of %s", files.name, settings.where)
    return preprocessor_of(settings, adapter, min_pixels, max_pixels)


def find_settings(files: Folder) -> ProcessorSettings | None:
    """The settings of the nearest folder that has any, with transformers' precedence of files."""
    for folder in _candidate_folders(files):
        combined = folder.read_json("processor_config.json") or {}
        shared = folder.read_json("preprocessor_config.json")
        video_only = folder.read_json("video_preprocessor_config.json")
        image = _first_not_none(combined.get("image_processor"), shared)
        video = _first_not_none(combined.get("video_processor"), video_only, shared)
        if image is not None or video is not None:
            unset = _unset_source(files)
            image, video = _first_not_none(image, unset), _first_not_none(video, unset)
            return ProcessorSettings(image, video, folder.name)
    return None


def _unset_source(files: Folder) -> NoProcessor | None:
    """What stands for settings that were not found. None selects the family's defaults."""
    if files.outage is None:
        return None
    # The checkpoint may have some, so defaults would make the results depend on the network.
    return NoProcessor(f"cannot get the preprocessor settings of {files.name}: {files.outage}")


def preprocessor_of(
    settings: ProcessorSettings,
    adapter: Adapter,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
) -> Preprocessor:
    try:
        preprocessor = Preprocessor(adapter, settings.image, settings.video, min_pixels, max_pixels)
    except (ValueError, TypeError) as error:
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
    sizes_clips = preprocessor.supports("video") and adapter.sizes_clips(
        preprocessor.video_processor
    )
    if sizes_clips and _is_for_images(settings.video):
        logger.warning(
            "%s has settings for images only. Their size bounds a whole video here, and may bound "
            "each frame in transformers; add the model's video_preprocessor_config.json",
            settings.where,
        )
    return preprocessor


def _is_for_images(settings: Any) -> bool:
    return (
        bool(settings)
        and "image_processor_type" in settings
        and "video_processor_type" not in settings
    )


def _first_not_none(*candidates: Any) -> Any:
    return next((each for each in candidates if each is not None), None)


def _candidate_folders(files: Folder) -> Iterator[Folder]:
    yield files
    yield _processor_folder(files, component=None)
    while files.parent is not None:
        yield _processor_folder(files.parent, component=files.folder.absolute().name)
        yield (files := files.parent)


def _processor_folder(pipeline: Folder, component: str | None) -> Folder:
    """The subfolder in which a diffusers pipeline keeps its processor, as named by its index."""
    index = pipeline.read_json(PIPELINE_INDEX) or {}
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
    return Subfolder(pipeline, names[0] if names else "processor")


def _is_qwen_processor(name: str, entry: Any) -> bool:
    """Whether an entry of the pipeline index, which is [library, class], is a Qwen processor."""
    is_component = name.isidentifier() and isinstance(entry, list) and len(entry) == 2
    return is_component and re.match("Qwen.*Processor", str(entry[1])) is not None


def _trailing_digits(component: str) -> str:
    return component[len(component.rstrip("0123456789")) :]
