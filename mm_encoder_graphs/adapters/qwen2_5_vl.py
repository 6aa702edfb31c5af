"""Qwen2.5-VL: RMSNorm, SwiGLU with biases, attention in windows but for a few blocks."""

from typing import Any, ClassVar

from ..tower.layers import Block
from .base import Adapter, Parts


class Qwen25VLAdapter(Adapter):
    image_settings: ClassVar = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}

    def _spec_fields(self, config: Any) -> dict[str, Any]:
        window = config.window_size // config.spatial_merge_size // config.patch_size
        if window < 1:
            raise ValueError(f"window_size {config.window_size} is smaller than one token")
        return {
            "width": config.hidden_size,
            "mlp_width": config.intermediate_size,
            "out_width": config.out_hidden_size,
            "gated": True,
            "norm": "rms",
            "window": window,
            "frame_blocks": tuple(config.fullatt_block_indexes),
        }

    def _mlp_parts(self, block: Block) -> Parts:
        return {
            "gate_proj": self._unpadded_up(block, half=0),
            "up_proj": self._unpadded_up(block, half=1),
            "down_proj": self._unpadded_down(block),
        }
