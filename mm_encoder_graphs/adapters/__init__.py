"""One adapter for each family of towers, and one record for each model type that holds one."""

import re
from typing import Any

from .base import Adapter, ModelType
from .model_types import MODEL_TYPES

# transformers names the config of a model's part after the model.
_TOWER_SUFFIXES = ("_vision", "_vision_encoder", "_vision_model")
_PART_SUFFIX = re.compile(f"({'|'.join(_TOWER_SUFFIXES)}|_thinker)$")


def adapter_for(model_type: object, vision_config: Any) -> Adapter:
    """`vision_config` is transformers' config object, or the dict from config.json.

    Where the head lies beside the tower, it is the whole model's config.
    """
    record = _record_of(model_type)
    if record.wraps:
        is_dict = isinstance(vision_config, dict)
        inner = vision_config.get("model_type") if is_dict else type(vision_config).model_type
        record = _with_inner_tower(record, _record_of(inner or record.tower_type))
    return _adapter(record, vision_config)


def adapter_of_model(model_type: str, config: Any) -> Adapter:
    """Build the adapter from the config object of a loaded model."""
    is_whole = not MODEL_TYPES[model_type].config_path
    return adapter_for(model_type, config if is_whole else config.vision_config)


def adapter_of_config(config: dict[str, Any]) -> Adapter:
    """Build the adapter from the config.json of a model, an Omni thinker or a tower alone."""
    return _adapter(*_locate_tower(config))


def _locate_tower(config: dict[str, Any]) -> tuple[ModelType, dict[str, Any]]:
    model_type: Any = config.get("model_type")
    if isinstance(model_type, str) and "vision_config" in config:
        # Some releases of transformers saved a whole model under its language model's type.
        model_type = model_type.removesuffix("_text")
    record = _record_of(model_type)
    if record.wraps:
        wrapped = {"model_type": record.tower_type} | (config.get(record.wraps) or {})
        inner, vision_config = _locate_tower(wrapped)
        return _with_inner_tower(record, inner), vision_config
    # Before transformers 5, a tower's config had the whole model's type.
    is_alone = model_type.endswith(_TOWER_SUFFIXES) or "depth" in config
    if not record.config_path:
        if is_alone:
            raise ValueError(f"{model_type} is a tower without its head; save the whole model")
        return record, config
    *outer_keys, key = record.config_path
    for outer in outer_keys:
        config = config.get(outer) or config
    return record, config.get(key) or (config if is_alone else {})


def _record_of(model_type: object) -> ModelType:
    name = _PART_SUFFIX.sub("", model_type) if isinstance(model_type, str) else None
    if name not in MODEL_TYPES:
        known = ", ".join(MODEL_TYPES)
        raise ValueError(f"model_type is {model_type!r}; use a checkpoint of {known}")
    return MODEL_TYPES[name]


def _with_inner_tower(wrapper: ModelType, inner: ModelType) -> ModelType:
    """The wrapper's record, with the tower and the processors of the model inside it."""
    return wrapper._replace(
        adapter=inner.adapter,
        parts=inner.parts,
        processors=inner.processors,
        transformers_tower=inner.transformers_tower,
        config_path=inner.config_path,
        tower_of=inner.tower_type,
    )


def _adapter(record: ModelType, vision_config: Any) -> Adapter:
    if isinstance(vision_config, dict):
        import transformers

        if record.tower_type not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"transformers {transformers.__version__} does not know {record.tower_type}; "
                "upgrade transformers"
            )
        # Only the tower's part is built, so nothing about the language model can stop a load.
        config_class = transformers.CONFIG_MAPPING[record.tower_type]
        for key in record.config_path:
            config_class = config_class.sub_configs[key]
        vision_config = record.adapter.build_config(config_class, vision_config)
    return record.adapter(record, vision_config)
