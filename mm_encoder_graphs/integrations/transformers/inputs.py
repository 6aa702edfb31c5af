"""A model's arguments from our results, in place of pictures. Its tower then does not run."""

from __future__ import annotations

from collections.abc import Iterable
from copy import copy
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import BatchFeature
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures
from transformers.video_utils import VideoMetadata

from ...adapters import adapter_for
from ...adapters.model_types import MODEL_TYPES
from ...output import EncoderOutput
from ..results import (
    Results,
    describe_shape,
    frame_times,
    items_of,
    require_one_model,
    seconds_per_frame,
)
from .discovery import find_tower

_ENCODED = "mm_encoder_outputs"
_FIRST_RELEASE = (5, 18)  # of transformers, with that argument
_TIME_INPUTS = {
    record.processors.processor_class: record.processors.time_input
    for record in MODEL_TYPES.values()
}


class ModelInputs(BatchFeature):
    """What a processor returns, with embeddings that `to` moves too."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        # For beams, `generate` repeats the embeddings in place, which would spoil the next call.
        return {kind: copy(out) for kind, out in value.items()} if key == _ENCODED else value

    def to(self, *args: Any, **kwargs: Any) -> Self:
        super().to(*args, **kwargs)
        if _ENCODED in self:
            self[_ENCODED] = tree_map_only(Tensor, lambda x: x.to(*args, **kwargs), self[_ENCODED])
        return self


def transformers_inputs(
    processor: Any,
    text: str | Iterable[str],
    images: Results | None = None,
    videos: Results | None = None,
    *,
    model: Any = None,
    **tokenizer_options: Any,
) -> ModelInputs:
    """The arguments for `model(**inputs)` or `model.generate(**inputs)`.

    `text` is one prompt or a batch, with one placeholder for each image and each video, as for the
    processor. `images` and `videos` are results, or paths of files from `encode`, in the order of
    their placeholders. With `model`, they are checked against it and moved to its device.
    """
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _FIRST_RELEASE:
        raise RuntimeError(
            f"transformers_inputs needs transformers {'.'.join(map(str, _FIRST_RELEASE))} or "
            f"later, whose models take {_ENCODED}; this is {transformers.__version__}"
        )
    time_input = _time_input_of(processor)
    prompts = _checked_prompts(text)
    given = {"image": images, "video": videos}
    media = {kind: [] if each is None else items_of(each, kind) for kind, each in given.items()}
    items = media["image"] + media["video"]
    require_one_model(items)
    if model is not None:
        _check_model(model, processor, items)
    _check_processor(processor, items)
    for kind, of_kind in media.items():
        _check_placeholders(prompts, getattr(processor, f"{kind}_token"), kind, len(of_kind))

    data = _tokenize(processor, prompts, media, time_input, tokenizer_options)
    # The model joins the deepstack levels of images and videos, so all need one dtype and device.
    dtypes = {item.embeddings.dtype for item in items}
    dtype = (
        model.dtype if model is not None else dtypes.pop() if len(dtypes) == 1 else torch.float32
    )
    for kind, of_kind in media.items():
        if of_kind:
            data[f"{kind}_grid_thw"] = torch.cat([item.grid_thw for item in of_kind])
            output = _as_model_output(of_kind, items[0].embeddings.device, dtype)
            data.setdefault(_ENCODED, {})[kind] = output
    if media["video"] and time_input == "second_per_grid_ts":
        group = processor.video_processor.temporal_patch_size
        seconds = [group * seconds_per_frame(v, index) for index, v in enumerate(media["video"])]
        data[time_input] = torch.tensor(seconds)
    return ModelInputs(data) if model is None else ModelInputs(data).to(model.device)


def _time_input_of(processor: Any) -> str | None:
    for cls in type(processor).__mro__:
        if cls.__name__ in _TIME_INPUTS:
            return _TIME_INPUTS[cls.__name__]
    raise ValueError(
        f"the processor must be one of {', '.join(_TIME_INPUTS)}, as AutoProcessor returns it, "
        f"not a {type(processor).__name__}"
    )


def _checked_prompts(text: Any) -> list[str]:
    is_batch = isinstance(text, Iterable) and not isinstance(text, str)
    prompts = list(text) if is_batch else [text]
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise ValueError(
            "text must be a string or a list of strings; for chat messages, pass "
            "processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)"
        )
    return prompts


def _check_model(model: Any, processor: Any, items: list[EncoderOutput]) -> None:
    model_type, visual = find_tower(model)
    spec = adapter_for(model_type, visual.config).spec
    needed = describe_shape(spec.out_width, spec.outputs - 1)
    for item in items:
        if item.model_type not in (model_type, None):
            raise ValueError(f"the results are {item.model_type}'s, but the model is {model_type}")
        if (found := describe_shape(item.embeddings.shape[1], len(item.deepstack))) != needed:
            raise ValueError(f"the results have {found}, but the model needs {needed}")
    if not _belongs_to(processor, model_type):
        raise ValueError(f"a {type(processor).__name__} does not fit a model of {model_type}")


def _belongs_to(processor: Any, model_type: str) -> bool:
    wanted = MODEL_TYPES[model_type].processors.processor_class
    return any(cls.__name__ == wanted for cls in type(processor).__mro__)


def _check_processor(processor: Any, items: list[EncoderOutput]) -> None:
    for item in items:
        if item.model_type in MODEL_TYPES and not _belongs_to(processor, item.model_type):
            name = type(processor).__name__
            raise ValueError(f"the results are {item.model_type}'s, which a {name} does not fit")
        tokens = int(item.grid_thw.prod()) // processor.image_processor.merge_size**2
        if tokens != len(item.embeddings):
            raise ValueError(
                f"a result has {len(item.embeddings)} tokens, but the processor's merge_size "
                f"makes {tokens} of its grid {item.grid_thw[0].tolist()}"
            )


def _check_placeholders(prompts: list[str], token: str, kind: str, count: int) -> None:
    found = sum(prompt.count(token) for prompt in prompts)
    if found != count:
        raise ValueError(
            f"the text has {found} {kind} placeholders ({token}), but {count} {kind}s were given; "
            f"write one for each {kind}, not one for each of its tokens"
        )


def _tokenize(
    processor: Any,
    prompts: list[str],
    media: dict[str, list[EncoderOutput]],
    time_input: str | None,
    options: dict[str, Any],
) -> dict[str, Any]:
    """The processor's own methods expand the placeholders, so that every release gets its form."""
    described: dict[str, Any] = {
        f"{kind}_grid_thw": [item.grid_thw[0] for item in items] for kind, items in media.items()
    }
    if time_input == "timestamps":
        times = [frame_times(video, index).tolist() for index, video in enumerate(media["video"])]
        # At one frame a second, a frame's index is its time.
        described["video_metadata"] = [VideoMetadata(len(t), 1, frames_indices=t) for t in times]
    expanded, _ = processor.get_text_with_replacements(
        prompts,
        [processor.replace_image_token(described, index) for index in range(len(media["image"]))],
        [processor.replace_video_token(described, index) for index in range(len(media["video"]))],
    )
    defaults = {"padding": len(prompts) > 1, "return_token_type_ids": False}
    data = dict(processor.tokenizer(expanded, **defaults | options | {"return_tensors": "pt"}))
    for kind, items in media.items():
        kept = int((data["input_ids"] == getattr(processor, f"{kind}_token_id")).sum())
        if kept != (tokens := sum(len(item.embeddings) for item in items)):
            raise ValueError(
                f"the tokenizer kept {kept} of the {tokens} {kind} tokens; "
                "raise max_length, or turn truncation off"
            )
    data["mm_token_type_ids"] = torch.tensor(processor.create_mm_token_type_ids(data["input_ids"]))
    return data


def _as_model_output(items: list[EncoderOutput], device: torch.device, dtype: torch.dtype) -> Any:
    """As `get_image_features` returns it: each level is a tuple with one tensor for each item."""
    levels = zip(*((item.embeddings, *item.deepstack) for item in items), strict=True)
    embeddings, *deepstack = (tuple(x.to(device, dtype) for x in level) for level in levels)
    if not deepstack:
        return BaseModelOutputWithPooling(pooler_output=embeddings)
    return BaseModelOutputWithDeepstackFeatures(
        pooler_output=embeddings, deepstack_features=deepstack
    )
