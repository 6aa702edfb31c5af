"""The supported model types, by the top-level `model_type` of a checkpoint's config."""

from . import qwen2_5_vl, qwen2_vl, qwen3_vl
from .base import ModelType

_QWEN3_VL = ModelType(
    "qwen3_vl",
    qwen3_vl.Qwen3VLAdapter,
    qwen3_vl.WEIGHT_NAMES,
    qwen3_vl.PROCESSORS,
    transformers_tower="Qwen3VLVisionModel",
    architecture="Qwen3VLForConditionalGeneration",
    served_by=("vllm", "sglang"),
)
_RECORDS = (
    ModelType(
        "qwen2_vl",
        qwen2_vl.Qwen2VLAdapter,
        qwen2_vl.WEIGHT_NAMES,
        qwen2_vl.PROCESSORS,
        transformers_tower="Qwen2VisionTransformerPretrainedModel",
        architecture="Qwen2VLForConditionalGeneration",
        served_by=("vllm", "sglang"),
    ),
    ModelType(
        "qwen2_5_vl",
        qwen2_5_vl.Qwen25VLAdapter,
        qwen2_5_vl.WEIGHT_NAMES,
        qwen2_5_vl.PROCESSORS,
        transformers_tower="Qwen2_5_VisionTransformerPretrainedModel",
        architecture="Qwen2_5_VLForConditionalGeneration",
        served_by=("vllm", "sglang"),
    ),
    _QWEN3_VL,
    _QWEN3_VL._replace(
        name="qwen3_vl_moe",
        transformers_tower="Qwen3VLMoeVisionModel",
        architecture="Qwen3VLMoeForConditionalGeneration",
    ),
    _QWEN3_VL._replace(
        name="qwen3_5",
        adapter=qwen3_vl.Qwen35Adapter,
        transformers_tower="Qwen3_5VisionModel",
        architecture="Qwen3_5ForConditionalGeneration",
    ),
    _QWEN3_VL._replace(
        name="qwen3_5_moe",
        adapter=qwen3_vl.Qwen35Adapter,
        transformers_tower="Qwen3_5MoeVisionModel",
        architecture="Qwen3_5MoeForConditionalGeneration",
    ),
)
MODEL_TYPES = {record.name: record for record in _RECORDS}
