"""CLIP: one tile and a class row, which is normalised and projected into one token.

This is a whole family, as docs/design.md describes one. Only the tests register it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mm_encoder_graphs.adapters.records import ModelType, Processors
from mm_encoder_graphs.adapters.sizes import size_of
from mm_encoder_graphs.adapters.tiled import TiledAdapter, block_names
from mm_encoder_graphs.tower.layers import Parts, Run, Scratch
from mm_encoder_graphs.tower.spec import TowerSpec
from mm_encoder_graphs.tower.weights import PatchEmbedding, WeightSource

_TOWER = "vision_model."


class ClassStem:
    def __init__(self, source: WeightSource) -> None:
        spec, prefix = source.spec, f"{_TOWER}embeddings."
        kernel = spec.channels, spec.patch, spec.patch
        self._embed = PatchEmbedding(source, f"{prefix}patch_embedding", kernel)
        self._class = source.tensor(f"{prefix}class_embedding", (spec.width,))
        shape = spec.tile**2 + 1, spec.width
        self._table = source.tensor(f"{prefix}position_embedding.weight", shape)
        self._norm = source.norm(f"{_TOWER}pre_layrnorm", spec.width)

    def __call__(self, run: Run, pixels: Tensor) -> None:
        rows, width = self._table.shape
        patches = self._embed(pixels, run.scratch.branch[: len(pixels)])
        tiles = run.scratch.residual.view(-1, rows, width)
        tiles[:, 0] = self._class
        tiles[:, 1:] = patches.view(-1, rows - 1, width)
        tiles.add_(self._table)
        run.scratch.residual.copy_(run.norm(self._norm))


class ClassHead:
    def __init__(self, source: WeightSource) -> None:
        self._spec = spec = source.spec
        self._norm = source.norm(f"{_TOWER}post_layernorm", spec.width)
        self._weight = source.tensor("visual_projection.weight", (spec.out_width, spec.width))

    def __call__(self, run: Run, out: Tensor) -> None:
        first = run.residual().view(len(out), -1, self._spec.width)[:, 0]
        torch.mm(F.layer_norm(first, first.shape[1:], *self._norm), self._weight.T, out=out)

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        return scratch.residual[:rows].view(-1, self._spec.tile**2 + 1, self._spec.width).clone()


class ClipAdapter(TiledAdapter):
    name_starts = (_TOWER, "visual_projection.")

    def _read_spec(self, config: Any) -> TowerSpec:
        out_width = size_of(config, "projection_dim")
        config = config.vision_config
        return self._tower_spec(
            config, embed_bias=False, out_width=out_width, merge=1, pooled=True, class_rows=1
        )

    def stock_tokens(
        self, stock: Any, pixels: Tensor, grid_thw: Tensor, /, **options: Any
    ) -> Tensor:
        return stock.visual_projection(stock.vision_model(pixels, **options).pooler_output)


RECORDS = (
    ModelType(
        "clip",
        ClipAdapter,
        Parts(ClassStem, block_names(_TOWER), ClassHead),
        Processors("CLIPProcessor", "CLIPImageProcessor", defaults_for="clip"),
        transformers_tower="CLIPVisionModel",
        config_path=(),
        holder="CLIPModel",
        held_modules=("vision_model", "visual_projection"),
        architecture="CLIPModel",
        takes_results=False,
    ),
)
