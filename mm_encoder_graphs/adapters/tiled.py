"""What the families with SigLIP's blocks share: tiles of one size, and a learned position table."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ..tower.layers import Run
from ..tower.spec import TowerSpec
from ..tower.weights import BlockNames, PatchEmbedding, WeightSource
from .base import Adapter, activation_of
from .sizes import size_of, table_side

# With these options a processor resizes and cuts, but leaves its pixels in uint8. Its padding is
# zero only after normalising, so it has no uint8 form.
RAW_PIXELS = {"do_pad": False, "do_rescale": False, "do_normalize": False, "return_tensors": "pt"}


class Tiles(NamedTuple):
    pixels: Tensor  # uint8 [tiles, 3, side, side], in the model's order
    layout: tuple[int, int] | None = None  # rows and columns, where the prompt needs them


def block_names(prefix: str = "") -> BlockNames:
    return BlockNames(
        f"{prefix}encoder.layers",
        "layer_norm1",
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attn.out_proj",
        "layer_norm2",
        ("mlp.fc1",),
        "mlp.fc2",
    )


def block_fields(config: Any) -> dict[str, Any]:
    """The fields of `TowerSpec` that a config in SigLIP's form gives."""
    return {
        "depth": size_of(config, "num_hidden_layers"),
        "width": size_of(config, "hidden_size"),
        "heads": size_of(config, "num_attention_heads"),
        "mlp_width": size_of(config, "intermediate_size"),
        "patch": size_of(config, "patch_size"),
        "temporal_patch": 1,
        "channels": size_of(config, "num_channels"),
        "activation": activation_of(config),
        "norm_eps": float(getattr(config, "layer_norm_eps", 1e-5)),
        "embed_bias": True,
    }


class TableStem:
    """Adds one row of a position table to each patch of a tile."""

    def __init__(self, source: WeightSource, prefix: str = "") -> None:
        spec, prefix = source.spec, f"{prefix}embeddings."
        self._embed = PatchEmbedding(
            source, f"{prefix}patch_embedding", (spec.channels, spec.patch, spec.patch)
        )
        self._table = source.tensor(
            f"{prefix}position_embedding.weight", (spec.tile**2, spec.width)
        )
        self._position_ids = source.constant(
            "position_ids", lambda: self._raster_ids(spec.tile, source.device)
        )

    def _raster_ids(self, side: int, device: torch.device) -> Tensor:
        """Each patch's row in the table, with the patches in raster order."""
        return torch.arange(side**2)

    def __call__(self, run: Run, pixels: Tensor) -> None:
        spec = run.spec
        ids = self._position_ids.view(spec.tile, spec.tile)
        ids = rearrange(ids, "(h y) (w x) -> (h w y x)", y=spec.merge, x=spec.merge)
        tiles = self._embed(pixels, run.scratch.residual).view(-1, *self._table.shape)
        tiles.add_(self._table.index_select(0, ids))


def in_raster_order(rows: Tensor, spec: TowerSpec) -> Tensor:
    """A copy of whole tiles' rows, as [tiles, patches, width] in transformers' order."""
    side, merge = spec.tile // spec.merge, spec.merge
    by_token = rows.view(-1, side, side, merge, merge, spec.width)
    return by_token.transpose(2, 3).clone(memory_format=torch.contiguous_format).flatten(1, 4)


class TiledAdapter(Adapter):
    takes_tiles = True
    pixel_options: tuple[str, ...] = ()

    @staticmethod
    def cut_tiles(processor: Any, picture: Tensor, max_pixels: int | None) -> Tiles:
        """The sizing rule: resize and cut a uint8 [3, height, width] picture."""
        batch = processor(picture, input_data_format="channels_first", **RAW_PIXELS)
        return Tiles(batch["pixel_values"])

    def default_settings(self, kind: str) -> dict[str, Any]:
        side = getattr(self.config, "vision_config", self.config).image_size
        return {"size": {"height": side, "width": side}}

    def _tower_spec(self, vision_config: Any, **own: Any) -> TowerSpec:
        """`own` has the family's own fields, `out_width` and `merge` among them."""
        tile: dict[str, Any] = {"tile": table_side(vision_config), "rope_theta": 0.0}
        return TowerSpec(**block_fields(vision_config) | tile | own)
