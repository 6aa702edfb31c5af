"""Qwen3-VL and Qwen3.5: LayerNorm, a tanh-GELU MLP, a learned position table."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from ..tower.layers import Parts, Run
from ..tower.weights import WeightSource
from .qwen import (
    BOTH_STACKS,
    CLIP_SIZED_PROCESSOR,
    IN_THINKER,
    Merger,
    MergerNames,
    QwenAdapter,
    block_names,
    processors,
)
from .records import ModelType
from .rotary import RotaryStem, position_table
from .sizes import blocks_of, size_of


class SampledTableStem(RotaryStem):
    """Adds a position table, stretched over each frame with the corners aligned."""

    def __init__(self, source: WeightSource) -> None:
        super().__init__(source)
        self._table = position_table(source, "pos_embed.weight")

    def _write_residual(self, run: Run, pixels: Tensor, positions: Tensor) -> None:
        points = positions * (len(self._table) - 1) / (run.layout.sizes[:, None] - 1).clamp(min=1)
        embedded = self._embed(pixels, run.scratch.residual)
        run.kernels.add_positions(
            embedded, self._table, points.reshape(-1, 2), run.spec.position_taps
        )


def _deepstack_merger(names: MergerNames, mergers: str, source: WeightSource, level: int) -> Merger:
    return Merger(source, names, f"{mergers}.{level}", norms_tokens=True)


def _parts(names: MergerNames, deepstack_mergers: str) -> Parts:
    return Parts(
        SampledTableStem,
        block_names(("mlp.linear_fc1",), "mlp.linear_fc2"),
        partial(Merger, names=names),
        partial(_deepstack_merger, names, deepstack_mergers),
    )


class Qwen35Adapter(QwenAdapter):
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


_CENTRED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# Other records are derived from these two, so they leave `served_by` empty.
_QWEN3_VL = ModelType(
    "qwen3_vl",
    Qwen3VLAdapter,
    _parts(MergerNames("norm", "linear_fc1", "linear_fc2"), "deepstack_merger_list"),
    processors(
        "Qwen3VLProcessor",
        defaults_for="qwen3_vl",
        image_settings={"size": {"shortest_edge": 65536, "longest_edge": 16777216}, **_CENTRED},
        video_class=CLIP_SIZED_PROCESSOR,
        video_settings={"size": {"shortest_edge": 4096, "longest_edge": 25165824}, **_CENTRED},
        time_input="timestamps",
    ),
    transformers_tower="Qwen3VLVisionModel",
    architecture="Qwen3VLForConditionalGeneration",
)
_QWEN3_5 = _QWEN3_VL._replace(adapter=Qwen35Adapter)


def _renamed(record: ModelType, name: str, classes: str, **changes: Any) -> ModelType:
    """A model type that differs in its name, and in the word that starts its classes' names."""
    return record._replace(
        name=name,
        transformers_tower=f"{classes}VisionModel",
        architecture=f"{classes}ForConditionalGeneration",
        **changes,
    )


RECORDS = (
    _QWEN3_VL._replace(served_by=BOTH_STACKS),
    _renamed(_QWEN3_VL, "qwen3_vl_moe", "Qwen3VLMoe", served_by=BOTH_STACKS),
    _renamed(_QWEN3_5, "qwen3_5", "Qwen3_5", served_by=BOTH_STACKS),
    _renamed(_QWEN3_5, "qwen3_5_moe", "Qwen3_5Moe", served_by=BOTH_STACKS),
    _renamed(_QWEN3_5, "qwen4_exp", "Qwen4Exp"),
    _renamed(_QWEN3_5, "qwen4", "Qwen4"),
    _renamed(_QWEN3_5, "qwen4_moe", "Qwen4Moe"),
    ModelType(
        "qwen3_omni_moe",
        Qwen3VLAdapter,
        _parts(MergerNames(), "merger_list"),
        processors(
            "Qwen3OmniMoeProcessor",
            defaults_for="qwen3_omni_moe",
            image_settings={"size": {"shortest_edge": 3136, "longest_edge": 12845056}, **_CENTRED},
            video_settings=_CENTRED,
            video_size={"shortest_edge": 128 * 32**2, "longest_edge": 768 * 32**2},
        ),
        transformers_tower="Qwen3OmniMoeVisionEncoder",
        architecture="Qwen3OmniMoeForConditionalGeneration",
        config_path=IN_THINKER,
        takes_results=False,
    ),
    _QWEN3_VL._replace(
        name="cosmos3_omni",
        architecture="Cosmos3ForConditionalGeneration",  # vLLM's name, not transformers'
        served_by=("vllm",),
        tower_of="qwen3_vl",
    ),
    _renamed(
        _QWEN3_VL,
        "cohere_compass",
        "CohereCompass",
        processors=_QWEN3_VL.processors._replace(
            processor_class="CohereCompassProcessor",
            image_class="CohereCompassImageProcessor",
            video_class="CohereCompassVideoProcessor",
        ),
        takes_results=False,
    ),
)
