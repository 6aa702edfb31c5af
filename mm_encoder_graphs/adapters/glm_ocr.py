"""GLM-OCR: rotary positions only, biases, and a norm on each head's queries and keys."""

from typing import Any

from ..tower.layers import Parts
from ..tower.spec import TowerSpec
from .glm import ConvolutionMerger, GlmAdapter, block_names, processors
from .records import ModelType
from .rotary import RotaryStem
from .sizes import size_of


class GlmOcrAdapter(GlmAdapter):
    def _read_spec(self, config: Any) -> TowerSpec:
        return self._tower_spec(
            config,
            mlp_width=size_of(config, "intermediate_size"),
            head_width=size_of(config, "out_hidden_size") * size_of(config, "in_channels"),
            attention_bias=bool(config.attention_bias),
            mlp_bias=bool(config.attention_bias),
            qk_norm=True,
        )


RECORDS = (
    ModelType(
        "glm_ocr",
        GlmOcrAdapter,
        Parts(RotaryStem, block_names(("attn.q_norm", "attn.k_norm")), ConvolutionMerger),
        processors("Glm46V", defaults_for="glm_ocr", takes_videos=False),
        transformers_tower="GlmOcrVisionModel",
        architecture="GlmOcrForConditionalGeneration",
        served_by=("vllm",),
    ),
)
