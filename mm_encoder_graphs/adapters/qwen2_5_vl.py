"""Qwen2.5-VL: RMSNorm, SwiGLU with biases, attention in windows except in a few blocks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..tower.layers import Parts, Run
from ..tower.limits import require_at_most
from .qwen import (
    BOTH_STACKS,
    IN_THINKER,
    Merger,
    MergerNames,
    QwenAdapter,
    block_names,
    processors,
)
from .records import ModelType
from .rotary import RotaryStem
from .sizes import MAX_WINDOW_SIDE, blocks_of, size_of


class WindowStem(RotaryStem):
    """Puts the tokens in window order, in which they stay until the merger."""

    def _write_residual(self, run: Run, pixels: Tensor, positions: Tensor) -> None:
        embedded = self._embed(pixels, run.scratch.branch)
        _reorder(embedded, run.layout.to_window_order, run.scratch.residual)


class WindowMerger(Merger):
    def _in_callers_order(self, run: Run, tokens: Tensor) -> Tensor:
        return _reorder(tokens, run.layout.to_caller_order, run.scratch.branch)


def _reorder(rows: Tensor, token_order: Tensor, out: Tensor) -> Tensor:
    tokens = len(token_order)
    return torch.index_select(rows.view(tokens, -1), 0, token_order, out=out.view(tokens, -1))


class Qwen25VLAdapter(QwenAdapter):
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


_BLOCK_NAMES = block_names(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
_PARTS = Parts(WindowStem, _BLOCK_NAMES, partial(WindowMerger, names=MergerNames()))
_IMAGE_SETTINGS = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}
RECORDS = (
    ModelType(
        "qwen2_5_vl",
        Qwen25VLAdapter,
        _PARTS,
        processors(
            "Qwen2_5_VLProcessor",
            defaults_for="qwen2_5_vl",
            image_settings=_IMAGE_SETTINGS,
            time_input="second_per_grid_ts",
        ),
        transformers_tower="Qwen2_5_VisionTransformerPretrainedModel",
        architecture="Qwen2_5_VLForConditionalGeneration",
        served_by=BOTH_STACKS,
    ),
    ModelType(
        "qwen2_5_omni",
        Qwen25VLAdapter,
        _PARTS._replace(block_names=_BLOCK_NAMES._replace(qkv=("attn.q", "attn.k", "attn.v"))),
        processors(
            "Qwen2_5OmniProcessor",
            defaults_for="qwen2_5_omni",
            image_settings=_IMAGE_SETTINGS,
            video_size={"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2},
        ),
        transformers_tower="Qwen2_5OmniVisionEncoder",
        architecture="Qwen2_5OmniForConditionalGeneration",
        config_path=IN_THINKER,
        takes_results=False,
    ),
)
