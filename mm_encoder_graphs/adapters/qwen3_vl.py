"""Qwen3-VL and Qwen3.5: LayerNorm, a tanh-GELU MLP, a learned position table."""

import math
from typing import Any

from ..tower.weights import WeightNames
from .base import Adapter, Processors
from .sizes import blocks_of, size_of

WEIGHT_NAMES = WeightNames(
    mlp_up=("mlp.linear_fc1",),
    mlp_down="mlp.linear_fc2",
    merger_norm="norm",
    merger_up="linear_fc1",
    merger_down="linear_fc2",
)
_CENTRED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PROCESSORS = Processors(
    image_settings={"size": {"shortest_edge": 65536, "longest_edge": 16777216}, **_CENTRED},
    video_settings={"size": {"shortest_edge": 4096, "longest_edge": 25165824}, **_CENTRED},
    defaults_for="qwen3_vl",
    processor_class="Qwen3VLProcessor",
    time_input="timestamps",
    video_class="Qwen3VLVideoProcessor",
)
OMNI_WEIGHT_NAMES = WeightNames(WEIGHT_NAMES.mlp_up, WEIGHT_NAMES.mlp_down, deepstack="merger_list")
OMNI_PROCESSORS = Processors(
    image_settings={"size": {"shortest_edge": 3136, "longest_edge": 12845056}, **_CENTRED},
    video_settings=_CENTRED,
    defaults_for="qwen3_omni_moe",
    processor_class="Qwen3OmniMoeProcessor",
    video_size={"shortest_edge": 128 * 32**2, "longest_edge": 768 * 32**2},
)


class Qwen35Adapter(Adapter):
    def _spec_fields(self, config: Any) -> dict[str, Any]:
        side = math.isqrt(size_of(config, "num_position_embeddings"))
        if side**2 != config.num_position_embeddings:
            raise ValueError(
                f"num_position_embeddings {config.num_position_embeddings} is not a square"
            )
        return {
            "width": size_of(config, "hidden_size"),
            "mlp_width": size_of(config, "intermediate_size"),
            "out_width": size_of(config, "out_hidden_size"),
            "embed_bias": True,
            "position_side": side,
        }


class Qwen3VLAdapter(Qwen35Adapter):
    """Qwen3.5's tower, plus deepstack mergers."""

    def _spec_fields(self, config: Any) -> dict[str, Any]:
        deepstack = blocks_of(config, "deepstack_visual_indexes")
        return {**super()._spec_fields(config), "deepstack_blocks": deepstack}
