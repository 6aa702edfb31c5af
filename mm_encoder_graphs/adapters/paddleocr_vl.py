"""PaddleOCR-VL: SigLIP's blocks on frames of any size, with rotary positions and a 2×2 merger."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from ..tower.layers import HeadMlp, Parts, Run, Scratch
from ..tower.spec import TowerSpec
from ..tower.weights import WeightSource
from .records import ModelType, Processors
from .rotary import AreaAdapter, RotaryStem, add_centred_positions, position_table, rope_theta_of
from .sizes import size_of, table_side
from .tiled import block_fields, block_names

_TOWER = "visual.vision_model."
# Those of the first published checkpoint. transformers' defaults are unlike any checkpoint's.
_SETTINGS = {
    "size": {"shortest_edge": 147_384, "longest_edge": 2_822_400},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


class CentredTableStem(RotaryStem):
    def __init__(self, source: WeightSource) -> None:
        super().__init__(source, f"{_TOWER}embeddings.patch_embedding")
        self._table = position_table(source, f"{_TOWER}embeddings.position_embedding.weight")

    def _write_residual(self, run: Run, pixels: Tensor, positions: Tensor) -> None:
        self._embed(pixels, run.scratch.residual)
        add_centred_positions(run, self._table, positions)


class Projector:
    def __init__(self, source: WeightSource) -> None:
        spec = source.spec
        self._norm = source.norm(f"{_TOWER}post_layernorm", spec.width)
        self._own_norm = source.norm("projector.pre_norm", spec.width, eps=spec.head_norm_eps)
        token_width = spec.width * spec.merge**2
        self._mlp = HeadMlp(source, ["projector.linear_1"], "projector.linear_2", token_width)

    def __call__(self, run: Run, out: Tensor) -> None:
        rows = run.norm_into(run.scratch.branch, run.norm(self._norm), self._own_norm)
        self._mlp(run, rows.view(len(out), -1), out)

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        return scratch.normed[:rows].clone()


class PaddleOcrAdapter(AreaAdapter):
    name_starts = ("visual.", "projector.", "mlp_AR.")
    old_names: ClassVar[Mapping[str, str]] = {"mlp_AR.": "projector."}
    unread_starts = (f"{_TOWER}head.", f"{_TOWER}embeddings.packing_position_embedding.")
    top_keys = ()

    def _read_spec(self, config: Any) -> TowerSpec:
        vision = config.vision_config
        return TowerSpec(
            **block_fields(vision),
            out_width=size_of(config.text_config, "hidden_size"),
            merge=size_of(vision, "spatial_merge_size"),
            rope_theta=rope_theta_of(vision),
            position_side=table_side(vision),
            raster_patches=True,
        )

    def stock_skeleton(self, attention: str) -> Any:
        stock = super().stock_skeleton(attention)
        # transformers before 5.23 aligns the corners, unlike its later releases and vLLM.
        stock.visual.vision_model.embeddings.interpolation_align_corners = False
        return stock

    def stock_tokens(
        self, stock: Any, pixels: Tensor, grid_thw: Tensor, /, **options: Any
    ) -> Tensor:
        patches = pixels.view(1, -1, self.spec.channels, self.spec.patch, self.spec.patch)
        hidden = stock.visual(patches, grid_thw, **options).last_hidden_state
        return stock.projector(hidden, grid_thw)


RECORDS = (
    ModelType(
        "paddleocr_vl",
        PaddleOcrAdapter,
        Parts(CentredTableStem, block_names(_TOWER), Projector),
        Processors("PaddleOCRVLProcessor", "PaddleOCRVLImageProcessor", "paddleocr_vl", _SETTINGS),
        transformers_tower="PaddleOCRVisionModel",
        architecture="PaddleOCRVLForConditionalGeneration",
        config_path=(),
        holder="PaddleOCRVLModel",
        held_modules=("visual", "projector"),
        vllm_modules=("visual", "mlp_AR"),
        served_by=("vllm",),
    ),
)
