"""Read and check encoder results for a language model, and work out their videos' timing."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import cache
from itertools import combinations

import torch
from numpy import ndarray
from torch import Tensor

from ..adapters import MODEL_TYPES
from ..media.formats import is_named_like_media
from ..output import EncoderOutput, load_output, views_of

logger = logging.getLogger(__name__)

OutputSource = EncoderOutput | str | os.PathLike[str] | Iterable["OutputSource"]


def items_of(results: OutputSource, kind: str) -> list[EncoderOutput]:
    """One result for each image or video, in order. All must be of `kind`, and from one model."""
    items = [item for result in _read(results) for item in views_of(result)]
    for index, item in enumerate(items):
        # vLLM finds out about an image's second frame only inside its engine, which then stops.
        record = MODEL_TYPES.get(item.model_type or "")
        found = "video" if item.grid_thw[0, 0] > 1 else item.origins[0].kind
        if record is not None and record.takes_tiles:
            found = "image"
        if found not in (kind, None):
            article = "an" if found == "image" else "a"
            raise ValueError(f"item {index} is {article} {found}, but was given among the {kind}s")
    require_one_model(items)
    for item in items:
        require_takes_results(item.model_type)
    return items


def require_takes_results(model_type: str | None) -> None:
    record = MODEL_TYPES.get(model_type or "")
    if record is not None and not record.takes_results:
        raise ValueError(
            f"{model_type} cannot be given results in place of pictures: we cannot build its "
            "inputs from them; give the model the pictures, under accelerate"
        )


def _read(results: OutputSource) -> Iterator[EncoderOutput]:
    if isinstance(results, EncoderOutput):
        yield results
    elif isinstance(results, str | os.PathLike):
        try:
            yield load_output(results)
        except ValueError:
            if not is_named_like_media(os.fspath(results)):
                raise
            message = f"{results} is a picture or a video; encode it, and pass the result"
            raise ValueError(message) from None
    # A set has no order, and an array or a tensor holds pixels or bare embeddings.
    elif isinstance(results, Iterable) and not isinstance(
        results, Set | Mapping | Tensor | ndarray
    ):
        for result in results:
            yield from _read(result)
    else:
        raise ValueError(f"expected an encoder's result or a path, not {type(results).__name__}")


def require_one_model(items: list[EncoderOutput]) -> None:
    shapes = {describe_shape(item.embeddings.shape[1], len(item.deepstack)) for item in items}
    model_types = {item.model_type for item in items if item.model_type}
    for found in (model_types, shapes):
        if len(found) > 1:
            raise ValueError(f"the results come from different models: {'; '.join(sorted(found))}")
    distinct = {repr(item.identity): item.identity for item in items if item.identity}
    for first, second in combinations(distinct.values(), 2):
        if first.differs_from(second):
            raise ValueError(f"the results come from different checkpoints: {first}; {second}")


def describe_shape(width: int, deepstack_levels: int) -> str:
    return f"width {width} with {deepstack_levels} deepstack levels"


def time_input_of(items: list[EncoderOutput]) -> str | None:
    """The name of the model's input for video times, or "unknown" if no result names a model."""
    known = [MODEL_TYPES[item.model_type] for item in items if item.model_type in MODEL_TYPES]
    return known[0].processors.time_input if known else "unknown"


def frame_times(video: EncoderOutput, index: int) -> Tensor:
    if video.timestamps is None:
        raise ValueError(
            f"video {index} has no timestamps, which this model needs; "
            "encode it with encode_videos(frames, frame_rate=...), or from its file"
        )
    return video.timestamps


def seconds_per_frame(video: EncoderOutput, index: int) -> float:
    """The interval between sampled frames: duration over frame count, as in transformers."""
    times, duration = frame_times(video, index), video.origins[0].duration
    if duration is not None:
        return duration / len(times)
    if video.grid_thw[0, 0] == 1:
        return 1.0  # the model multiplies this by the temporal group's index, which is 0
    _warn_of_estimated_rate()
    return (times[-1] - times[0]).item() / (len(times) - 1)


@cache
def _warn_of_estimated_rate() -> None:
    logger.warning(
        "a stored video has no video_duration, so its sampling rate is estimated from its "
        "timestamps, and Qwen2.5-VL's positions may be off by one; "
        "for exact ones, run encode with --overwrite"
    )


def concatenate_levels(out: EncoderOutput) -> Tensor:
    """Join the levels as vLLM and SGLang do: columns [embeddings | deepstack 0 | ...]."""
    return torch.cat([out.embeddings, *out.deepstack], dim=1) if out.deepstack else out.embeddings
