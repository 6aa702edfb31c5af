"""LLaVA: CLIP's blocks up to a chosen one, without the class row, and then an MLP on each patch."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..output import EncoderOutput
from ..tower.layers import HeadMlp, Parts, Run, Scratch
from ..tower.spec import TowerSpec
from ..tower.weights import PatchEmbedding, WeightSource
from .base import activation_of
from .paligemma import PROJECTOR, TOWER
from .records import ModelType, Processors
from .sizes import feature_depth, size_of
from .tiled import RAW_PIXELS, TiledAdapter, Tiles, block_names

PROJECTOR_KEYS = ("vision_feature_layer", "projector_hidden_act", "multimodal_projector_bias")


def projector_fields(config: Any) -> dict[str, Any]:
    width = size_of(config.text_config, "hidden_size")
    return {
        "out_width": width,
        "head_width": width,
        "head_activation": activation_of(config, "projector_hidden_act"),
        "head_bias": bool(config.multimodal_projector_bias),
    }


class ClassStem:
    def __init__(self, source: WeightSource) -> None:
        spec, prefix = source.spec, f"{TOWER}embeddings."
        kernel, rows = (spec.channels, spec.patch, spec.patch), spec.rows(spec.smallest_frame)
        self._embed = PatchEmbedding(source, f"{prefix}patch_embedding", kernel)
        self._class = source.tensor(f"{prefix}class_embedding", (spec.width,))
        self._table = source.tensor(f"{prefix}position_embedding.weight", (rows, spec.width))
        self._position_ids = source.constant("position_ids", lambda: torch.arange(rows))
        self._norm = source.norm(f"{TOWER}pre_layrnorm", spec.width)

    def __call__(self, run: Run, pixels: Tensor) -> None:
        patches = self._embed(pixels, run.scratch.branch[: len(pixels)])
        tiles = run.scratch.normed.view(-1, *self._table.shape)
        tiles[:, 0], tiles[:, 1:] = self._class, patches.view(len(tiles), -1, run.spec.width)
        tiles.add_(self._table.index_select(0, self._position_ids.view(-1)))
        run.norm_into(run.scratch.residual, run.scratch.normed, self._norm)


class PatchProjector:
    def __init__(self, source: WeightSource) -> None:
        spec = source.spec
        self._tiles = -1, spec.rows(spec.smallest_frame), spec.width
        self._mlp = HeadMlp(source, [f"{PROJECTOR}linear_1"], f"{PROJECTOR}linear_2", spec.width)

    def __call__(self, run: Run, out: Tensor) -> None:
        patches, rows = run.residual().view(self._tiles)[:, 1:], run.scratch.normed[: len(out)]
        rows.view(patches.shape).copy_(patches)
        self._mlp(run, rows, out)

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        return scratch.residual[:rows].view(self._tiles).clone()


class LlavaAdapter(TiledAdapter):
    name_starts, vision_types = (TOWER, PROJECTOR), ("clip_vision_model",)
    old_names: ClassVar[Mapping[str, str]] = {f"{TOWER}vision_model.": TOWER}
    top_keys, own_settings = (*PROJECTOR_KEYS, "vision_feature_select_strategy"), ("do_pad",)
    implies_its_head = True

    def _read_spec(self, config: Any) -> TowerSpec:
        if config.vision_feature_select_strategy != "default":
            raise ValueError("vision_feature_select_strategy must be 'default', for no class token")
        self.feature_layer, depth = config.vision_feature_layer, feature_depth(config)
        later = range(depth, config.vision_config.num_hidden_layers)
        self.unread_starts = (f"{TOWER}post_", *(f"{TOWER}encoder.layers.{n}." for n in later))
        own = {"depth": depth, "merge": 1, "class_rows": 1, "embed_bias": False}
        return self._tower_spec(config.vision_config, **own, **projector_fields(config))

    def processor_classes(self, kind: str) -> tuple[str, ...]:
        return "CLIPImageProcessor", "LlavaImageProcessor"

    def build_processor(self, kind: str, processor_class: Any, settings: dict[str, Any]) -> Any:
        if settings.get("do_pad") and not hasattr(processor_class, "pad_to_square"):
            raise ValueError("do_pad needs image_processor_type to be LlavaImageProcessor")
        return processor_class.from_dict(settings)

    def default_settings(self, kind: str) -> dict[str, Any]:
        side = self.config.vision_config.image_size
        return {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}

    @staticmethod
    def cut_tiles(processor: Any, picture: Tensor, max_pixels: int | None) -> Tiles:
        options = RAW_PIXELS | {"do_pad": processor.do_pad}  # to a square, before it normalises
        return Tiles(processor(picture, input_data_format="channels_first", **options).pixel_values)

    @staticmethod
    def described_for_prompts(processor: Any, images: Sequence[EncoderOutput]) -> dict[str, Any]:
        sides = (int(image.grid_thw[0, 1]) * processor.patch_size for image in images)
        return {"pixel_values": [np.broadcast_to(0, (3, side, side)) for side in sides]}

    def stock_tokens(
        self, stock: Any, pixels: Tensor, grid_thw: Tensor, /, **options: Any
    ) -> Tensor:
        """Only the blocks that are read, as in vLLM. Asking for hidden states would run all."""
        tower = stock.vision_tower
        hidden = tower.pre_layrnorm(tower.embeddings(pixels))
        for layer in tower.encoder.layers[: self.spec.depth]:
            hidden = layer(hidden, None)
        return stock.multi_modal_projector(hidden[:, 1:]).flatten(0, 1)

    def tower_output(self, tower: Any, hidden: Tensor) -> dict[str, Any]:
        for layer in tower.encoder.layers[self.spec.depth :]:
            hidden = layer(hidden, None)
        return {"last_hidden_state": hidden, "pooler_output": tower.post_layernorm(hidden[:, 0])}


RECORDS = (
    ModelType(
        "llava",
        LlavaAdapter,
        Parts(ClassStem, block_names(TOWER), PatchProjector),
        Processors("LlavaProcessor", "CLIPImageProcessor", defaults_for="llava"),
        transformers_tower="CLIPVisionModel",
        architecture="LlavaForConditionalGeneration",
        config_path=(),
        holder="LlavaModel",
        held_modules=("vision_tower", "multi_modal_projector"),
        served_by=("vllm",),
    ),
)
