"""Results in the form that vLLM takes in place of pictures. This does not import vLLM."""

from __future__ import annotations

import base64
import io
import os
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ...output import EncoderOutput
from ...store import load_output

OutputOrPath = EncoderOutput | str | os.PathLike[str]


@overload
def vllm_image_embeds(
    source: OutputOrPath, *, http: Literal[False] = False
) -> dict[str, Tensor]: ...
@overload
def vllm_image_embeds(source: OutputOrPath, *, http: Literal[True]) -> list[dict[str, Any]]: ...
def vllm_image_embeds(source: OutputOrPath, *, http: bool = False) -> Any:
    """Turn a result, or the path of a file from `encode`, into vLLM's `image_embeds` input.

    Returns the value for `multi_modal_data["image"]`; with `http`, one content part of a chat
    message for each image. vLLM needs `--enable-mm-embeds` for either.
    """
    if isinstance(source, str | os.PathLike):
        source = load_output(source)
    if not isinstance(source, EncoderOutput):
        raise ValueError(f"expected an encoder's result or a path, not {type(source).__name__}")
    if not len(source.grid_thw):
        raise ValueError("the result holds no images")
    # vLLM finds out about a second frame only inside its engine, which then stops.
    has_timestamps = getattr(source, "timestamps", None) is not None
    for item, frames in enumerate(source.grid_thw[:, 0].tolist()):
        if frames != 1 or has_timestamps:
            raise ValueError(f"item {item} is a video, and vLLM's image_embeds takes images only")
    if not http:
        return {
            "image_embeds": _own(concatenate_levels(source)),
            "image_grid_thw": _own(source.grid_thw),
        }
    return [
        {
            "type": "image_embeds",
            "image_embeds": {
                "image_embeds": _as_text(concatenate_levels(image)),
                "image_grid_thw": _as_text(image.grid_thw[0]),
            },
        }
        for image in source.split()
    ]


def concatenate_levels(out: EncoderOutput) -> Tensor:
    """vLLM's layout, with columns [embeddings | deepstack 0 | deepstack 1 | ...]."""
    return torch.cat([out.embeddings, *out.deepstack], dim=1) if out.deepstack else out.embeddings


def _own(tensor: Tensor) -> Tensor:
    # A view would be serialised with all of its storage: the other images too.
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _as_text(tensor: Tensor) -> str:
    buffer = io.BytesIO()
    torch.save(_own(tensor), buffer)
    return base64.b64encode(buffer.getbuffer()).decode("ascii")
