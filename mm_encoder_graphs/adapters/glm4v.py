"""GLM-4V: a normalised patch embedding, a bicubic position table, and blocks without biases."""

from typing import Any

from torch import Tensor

from ..tower.layers import Parts, Run
from ..tower.spec import TowerSpec
from ..tower.weights import WeightSource
from .glm import ConvolutionMerger, GlmAdapter, block_names, processors
from .records import ModelType
from .rotary import RotaryStem, add_centred_positions, position_table
from .sizes import size_of, table_side


class NormedTableStem(RotaryStem):
    def __init__(self, source: WeightSource) -> None:
        super().__init__(source)
        self._norm = source.norm("post_conv_layernorm", source.spec.width)
        self._table = position_table(source, "embeddings.position_embedding.weight")

    def _write_residual(self, run: Run, pixels: Tensor, positions: Tensor) -> None:
        run.norm_into(run.scratch.residual, self._embed(pixels, run.scratch.branch), self._norm)
        add_centred_positions(run, self._table, positions)


class Glm4vAdapter(GlmAdapter):
    def _read_spec(self, config: Any) -> TowerSpec:
        if config.attention_bias:
            raise ValueError("attention_bias is on, but GLM-4V is supported only without it")
        return self._tower_spec(
            config,
            # These two keys do not mean what they do in other families.
            mlp_width=size_of(config, "out_hidden_size"),
            head_width=size_of(config, "intermediate_size"),
            attention_bias=False,
            mlp_bias=False,
            position_side=table_side(config),
            position_taps=4,
        )

    def stock_tokens(
        self, stock: Any, pixels: Tensor, grid_thw: Tensor, /, **options: Any
    ) -> Tensor:
        """The tower takes one grid for each frame."""
        if "grid_thw" not in options:
            options["grid_thw"] = grid_thw.repeat_interleave(grid_thw[:, 0], 0)
            options["grid_thw"][:, 0] = 1
        return stock(pixels, **options).pooler_output


_GLM4V = ModelType(
    "glm4v",
    Glm4vAdapter,
    Parts(NormedTableStem, block_names(), ConvolutionMerger),
    processors("Glm4v", defaults_for="glm4v"),
    transformers_tower="Glm4vVisionModel",
    architecture="Glm4vForConditionalGeneration",
    served_by=("vllm",),
)
RECORDS = (
    _GLM4V,
    _GLM4V._replace(
        name="glm4v_moe",
        transformers_tower="Glm4vMoeVisionModel",
        architecture="Glm4vMoeForConditionalGeneration",
    ),
    _GLM4V._replace(
        name="glm46v",
        processors=processors("Glm46V", defaults_for="glm46v"),
        architecture="Glm46VForConditionalGeneration",
        served_by=(),  # vLLM has no such class
        tower_of="glm4v",
    ),
)
