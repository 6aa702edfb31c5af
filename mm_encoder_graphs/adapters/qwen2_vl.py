"""Qwen2-VL: LayerNorm, a quick-GELU MLP, attention over whole frames."""

from typing import Any, ClassVar

from ..tower.layers import Block
from .base import Adapter, Parts


class Qwen2VLAdapter(Adapter):
    image_settings: ClassVar = {"size": {"shortest_edge": 3136, "longest_edge": 1003520}}

    def _spec_fields(self, config: Any) -> dict[str, Any]:
        return {
            "width": config.embed_dim,
            "mlp_width": int(config.embed_dim * config.mlp_ratio),
            "out_width": config.hidden_size,  # in this family alone, it is the output's width
        }

    def _mlp_parts(self, block: Block) -> Parts:
        return {"fc1": self._unpadded_up(block), "fc2": self._unpadded_down(block)}
