"""Mistral 3: Pixtral's blocks on whole pictures, then a 2×2 merger and LLaVA's MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..output import EncoderOutput
from ..tower.layers import HeadMlp, Parts, Run, Scratch
from ..tower.spec import TowerSpec
from ..tower.weights import BlockNames, WeightSource
from .base import Adapter
from .llava import PROJECTOR_KEYS, projector_fields
from .paligemma import PROJECTOR, TOWER
from .records import ModelType, Processors
from .rotary import RotaryStem, rope_theta_of
from .sizes import feature_depth, size_of
from .tiled import block_fields

_BLOCK_NAMES = BlockNames(
    f"{TOWER}transformer.layers",
    "attention_norm",
    ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    "attention.o_proj",
    "ffn_norm",
    ("feed_forward.gate_proj", "feed_forward.up_proj"),
    "feed_forward.down_proj",
)


class PixtralStem(RotaryStem):
    def __init__(self, source: WeightSource) -> None:
        super().__init__(source, f"{TOWER}patch_conv")
        self._norm = source.norm(f"{TOWER}ln_pre", source.spec.width)

    def _inverse_frequencies(self, spec: TowerSpec) -> Tensor:
        exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
        return 1.0 / spec.rope_theta ** torch.cat([exponents[0::2], exponents[1::2]])

    def _write_residual(self, run: Run, pixels: Tensor, positions: Tensor) -> None:
        run.norm_into(run.scratch.residual, self._embed(pixels, run.scratch.branch), self._norm)


class MergingProjector:
    def __init__(self, source: WeightSource) -> None:
        spec = source.spec
        self._norm = source.norm(f"{PROJECTOR}norm", spec.width, eps=spec.head_norm_eps)
        shape = spec.width, spec.width * spec.merge**2
        self._merge = source.tensor(f"{PROJECTOR}patch_merger.merging_layer.weight", shape)
        self._mlp = HeadMlp(source, [f"{PROJECTOR}linear_1"], f"{PROJECTOR}linear_2", spec.width)

    def __call__(self, run: Run, out: Tensor) -> None:
        patches = run.by_channel(run.norm(self._norm))
        self._mlp(run, torch.mm(patches, self._merge.T, out=run.scratch.normed[: len(out)]), out)

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        return scratch.residual[:rows].clone()


class Mistral3Adapter(Adapter):
    name_starts, vision_types = (TOWER, PROJECTOR), ("pixtral",)
    top_keys, pixel_options = (*PROJECTOR_KEYS, "spatial_merge_size"), ("max_pixels",)
    implies_its_head = takes_pictures = True

    def _read_spec(self, config: Any) -> TowerSpec:
        vision, self.feature_layer = config.vision_config, config.vision_feature_layer
        if feature_depth(config) != vision.num_hidden_layers:
            raise ValueError(f"vision_feature_layer is {self.feature_layer}, and not the last")
        fields = block_fields(vision)
        fields |= {"embed_bias": False, "norm_eps": 1e-5}  # whatever the config says
        return TowerSpec(
            **fields,
            **projector_fields(config),
            merge=size_of(config, "spatial_merge_size"),
            rope_theta=rope_theta_of(vision),
            gated=True,
            norm="rms",
            attention_bias=False,
            mlp_bias=False,
            raster_patches=True,
            head_norm_eps=float(config.text_config.rms_norm_eps),
        )

    def default_settings(self, kind: str) -> dict[str, Any]:
        return {"size": {"longest_edge": self.config.vision_config.image_size}}

    def build_processor(self, kind: str, processor_class: Any, settings: dict[str, Any]) -> Any:
        side = self.spec.patch * self.spec.merge  # PixtralProcessor passes this with each call
        processor = processor_class.from_dict(settings | {"patch_size": side})
        if processor.do_center_crop or not processor.size.longest_edge:
            raise ValueError("size needs a longest_edge, and do_center_crop must be off")
        return processor

    @staticmethod
    def area_range(processor: Any, spec: TowerSpec) -> tuple[float, float]:
        return 1, (processor.size.longest_edge + spec.patch * spec.merge) ** 2

    @staticmethod
    def frame_size(
        processor: Any, spec: TowerSpec, empty: Tensor, area: Any, cap: bool
    ) -> Sequence[int]:
        """The longest edge is shortened, token by token, until the area fits."""
        from transformers.models.pixtral.image_processing_pixtral import (
            get_resize_output_image_size,
        )

        side, edge = spec.patch * spec.merge, processor.size.longest_edge
        while True:
            size = get_resize_output_image_size(empty, edge, side, "channels_first")
            height, width = (max(side, length) for length in size)
            if height * width <= area.longest_edge or max(height, width) == side:
                return height, width
            edge = max(height, width) - side

    @staticmethod
    def described_for_prompts(processor: Any, images: Sequence[EncoderOutput]) -> dict[str, Any]:
        return {
            "image_sizes": [(x.grid_thw[0, 1:] * processor.patch_size).tolist() for x in images]
        }

    def stock_tokens(
        self, stock: Any, pixels: Tensor, grid_thw: Tensor, /, **options: Any
    ) -> Tensor:
        sizes = (grid_thw[:, 1:] * self.spec.patch).tolist()
        hidden = stock.vision_tower(pixels, sizes, **options).last_hidden_state
        return stock.multi_modal_projector(hidden[0], sizes)


RECORDS = (
    ModelType(
        "mistral3",
        Mistral3Adapter,
        Parts(PixtralStem, _BLOCK_NAMES, MergingProjector),
        Processors("PixtralProcessor", "PixtralImageProcessor", defaults_for="mistral3"),
        transformers_tower="PixtralVisionModel",
        architecture="Mistral3ForConditionalGeneration",
        config_path=(),
        holder="Mistral3Model",
        held_modules=("vision_tower", "multi_modal_projector"),
        served_by=("vllm",),
    ),
)
