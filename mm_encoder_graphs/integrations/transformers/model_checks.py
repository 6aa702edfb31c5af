"""Check that results may stand in for pictures, with a given processor and model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.data import get_worker_info
from transformers import PreTrainedModel

from ...adapters import MODEL_TYPES, adapter_of_model
from ...adapters.base import Adapter
from ...adapters.records import ModelType, Processors
from ...checkpoint import SavedCheckpoint
from ...engine.options import DTYPES
from ...errors import CheckpointError
from ...identity import Identity, identity_of, model_sha256
from ...output import EncoderOutput
from ..results import describe_shape, require_takes_results
from .discovery import find_tower, modules_in, possible_folders, tower_class_of

_SUPPORTED_TYPES = {name: record for name, record in MODEL_TYPES.items() if record.takes_results}
_TILE_TOKENS = ("image_seq_len", "image_seq_length")  # what processors call their number
# Both take seconds to compute, and a collator asks at every batch.
_saved_identities: WeakKeyDictionary[nn.Module, list[Identity]] = WeakKeyDictionary()
_exact_digests: dict[tuple[str, ...], str] = {}


def record_of(processor: Any) -> ModelType:
    """A model type that has this processor. All that do build their prompts alike."""
    families: dict[str, ModelType] = {}
    for record in _SUPPORTED_TYPES.values():
        families.setdefault(record.processors.processor_class, record)
    for cls in type(processor).__mro__:
        if cls.__name__ in families:
            return families[cls.__name__]
    raise ValueError(
        f"the processor must be one of {', '.join(families)}, as AutoProcessor returns it, "
        f"not a {type(processor).__name__}"
    )


def check_processor(processor: Any, family: Processors, items: list[EncoderOutput]) -> None:
    for item in items:
        record = MODEL_TYPES.get(item.model_type or "")
        if record is not None and not _fits(record, family):
            name = family.processor_class
            raise ValueError(f"the results are {record.name}'s, which a {name} does not fit")
        if setting := next((name for name in _TILE_TOKENS if hasattr(processor, name)), None):
            tokens = int(item.grid_thw[0, 0]) * getattr(processor, setting)
        elif merge := getattr(processor.image_processor, setting := "merge_size", None):
            tokens = int(item.grid_thw.prod()) // merge**2
        else:
            continue  # the prompt's tokens are counted later
        if tokens != len(item.embeddings):
            raise ValueError(
                f"a result has {len(item.embeddings)} tokens, but the processor's {setting} "
                f"makes {tokens} of its grid {item.grid_thw[0].tolist()}"
            )


def checked_model(holder: Any, family: Processors, items: list[EncoderOutput]) -> Any:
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
    _refuse_bypassed_training(model, adapter)
    _refuse_other_checkpoints(model, adapter, items)
    return model


def _fits(record: ModelType, family: Processors) -> bool:
    return family.processor_class in (
        record.processors.processor_class,
        *record.processors.also_fits,
    )


def _is_whole_model(module: Any) -> bool:
    return isinstance(module, PreTrainedModel) and module.config.model_type in MODEL_TYPES


def _refuse_bypassed_training(model: Any, adapter: Adapter) -> None:
    """Results have been through no adapter of the model's tower, and give it no gradient."""
    towers = dict(_tower_modules(model, adapter))
    if any(_is_unmerged_adapter(layer) for tower in towers.values() for layer in tower.modules()):
        raise ValueError(
            "the model's tower has adapters, such as LoRA, which no result has been through; "
            "merge them and encode again, or leave the tower out with exclude_modules"
        )
    parameters = {
        name: parameter
        for prefix, tower in towers.items()
        for name, parameter in tower.named_parameters(prefix)
        if parameter.is_floating_point()
    }
    trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
    # A model that was only loaded requires gradients everywhere, so that alone shows no training.
    plain = (*parameters.values(), model.get_input_embeddings().weight)
    has_frozen_part = any(type(each) is nn.Parameter and not each.requires_grad for each in plain)
    # `Trainer` starts its loader's workers before it puts the model into training mode.
    may_train = model.training or has_frozen_part or get_worker_info() is not None
    if trainable and may_train and torch.is_grad_enabled():
        raise ValueError(
            f"{trainable[0]} is being trained, but would get no gradient, since results bypass the "
            "tower and its merger; freeze them with requires_grad_(False), or pass the pictures"
        )


def _refuse_other_checkpoints(model: Any, adapter: Adapter, items: list[EncoderOutput]) -> None:
    identities = [item.identity for item in items if item.identity is not None]
    if not identities:
        return
    weights = _tower_weights(model, adapter)
    if not weights:
        return _refuse_unless_saved(model, identities)
    with_values = any("values" in each.digests for each in identities)
    own = identity_of(model.name_or_path, weights.items(), with_values)
    for theirs in identities:
        comparable = own
        if "sha256" in theirs.digests and own.dtype in (theirs.dtype, "float32"):
            if (key := (theirs.dtype, own.dtype, *own.digests.values())) not in _exact_digests:
                dtype = getattr(torch, theirs.dtype)
                _exact_digests[key] = model_sha256(adapter.spec.identity(), weights, dtype)
            comparable = Identity(own.name, theirs.dtype, {"sha256": _exact_digests[key]})
        if theirs.differs_from(comparable):
            raise ValueError(
                f"the results are from {theirs}, but the model is {comparable}, whose tower has "
                "other weights; encode with the model's own checkpoint"
            )


def _refuse_unless_saved(model: Any, identities: list[Identity]) -> None:
    """Compare with the checkpoints that the model may come from, if they can be read."""
    if model.name_or_path and model not in _saved_identities:
        _saved_identities[model] = []
        with suppress(CheckpointError):
            checkpoints = map(SavedCheckpoint, possible_folders(model))
            _saved_identities[model] = [identity_of(c.name, c.weights(), True) for c in checkpoints]
    saved = _saved_identities.get(model)
    for theirs in identities:
        if saved and all(map(theirs.differs_from, saved)):
            raise ValueError(
                f"the results are from {theirs}, but the model was loaded from {saved[0]}, whose "
                "tower has other weights; if you have changed the tower since, leave out model="
            )


def _tower_modules(model: Any, adapter: Adapter) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        if tower_class_of(module) or name.rpartition(".")[2] in adapter.record.held_modules:
            yield name, module


def _is_unmerged_adapter(layer: Any) -> bool:
    """peft's layers, and the trained copies that it keeps of whole modules."""
    return getattr(layer, "merged", None) is False or hasattr(layer, "modules_to_save")


def _tower_weights(model: Any, adapter: Adapter) -> dict[str, Tensor]:
    """The tower's tensors. Empty if it is deleted, offloaded, quantised or sharded."""
    try:
        _, stock = find_tower(model)
    except ValueError:
        return {}
    shapes = adapter.weight_shapes()
    weights: dict[str, Tensor] = {
        name: parameter
        for held_as, parameter in stock.named_parameters()
        # peft's layers keep their weights one level down, even once they are merged.
        if (name := str(adapter.weight_name(held_as.replace(".base_layer", "")))) in shapes
        and type(parameter) is nn.Parameter
        and parameter.dtype in DTYPES.values()
        and parameter.numel() == torch.Size(shapes[name]).numel()
        and not parameter.is_meta
    }
    is_on_one_device = len({weight.device for weight in weights.values()}) == 1
    return weights if len(weights) == len(shapes) and is_on_one_device else {}
