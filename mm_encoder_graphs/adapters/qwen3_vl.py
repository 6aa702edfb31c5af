"""Qwen3-VL and Qwen3.5: LayerNorm, a tanh-GELU MLP, a learned position table."""

import math
from typing import Any, ClassVar

from ..tower.layers import Block, Merger
from .base import Adapter, Parts

_CENTRED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class Qwen35Adapter(Adapter):
    image_settings: ClassVar = {
        "size": {"shortest_edge": 65536, "longest_edge": 16777216},
        **_CENTRED,
    }
    video_settings: ClassVar = {
        "size": {"shortest_edge": 4096, "longest_edge": 25165824},
        **_CENTRED,
    }
    video_processor = "Qwen3VLVideoProcessor"
    video_size_is_per_clip = True

    def _spec_fields(self, config: Any) -> dict[str, Any]:
        side = math.isqrt(config.num_position_embeddings)
        if side < 1 or side**2 != config.num_position_embeddings:
            raise ValueError(
                f"num_position_embeddings {config.num_position_embeddings} is not a square"
            )
        return {
            "width": config.hidden_size,
            "mlp_width": config.intermediate_size,
            "out_width": config.out_hidden_size,
            "embed_bias": True,
            "position_side": side,
        }

    def _mlp_parts(self, block: Block) -> Parts:
        return {"linear_fc1": self._unpadded_up(block), "linear_fc2": self._unpadded_down(block)}

    def _merger_parts(self, merger: Merger) -> Parts:
        return {"norm": merger.norm, "linear_fc1": merger.up, "linear_fc2": merger.down}


class Qwen3VLAdapter(Qwen35Adapter):
    """The same tower, with deepstack mergers."""

    def _spec_fields(self, config: Any) -> dict[str, Any]:
        deepstack = tuple(config.deepstack_visual_indexes)
        return {**super()._spec_fields(config), "deepstack_blocks": deepstack}
