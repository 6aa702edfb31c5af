"""Qwen2-VL: LayerNorm, a quick-GELU MLP, attention over whole frames."""

from typing import Any

from ..tower.limits import require_at_most
from ..tower.weights import WeightNames
from .base import Adapter, Processors
from .sizes import MAX_MLP_RATIO, size_of

WEIGHT_NAMES = WeightNames(mlp_up=("mlp.fc1",), mlp_down="mlp.fc2")
# The fallback of 1,003,520 pixels is transformers' default, not the published value: the 7B
# release's own file says 12,845,056.
PROCESSORS = Processors(
    {"size": {"shortest_edge": 3136, "longest_edge": 1003520}},
    {},
    "qwen2_vl",
    "Qwen2VLProcessor",
    caps_videos=True,
)


class Qwen2VLAdapter(Adapter):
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
