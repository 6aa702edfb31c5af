"""Qwen2-VL: LayerNorm, a quick-GELU MLP, attention over whole frames."""

from functools import partial
from typing import Any

from ..tower.layers import Parts
from ..tower.limits import require_at_most
from .qwen import (
    BOTH_STACKS,
    Merger,
    MergerNames,
    QwenAdapter,
    block_names,
    processors,
)
from .records import ModelType
from .rotary import RotaryStem
from .sizes import MAX_MLP_RATIO, size_of


class Qwen2VLAdapter(QwenAdapter):
    def _spec_fields(self, config: Any) -> dict[str, Any]:
        width = size_of(config, "embed_dim")
        require_at_most("mlp_ratio", config.mlp_ratio, MAX_MLP_RATIO)
        if width * config.mlp_ratio < 1:
            raise ValueError(f"mlp_ratio {config.mlp_ratio} leaves the MLP no width")
        return {
            "width": width,
            "mlp_width": int(width * config.mlp_ratio),
            "out_width": size_of(config, "hidden_size"),  # only this family calls it that
        }


_QWEN2_VL = ModelType(
    "qwen2_vl",
    Qwen2VLAdapter,
    Parts(RotaryStem, block_names(("mlp.fc1",), "mlp.fc2"), partial(Merger, names=MergerNames())),
    processors(
        "Qwen2VLProcessor",
        defaults_for="qwen2_vl",
        # transformers' default, not the published value: the 7B release's file says 12,845,056.
        image_settings={"size": {"shortest_edge": 3136, "longest_edge": 1003520}},
    ),
    transformers_tower="Qwen2VisionTransformerPretrainedModel",
    architecture="Qwen2VLForConditionalGeneration",
)
RECORDS = (
    _QWEN2_VL._replace(served_by=BOTH_STACKS),
    _QWEN2_VL._replace(
        name="colqwen2",
        architecture="ColQwen2ForRetrieval",
        tower_of="qwen2_vl",
        wraps="vlm_config",
        takes_results=False,
    ),
)
