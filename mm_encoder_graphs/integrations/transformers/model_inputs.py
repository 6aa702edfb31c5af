"""Build a model's arguments from our results in place of pictures, so its tower does not run."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Set
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import BatchFeature
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures
from transformers.video_utils import VideoMetadata

from ...adapters.base import transformers_release
from ...adapters.records import ModelType
from ...output import EncoderOutput
from ..results import OutputSource, frame_times, items_of, require_one_model, seconds_per_frame
from .model_checks import check_processor, checked_model, record_of

_ENCODED = "mm_encoder_outputs"


class EncodedMedia(dict[str, Any]):
    """The tower's outputs for "image" and "video". Collators and loaders treat it as a tensor."""

    def to(self, *args: Any, **kwargs: Any) -> EncodedMedia:
        return self._map(lambda tensor: tensor.to(*args, **kwargs))

    def pin_memory(self) -> EncodedMedia:
        return self._map(Tensor.pin_memory)

    def _map(self, function: Callable[[Tensor], Tensor]) -> EncodedMedia:
        return EncodedMedia(tree_map_only(Tensor, function, dict(self)))


class ModelInputs(BatchFeature):
    """What a processor returns, with embeddings that `to` moves too."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if key != _ENCODED:
            return value
        # Return copies: beam search repeats the embeddings in place, which would spoil a reuse.
        return EncodedMedia({kind: copy(output) for kind, output in value.items()})

    def to(self, *args: Any, **kwargs: Any) -> Self:
        super().to(*args, **kwargs)
        if _ENCODED in self:
            self[_ENCODED] = self[_ENCODED].to(*args, **kwargs)
        return self


def transformers_inputs(
    processor: Any,
    text: str | Iterable[str],
    images: OutputSource | None = None,
    videos: OutputSource | None = None,
    *,
    model: Any = None,
    **tokenizer_options: Any,
) -> ModelInputs:
    """The arguments for `model(**inputs)` or `model.generate(**inputs)`.

    `text` is one prompt or a batch, with one placeholder for each image and each video, as for the
    processor. `images` and `videos` are results, or paths of files from `encode`, in the order of
    their placeholders. With `model`, they are checked against it and moved to its device.
    """
    _require_release((5, 18), f"whose models take {_ENCODED}")
    groups = {"image": _groups(images, "image"), "video": _groups(videos, "video")}
    record, prompts = record_of(processor), _checked_prompts(text)
    if hasattr(processor, "image_seq_len"):  # Idefics3's and SmolVLM's
        _require_release((5, 21), f"in which {record.name} takes one result for each picture")
    family = record.processors
    media = {
        kind: [item for group in of_kind for item in group] for kind, of_kind in groups.items()
    }
    items = media["image"] + media["video"]
    require_one_model(items)
    # The model joins the deepstack levels of images and videos, so all need one dtype and device.
    if model is None:
        dtypes = {item.embeddings.dtype for item in items}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        device = items[0].embeddings.device if items else None
    else:
        device, dtype = _embedding_device_and_dtype(checked_model(model, family, items))
    check_processor(processor, family, items)
    if family.video_class is None:
        token = getattr(processor, "video_token", None)
        if media.pop("video") or (token and any(token in prompt for prompt in prompts)):
            raise ValueError(f"{record.name} is supported for images only, not for videos")
    for kind in media:
        _check_placeholders(processor, prompts, kind, list(map(len, groups[kind])))

    inputs = ModelInputs(_tokenize(processor, prompts, media, record, tokenizer_options))
    encoded = {kind: of_kind for kind, of_kind in media.items() if of_kind}
    if _takes_grids(processor):
        for kind, of_kind in encoded.items():
            inputs[f"{kind}_grid_thw"] = torch.cat([item.grid_thw for item in of_kind])
    if "video" in encoded and family.time_input == "second_per_grid_ts":
        group = processor.video_processor.temporal_patch_size
        seconds = [group * seconds_per_frame(v, index) for index, v in enumerate(media["video"])]
        inputs[family.time_input] = torch.tensor(seconds)
    if encoded:
        outputs = {
            kind: _as_model_output(record, each, device, dtype) for kind, each in encoded.items()
        }
        inputs[_ENCODED] = EncodedMedia(outputs)
    return inputs if model is None else inputs.to(device)


def _require_release(first: tuple[int, int], reason: str) -> None:
    if (found := transformers_release()) < first:
        raise RuntimeError(
            f"transformers_inputs needs transformers {first[0]}.{first[1]} or later, {reason}; "
            f"this is {found[0]}.{found[1]}"
        )


def _groups(results: Any, kind: str) -> list[list[EncoderOutput]]:
    """One group for each prompt if the caller gives a list of lists, else a single group."""
    if results is None:
        return [[]]
    is_nested = isinstance(results, list | tuple) and all(
        isinstance(group, list | tuple) for group in results
    )
    return [items_of(group, kind) for group in results] if is_nested else [items_of(results, kind)]


def _checked_prompts(text: Any) -> list[str]:
    is_batch = isinstance(text, Iterable) and not isinstance(text, str | Mapping | Set)
    prompts = list(text) if is_batch else [text]
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise ValueError(
            "text must be a string or a list of strings; for chat messages, pass "
            "processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)"
        )
    return prompts


def _check_placeholders(processor: Any, prompts: list[str], kind: str, counts: list[int]) -> None:
    """`counts` are the numbers of items: one for each prompt, or any that add up to the total."""
    token = getattr(processor, f"{kind}_token")
    found = [prompt.count(token) for prompt in prompts]
    cases = [("the text", sum(found), sum(counts))]
    if len(counts) == len(prompts):
        cases += [(f"prompt {index}", found[index], count) for index, count in enumerate(counts)]
    for where, placeholders, given in cases:
        if placeholders != given:
            raise ValueError(
                f"{where} has {placeholders} {kind} placeholders ({token}), but {given} {kind}s "
                f"were given; write one for each {kind}, not one for each of its tokens"
            )


def _tokenize(
    processor: Any,
    prompts: list[str],
    media: dict[str, list[EncoderOutput]],
    record: ModelType,
    options: dict[str, Any],
) -> dict[str, Any]:
    """Tokenize, with placeholders expanded by the processor, since releases differ in the form."""
    described = record.adapter.described_for_prompts(processor, media["image"])
    videos = media.get("video", [])
    described["video_grid_thw"] = [video.grid_thw[0] for video in videos]
    if record.processors.time_input == "timestamps":
        times = [frame_times(video, index).tolist() for index, video in enumerate(videos)]
        # At one frame a second, a frame's index is its time.
        described["video_metadata"] = [VideoMetadata(len(t), 1, frames_indices=t) for t in times]
    expanded, _ = processor.get_text_with_replacements(
        prompts,
        [processor.replace_image_token(described, index) for index in range(len(media["image"]))],
        [processor.replace_video_token(described, index) for index in range(len(videos))],
    )
    defaults = {"padding": len(prompts) > 1, "return_token_type_ids": False, "return_tensors": "pt"}
    options = defaults | _checked_options(
        processor.tokenizer, options, record.adapter.prompt_options
    )
    data = record.adapter.tokenize(processor, expanded, options)
    _check_token_count(processor, data["input_ids"], media)
    if _takes_grids(processor):  # these models find their rotary positions by the tokens' types
        types = processor.create_mm_token_type_ids(data["input_ids"])
        data["mm_token_type_ids"] = torch.tensor(types)
    return data


def _takes_grids(processor: Any) -> bool:
    return "image_grid_thw" in processor.image_processor.model_input_names


def _check_token_count(processor: Any, ids: Tensor, media: dict[str, list[EncoderOutput]]) -> None:
    """Both kinds are counted together, since some models give a video the tokens of images."""
    # A tokenizer's id comes first: Gemma 3's processor has that of its placeholder.
    owners = processor.tokenizer, processor
    wanted = [
        next(
            id_ for owner in owners if (id_ := getattr(owner, f"{kind}_token_id", None)) is not None
        )
        for kind in media
    ]
    kept = int(torch.isin(ids, ids.new_tensor(wanted)).sum())
    if kept != (tokens := sum(len(item.embeddings) for items in media.values() for item in items)):
        kinds = " and ".join(kind for kind, items in media.items() if items)
        raise ValueError(
            f"the tokenizer kept {kept} of the {tokens} {kinds} tokens; raise max_length, "
            "turn truncation off, or use the checkpoint's own processor"
        )


def _checked_options(tokenizer: Any, given: dict[str, Any], extra: Iterable[str]) -> dict[str, Any]:
    """Refuse unknown options, which a tokenizer would silently ignore."""
    options = {name: value for name, value in given.items() if name != "text_kwargs"}
    options |= given.get("text_kwargs", {})
    if unknown := options.keys() - {*inspect.signature(tokenizer).parameters, *extra}:
        raise ValueError(
            f"{', '.join(sorted(unknown))}: not an option of the tokenizer; "
            "a picture's size and a video's frames are set when they are encoded"
        )
    if options.get("return_tensors", "pt") != "pt":
        raise ValueError("return_tensors must be 'pt', as the embeddings are torch's")
    return options


def _embedding_device_and_dtype(model: Any) -> tuple[torch.device, torch.dtype]:
    """Where the input embeddings run. `model.device` is the tower's, which may be offloaded."""
    embedding = model.get_input_embeddings()
    weight = embedding.weight
    return embedding._hf_hook.execution_device if weight.is_meta else weight.device, weight.dtype


def _as_model_output(
    record: ModelType, items: list[EncoderOutput], device: Any, dtype: torch.dtype
) -> Any:
    """Build the output of `get_image_features`: each level is a tuple of one tensor per item."""
    levels = zip(*((item.embeddings, *item.deepstack) for item in items), strict=True)
    # Copy, so that a DataLoader worker does not send the whole result that an item is a view of.
    embeddings, *deepstack = (
        tuple(tensor.to(device, dtype, copy=True) for tensor in level) for level in levels
    )
    if not deepstack:
        frames = sum(int(item.grid_thw[0, 0]) for item in items)
        return BaseModelOutputWithPooling(
            pooler_output=record.adapter.pooler_output(embeddings, frames)
        )
    return BaseModelOutputWithDeepstackFeatures(
        pooler_output=embeddings, deepstack_features=deepstack
    )
