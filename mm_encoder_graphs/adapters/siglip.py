"""SigLIP: each picture is squashed into one tile, and a learned query pools it into one token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.activation import IN_PLACE
from ..tower.layers import Parts, Run, Scratch
from ..tower.spec import TowerSpec
from ..tower.weights import WeightSource
from .records import ModelType, Processors
from .sizes import size_of
from .tiled import TableStem, TiledAdapter, block_names, in_raster_order


class AttentionPool:
    def __init__(self, source: WeightSource) -> None:
        self._spec, width, mlp = source.spec, source.spec.width, source.spec.mlp_width
        self._final_norm = source.norm("post_layernorm", width)
        self._probe = source.tensor("head.probe", (1, 1, width))
        self._qkv_weight = source.tensor("head.attention.in_proj_weight", (3 * width, width))
        self._qkv_bias = source.tensor("head.attention.in_proj_bias", (3 * width,))
        self._proj = source.linear("head.attention.out_proj", (width, width))
        self._norm = source.norm("head.layernorm", width)
        self._up = source.linear("head.mlp.fc1", (mlp, width))
        self._down = source.linear("head.mlp.fc2", (width, mlp))

    def __call__(self, run: Run, out: Tensor) -> None:
        x = F.linear(self._attend(run.norm(self._final_norm), len(out)), *self._proj)
        hidden = F.linear(F.layer_norm(x, x.shape[1:], *self._norm), *self._up)
        torch.add(x, F.linear(IN_PLACE[self._spec.activation](hidden), *self._down), out=out)

    def _attend(self, rows: Tensor, tiles: int) -> Tensor:
        """With one query, the key and value matrices need not touch every row.

        The key matrix is applied to the query, and the value matrix to the rows' weighted mean.
        The keys' bias shifts all scores alike, so the softmax cancels it.
        """
        heads, head_dim, width = self._spec.heads, self._spec.head_dim, self._spec.width
        q_weight, k_weight, v_weight = self._qkv_weight.view(3, heads, head_dim, width)
        q_bias, _, v_bias = self._qkv_bias.view(3, width)
        query = F.linear(self._probe, q_weight.flatten(0, 1), q_bias).view(heads, 1, head_dim)
        scores = rows @ (query * head_dim**-0.5 @ k_weight).view(heads, width).T
        means = scores.view(tiles, -1, heads).mT.softmax(-1) @ rows.view(tiles, -1, width)
        values = means.transpose(0, 1) @ v_weight.mT  # [heads, tiles, head dim]
        return values.transpose(0, 1).reshape(tiles, width) + v_bias

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        return in_raster_order(scratch.normed[:rows], self._spec)


class SiglipAdapter(TiledAdapter):
    name_starts = ("embeddings.", "encoder.", "post_layernorm.", "head.")

    def _read_spec(self, config: Any) -> TowerSpec:
        if not getattr(config, "vision_use_head", True):
            raise ValueError("vision_use_head is off, so this SigLIP tower has no embeddings")
        width = size_of(config, "hidden_size")
        return self._tower_spec(config, out_width=width, merge=1, pooled=True)


RECORDS = (
    ModelType(
        "siglip",
        SiglipAdapter,
        Parts(TableStem, block_names(), AttentionPool),
        Processors("SiglipProcessor", "SiglipImageProcessor", defaults_for="siglip"),
        transformers_tower="SiglipVisionModel",
        architecture="SiglipModel",
        takes_results=False,
    ),
)
