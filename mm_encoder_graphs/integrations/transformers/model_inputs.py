"""Build a model's arguments from our results in place of pictures, so its tower does not run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import copy
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import BatchFeature
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from ...adapters import adapter_of_model
from ...adapters.base import ModelType, Processors, transformers_release
from ...adapters.model_types import MODEL_TYPES
from ...output import EncoderOutput
from ..results import (
    OutputSource,
    describe_shape,
    items_of,
    require_one_model,
    require_takes_results,
    seconds_per_frame,
)
from .discovery import modules_in
from .model_checks import refuse_bypassed_training, refuse_other_checkpoints
from .prompts import check_placeholders, checked_prompts, tokenize

_ENCODED = "mm_encoder_outputs"
_SUPPORTED_TYPES = {name: record for name, record in MODEL_TYPES.items() if record.takes_results}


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
    record, prompts = _record_of(processor), checked_prompts(text)
    if record.takes_tiles:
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
        device, dtype = _embedding_device_and_dtype(_checked_model(model, family, items))
    _check_processor(processor, family, items)
    if family.video_class is None:
        token = getattr(processor, "video_token", None)
        if media.pop("video") or (token and any(token in prompt for prompt in prompts)):
            raise ValueError(f"{record.name} is supported for images only, not for videos")
    for kind in media:
        check_placeholders(processor, prompts, kind, list(map(len, groups[kind])))

    inputs = ModelInputs(tokenize(processor, prompts, media, record, tokenizer_options))
    encoded = {kind: of_kind for kind, of_kind in media.items() if of_kind}
    if not record.takes_tiles:
        for kind, of_kind in encoded.items():
            inputs[f"{kind}_grid_thw"] = torch.cat([item.grid_thw for item in of_kind])
    if "video" in encoded and family.time_input == "second_per_grid_ts":
        group = processor.video_processor.temporal_patch_size
        seconds = [group * seconds_per_frame(v, index) for index, v in enumerate(media["video"])]
        inputs[family.time_input] = torch.tensor(seconds)
    if encoded:
        outputs = {kind: _as_model_output(each, device, dtype) for kind, each in encoded.items()}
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


def _record_of(processor: Any) -> ModelType:
    """A model type that has this processor. All that do build their prompts alike."""
    families = {record.processors.processor_class: record for record in _SUPPORTED_TYPES.values()}
    for cls in type(processor).__mro__:
        if cls.__name__ in families:
            return families[cls.__name__]
    raise ValueError(
        f"the processor must be one of {', '.join(families)}, as AutoProcessor returns it, "
        f"not a {type(processor).__name__}"
    )


def _checked_model(holder: Any, family: Processors, items: list[EncoderOutput]) -> Any:
    """Unwrap and check the model. It is found by its config, since its tower may be deleted."""
    model: Any = next(filter(_is_whole_model, modules_in(holder)), None)
    if model is None:
        known = ", ".join(_SUPPORTED_TYPES)
        raise ValueError(f"model must be of type {known}, not a {type(holder).__name__}")
    model_type = model.config.model_type
    require_takes_results(model_type)
    adapter = adapter_of_model(model_type, model.config)
    needed = describe_shape(adapter.spec.out_width, adapter.spec.outputs - 1)
    for item in items:
        # A tower that was saved alone is known only by its own class.
        if item.model_type not in (model_type, MODEL_TYPES[model_type].tower_type, None):
            raise ValueError(f"the results are {item.model_type}'s, but the model is {model_type}")
        if (found := describe_shape(item.embeddings.shape[1], len(item.deepstack))) != needed:
            raise ValueError(f"the results have {found}, but the model needs {needed}")
    if not _fits(MODEL_TYPES[model_type], family):
        raise ValueError(f"a {family.processor_class} does not fit a model of {model_type}")
    refuse_bypassed_training(model, adapter)
    refuse_other_checkpoints(model, adapter, items)
    return model


def _fits(record: ModelType, family: Processors) -> bool:
    """Idefics3's and SmolVLM's checkpoints may each name the other's processor."""
    owner = _SUPPORTED_TYPES[family.defaults_for]
    return record.processors is family or (record.takes_tiles and record.adapter is owner.adapter)


def _is_whole_model(module: Any) -> bool:
    is_model = isinstance(module, transformers.PreTrainedModel)
    return is_model and module.config.model_type in MODEL_TYPES


def _embedding_device_and_dtype(model: Any) -> tuple[torch.device, torch.dtype]:
    """Where the input embeddings run. `model.device` is the tower's, which may be offloaded."""
    embedding = model.get_input_embeddings()
    weight = embedding.weight
    return embedding._hf_hook.execution_device if weight.is_meta else weight.device, weight.dtype


def _check_processor(processor: Any, family: Processors, items: list[EncoderOutput]) -> None:
    for item in items:
        record = MODEL_TYPES.get(item.model_type or "")
        if record is not None and not _fits(record, family):
            name = family.processor_class
            raise ValueError(f"the results are {record.name}'s, which a {name} does not fit")
        if hasattr(processor, setting := "image_seq_len"):  # the tokens of one tile
            tokens = int(item.grid_thw[0, 0]) * processor.image_seq_len
        else:
            setting = "merge_size"
            tokens = int(item.grid_thw.prod()) // processor.image_processor.merge_size**2
        if tokens != len(item.embeddings):
            raise ValueError(
                f"a result has {len(item.embeddings)} tokens, but the processor's {setting} "
                f"makes {tokens} of its grid {item.grid_thw[0].tolist()}"
            )


def _as_model_output(items: list[EncoderOutput], device: Any, dtype: torch.dtype) -> Any:
    """Build the output of `get_image_features`: each level is a tuple of one tensor per item."""
    levels = zip(*((item.embeddings, *item.deepstack) for item in items), strict=True)
    # Copy, so that a DataLoader worker does not send the whole result that an item is a view of.
    embeddings, *deepstack = (
        tuple(tensor.to(device, dtype, copy=True) for tensor in level) for level in levels
    )
    if not deepstack:
        return BaseModelOutputWithPooling(pooler_output=embeddings)
    return BaseModelOutputWithDeepstackFeatures(
        pooler_output=embeddings, deepstack_features=deepstack
    )
