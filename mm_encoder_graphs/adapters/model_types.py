"""The supported model types, by the top-level `model_type` of a checkpoint's config."""

from . import qwen2_5_vl, qwen2_vl, qwen3_vl
from .base import ModelType

_BOTH_STACKS = ("vllm", "sglang")
_IN_THINKER = ("thinker_config", "vision_config")

# Other records are derived from these, so these leave `served_by` empty.
_QWEN2_VL = ModelType(
    "qwen2_vl",
    qwen2_vl.Qwen2VLAdapter,
    qwen2_vl.WEIGHT_NAMES,
    qwen2_vl.PROCESSORS,
    transformers_tower="Qwen2VisionTransformerPretrainedModel",
    architecture="Qwen2VLForConditionalGeneration",
)
_QWEN3_VL = ModelType(
    "qwen3_vl",
    qwen3_vl.Qwen3VLAdapter,
    qwen3_vl.WEIGHT_NAMES,
    qwen3_vl.PROCESSORS,
    transformers_tower="Qwen3VLVisionModel",
    architecture="Qwen3VLForConditionalGeneration",
)
_QWEN3_5 = _QWEN3_VL._replace(
    name="qwen3_5",
    adapter=qwen3_vl.Qwen35Adapter,
    transformers_tower="Qwen3_5VisionModel",
    architecture="Qwen3_5ForConditionalGeneration",
)

_RECORDS = (
    _QWEN2_VL._replace(served_by=_BOTH_STACKS),
    ModelType(
        "qwen2_5_vl",
        qwen2_5_vl.Qwen25VLAdapter,
        qwen2_5_vl.WEIGHT_NAMES,
        qwen2_5_vl.PROCESSORS,
        transformers_tower="Qwen2_5_VisionTransformerPretrainedModel",
        architecture="Qwen2_5_VLForConditionalGeneration",
        served_by=_BOTH_STACKS,
    ),
    _QWEN3_VL._replace(served_by=_BOTH_STACKS),
    _QWEN3_VL._replace(
        name="qwen3_vl_moe",
        transformers_tower="Qwen3VLMoeVisionModel",
        architecture="Qwen3VLMoeForConditionalGeneration",
        served_by=_BOTH_STACKS,
    ),
    _QWEN3_5._replace(served_by=_BOTH_STACKS),
    _QWEN3_5._replace(
        name="qwen3_5_moe",
        transformers_tower="Qwen3_5MoeVisionModel",
        architecture="Qwen3_5MoeForConditionalGeneration",
        served_by=_BOTH_STACKS,
    ),
    _QWEN3_5._replace(
        name="qwen4_exp",
        transformers_tower="Qwen4ExpVisionModel",
        architecture="Qwen4ExpForConditionalGeneration",
    ),
    _QWEN3_5._replace(
        name="qwen4",
        transformers_tower="Qwen4VisionModel",
        architecture="Qwen4ForConditionalGeneration",
    ),
    _QWEN3_5._replace(
        name="qwen4_moe",
        transformers_tower="Qwen4MoeVisionModel",
        architecture="Qwen4MoeForConditionalGeneration",
    ),
    ModelType(
        "qwen2_5_omni",
        qwen2_5_vl.Qwen25VLAdapter,
        qwen2_5_vl.OMNI_WEIGHT_NAMES,
        qwen2_5_vl.OMNI_PROCESSORS,
        transformers_tower="Qwen2_5OmniVisionEncoder",
        architecture="Qwen2_5OmniForConditionalGeneration",
        config_path=_IN_THINKER,
        takes_results=False,
    ),
    ModelType(
        "qwen3_omni_moe",
        qwen3_vl.Qwen3VLAdapter,
        qwen3_vl.OMNI_WEIGHT_NAMES,
        qwen3_vl.OMNI_PROCESSORS,
        transformers_tower="Qwen3OmniMoeVisionEncoder",
        architecture="Qwen3OmniMoeForConditionalGeneration",
        config_path=_IN_THINKER,
        takes_results=False,
    ),
    _QWEN2_VL._replace(
        name="colqwen2",
        architecture="ColQwen2ForRetrieval",
        tower_of="qwen2_vl",
        wraps="vlm_config",
        takes_results=False,
    ),
    _QWEN3_VL._replace(
        name="cosmos3_omni",
        architecture="Cosmos3ForConditionalGeneration",  # vLLM's name, not transformers'
        served_by=("vllm",),
        tower_of="qwen3_vl",
    ),
    _QWEN3_VL._replace(
        name="cohere_compass",
        processors=qwen3_vl.PROCESSORS._replace(
            processor_class="CohereCompassProcessor",
            image_class="CohereCompassImageProcessor",
            video_class="CohereCompassVideoProcessor",
        ),
        transformers_tower="CohereCompassVisionModel",
        architecture="CohereCompassForConditionalGeneration",
        takes_results=False,
    ),
)
MODEL_TYPES = {record.name: record for record in _RECORDS}
