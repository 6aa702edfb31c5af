"""Qwen2.5-VL: RMSNorm, SwiGLU with biases, attention in windows except in a few blocks."""

from typing import Any

from ..tower.limits import require_at_most
from ..tower.weights import WeightNames
from .base import Adapter, Processors
from .sizes import MAX_WINDOW_SIDE, blocks_of, size_of

WEIGHT_NAMES = WeightNames(mlp_up=("mlp.gate_proj", "mlp.up_proj"), mlp_down="mlp.down_proj")
PROCESSORS = Processors(
    {"size": {"shortest_edge": 3136, "longest_edge": 12845056}},
    {},
    "qwen2_5_vl",
    "Qwen2_5_VLProcessor",
    time_input="second_per_grid_ts",
    caps_videos=True,
)
OMNI_WEIGHT_NAMES = WEIGHT_NAMES._replace(qkv=("attn.q", "attn.k", "attn.v"))
OMNI_PROCESSORS = Processors(
    PROCESSORS.image_settings,
    {},
    "qwen2_5_omni",
    "Qwen2_5OmniProcessor",
    video_size={"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2},
)


class Qwen25VLAdapter(Adapter):
    def _spec_fields(self, config: Any) -> dict[str, Any]:
        window = size_of(config, "window_size") // config.spatial_merge_size // config.patch_size
        if window < 1:
            raise ValueError(f"window_size {config.window_size} is smaller than one token")
        require_at_most("window_size / (patch_size × spatial_merge_size)", window, MAX_WINDOW_SIDE)
        return {
            "width": size_of(config, "hidden_size"),
            "mlp_width": size_of(config, "intermediate_size"),
            "out_width": size_of(config, "out_hidden_size"),
            "gated": True,
            "norm": "rms",
            "window": window,
            "frame_blocks": blocks_of(config, "fullatt_block_indexes"),
        }
