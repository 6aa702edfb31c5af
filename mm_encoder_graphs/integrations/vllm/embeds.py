"""Results in the form that vLLM takes in place of pictures. This does not import vLLM."""

from __future__ import annotations

import base64
import io
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ...adapters import MODEL_TYPES
from ...output import EncoderOutput
from ..results import (
    OutputSource,
    concatenate_levels,
    frame_times,
    items_of,
    seconds_per_frame,
    time_input_of,
)


@overload
def vllm_image_embeds(
    source: OutputSource, *, http: Literal[False] = False
) -> dict[str, Tensor]: ...
@overload
def vllm_image_embeds(source: OutputSource, *, http: Literal[True]) -> list[dict[str, Any]]: ...
def vllm_image_embeds(source: OutputSource, *, http: bool = False) -> Any:
    """Turn a result, the path of a file from `encode`, or a list of those, into `image_embeds`.

    Returns the value for `multi_modal_data["image"]`; with `http`, one content part of a chat
    message for each image. vLLM needs `--enable-mm-embeds` for either.
    """
    images = items_of(source, "image")
    for model_type in {image.model_type for image in images} & MODEL_TYPES.keys():
        if MODEL_TYPES[model_type].holder:
            raise ValueError(
                f"vLLM takes no grid with which to build a prompt of {model_type}, so it cannot "
                "take results; give it the pictures, with the plug-in"
            )
    return _for_vllm("image", [_fields("image", image) for image in images], http)


@overload
def vllm_video_embeds(source: OutputSource, *, http: Literal[False] = False) -> dict[str, Any]: ...
@overload
def vllm_video_embeds(source: OutputSource, *, http: Literal[True]) -> list[dict[str, Any]]: ...
def vllm_video_embeds(source: OutputSource, *, http: bool = False) -> Any:
    """Convert results for `multi_modal_data["video"]`, with the times that the model needs.

    The arguments are those of `vllm_image_embeds`.
    """
    videos = items_of(source, "video")
    for model_type in {video.model_type for video in videos} & MODEL_TYPES.keys():
        if MODEL_TYPES[model_type].processors.videos_as_images:
            raise ValueError(
                f"vLLM builds another prompt for a result of {model_type} than for the video "
                "itself; give it the video, with the plug-in"
            )
    time_input = time_input_of(videos)
    fields = [
        _fields("video", video) | _time_fields(video, index, time_input)
        for index, video in enumerate(videos)
    ]
    return _for_vllm("video", fields, http)


def _fields(kind: str, item: EncoderOutput) -> dict[str, Tensor]:
    return {f"{kind}_embeds": concatenate_levels(item).cpu(), f"{kind}_grid_thw": item.grid_thw[0]}


def _time_fields(video: EncoderOutput, index: int, time_input: str | None) -> dict[str, Tensor]:
    if time_input is None:
        return {}
    times, groups = frame_times(video, index), int(video.grid_thw[0, 0])
    # Frames in each temporal group. The last frame is repeated to fill its group.
    group_size = -(-len(times) // groups)
    first = torch.arange(groups, device="cpu") * group_size
    last = (first + group_size - 1).clamp(max=len(times) - 1)
    fields = {}
    if time_input in ("timestamps", "unknown"):
        fields["timestamps"] = (times[first] + times[last]) / 2
    if time_input in ("second_per_grid_ts", "unknown"):
        seconds = group_size * seconds_per_frame(video, index)
        fields["second_per_grid_ts"] = torch.tensor(seconds, device="cpu")
    return fields


def _for_vllm(kind: str, items: list[dict[str, Tensor]], http: bool) -> Any:
    if not items:
        raise ValueError(f"the result holds no {kind}s")
    key = f"{kind}_embeds"
    if http:
        return [
            {"type": key, key: {name: _as_base64(value) for name, value in item.items()}}
            for item in items
        ]
    columns = {name: [item[name] for item in items] for name in items[0]}
    return {
        name: torch.cat(values) if name == key else _batched(values)
        for name, values in columns.items()
    }


def _batched(values: list[Tensor]) -> Tensor | list[Tensor]:
    """Stack the values if their shapes agree. Videos can differ in their number of timestamps."""
    return torch.stack(values) if len({value.shape for value in values}) == 1 else values


def _as_base64(tensor: Tensor) -> str:
    buffer = io.BytesIO()
    # Clone, since a view is serialised with its whole storage, which holds the other items too.
    torch.save(tensor.clone(memory_format=torch.contiguous_format), buffer)
    return base64.b64encode(buffer.getbuffer()).decode("ascii")
