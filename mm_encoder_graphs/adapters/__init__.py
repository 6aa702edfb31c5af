"""One adapter for each family of towers, and one record for each model type that holds one."""

from typing import Any

from .base import Adapter, ModelType
from .model_types import MODEL_TYPES


def adapter_for(model_type: object, vision_config: Any) -> Adapter:
    """`vision_config` is transformers' config object, or the dict from config.json."""
    record = _record_of(model_type)
    if isinstance(vision_config, dict):
        from transformers import CONFIG_MAPPING

        # Only the tower's part is built, so nothing about the language model can stop a load.
        config_class = CONFIG_MAPPING[record.name]
        for key in record.config_path:
            config_class = config_class.sub_configs[key]
        fields = {key: value for key, value in vision_config.items() if key != "model_type"}
        vision_config = config_class(**fields)
    return record.adapter(record, vision_config)


def adapter_of_config(config: dict[str, Any]) -> Adapter:
    """From the whole of a checkpoint's config.json."""
    record = _record_of(config.get("model_type"))
    for key in record.config_path:
        config = config.get(key) or {}
    return adapter_for(record.name, config)


def _record_of(model_type: object) -> ModelType:
    if not isinstance(model_type, str) or model_type not in MODEL_TYPES:
        known = ", ".join(MODEL_TYPES)
        raise ValueError(f"model_type is {model_type!r}; use a checkpoint of {known}")
    return MODEL_TYPES[model_type]
