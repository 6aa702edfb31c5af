"""One adapter per family, found by the top-level `model_type` of a checkpoint's config."""

from typing import Any, NamedTuple

from .base import Adapter
from .qwen2_5_vl import Qwen25VLAdapter
from .qwen2_vl import Qwen2VLAdapter
from .qwen3_vl import Qwen3VLAdapter, Qwen35Adapter


class Family(NamedTuple):
    adapter: type[Adapter]
    transformers_tower: str  # the class in transformers' modeling file for this model type


FAMILIES = {
    "qwen2_vl": Family(Qwen2VLAdapter, "Qwen2VisionTransformerPretrainedModel"),
    "qwen2_5_vl": Family(Qwen25VLAdapter, "Qwen2_5_VisionTransformerPretrainedModel"),
    "qwen3_vl": Family(Qwen3VLAdapter, "Qwen3VLVisionModel"),
    "qwen3_vl_moe": Family(Qwen3VLAdapter, "Qwen3VLMoeVisionModel"),
    "qwen3_5": Family(Qwen35Adapter, "Qwen3_5VisionModel"),
    "qwen3_5_moe": Family(Qwen35Adapter, "Qwen3_5MoeVisionModel"),
}


def adapter_for(model_type: object, vision_config: Any) -> Adapter:
    """`vision_config` is transformers' config object, or the dict from config.json."""
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"model_type is {model_type!r}; use a checkpoint of {', '.join(FAMILIES)}")
    if isinstance(vision_config, dict):
        from transformers import CONFIG_MAPPING

        # Only the tower's part is built, so nothing about the language model can stop a load.
        config_class = CONFIG_MAPPING[model_type].sub_configs["vision_config"]
        fields = {key: value for key, value in vision_config.items() if key != "model_type"}
        vision_config = config_class(**fields)
    return FAMILIES[model_type].adapter(model_type, vision_config)
