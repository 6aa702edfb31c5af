"""One adapter for each family of towers, and one record for each model type that holds one."""

import re
from typing import Any

from . import (
    gemma3,
    glm4v,
    glm_ocr,
    idefics3,
    llava,
    mistral3,
    paddleocr_vl,
    paligemma,
    qwen2_5_vl,
    qwen2_vl,
    qwen3_vl,
    siglip,
)
from .base import Adapter, UnsupportedTower
from .records import ModelType

_FAMILIES = (
    qwen2_vl,
    qwen2_5_vl,
    qwen3_vl,
    glm4v,
    glm_ocr,
    paddleocr_vl,
    mistral3,
    idefics3,
    gemma3,
    paligemma,
    llava,
    siglip,
)
# By the top-level `model_type` of a checkpoint's config.
MODEL_TYPES = {record.name: record for family in _FAMILIES for record in family.RECORDS}

# transformers names the config of a model's part after the model.
_TOWER_SUFFIXES = ("_vision", "_vision_encoder", "_vision_model")
_PART_SUFFIX = re.compile(f"({'|'.join(_TOWER_SUFFIXES)}|_thinker)$")
# A key that marks a family's vision config. The first that a config has a value for counts.
_MARKS = {
    "fullatt_block_indexes": "qwen2_5_vl",
    "deepstack_visual_indexes": "qwen3_vl",
    "num_position_embeddings": "qwen3_5",
    "embed_dim": "qwen2_vl",
}
_OLD_KEYS = {"in_chans", "spatial_patch_size", "torch_dtype"}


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
    if _name_of(model_type) is None:
        if isinstance(inner := config.get("vlm_config"), dict):
            return _locate_tower(inner)
        model_type = _type_of_tower(model_type, config.get("thinker_config") or config)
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


def _type_of_tower(model_type: object, config: dict[str, Any]) -> object:
    """For a model under a name of its own, the supported type that its vision config settles."""
    import transformers

    vision = config.get("vision_config")
    if not isinstance(vision, dict):
        return model_type
    named = _name_of(vision.get("model_type"))
    candidates = [named] if named else [name for key, name in _MARKS.items() if vision.get(key)]
    if not candidates:
        return model_type
    if named:
        is_settled = MODEL_TYPES[named].adapter.implies_its_head
    else:
        fields = transformers.CONFIG_MAPPING[candidates[0]].sub_configs["vision_config"]().to_dict()
        is_settled = vision.get("model_type") in (None, model_type)
        is_settled &= vision.keys() <= fields.keys() | _OLD_KEYS
    # A type that transformers knows has code of its own, whatever its config resembles.
    if is_settled and str(model_type) not in transformers.CONFIG_MAPPING:
        return candidates[0]
    raise UnsupportedTower(
        f"model_type is {model_type!r}, whose vision config resembles that of "
        f"{' or '.join(candidates)} (if the tower's code is the same, set model_type to that)"
    )


def _name_of(model_type: object) -> str | None:
    name = _PART_SUFFIX.sub("", model_type) if isinstance(model_type, str) else None
    return name if name in MODEL_TYPES else None


def _record_of(model_type: object) -> ModelType:
    if (name := _name_of(model_type)) is None:
        raise UnsupportedTower(f"model_type is {model_type!r}")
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
