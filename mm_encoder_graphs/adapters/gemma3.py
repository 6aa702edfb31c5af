"""Gemma 3: SigLIP's blocks on a picture and any crops of it, then mean pooling and a matrix."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..output import EncoderOutput
from ..tower.layers import Parts, Run, Scratch
from ..tower.limits import require_at_most, require_positive
from ..tower.spec import TowerSpec
from ..tower.weights import WeightSource
from .paligemma import PROJECTOR, TOWER, ProjectedSiglipAdapter
from .records import ModelType, Processors
from .sizes import LIMITS, size_of, table_side
from .tiled import TableStem, block_names, in_raster_order

# The published settings leave these null, and Gemma3Processor supplies them with each call.
_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class PoolingProjector:
    def __init__(self, source: WeightSource) -> None:
        self._spec = spec = source.spec
        self._norm = source.norm(f"{TOWER}post_layernorm", spec.width)
        self._gain = source.tensor(f"{PROJECTOR}mm_soft_emb_norm.weight", (spec.width,))
        shape = spec.width, spec.out_width
        self._matrix = source.tensor(f"{PROJECTOR}mm_input_projection_weight", shape)

    def __call__(self, run: Run, out: Tensor) -> None:
        spec = self._spec
        pooled = run.norm(self._norm).view(len(out), -1, spec.width).mean(1, dtype=torch.float32)
        normed = F.rms_norm(pooled, (spec.width,), 1 + self._gain.float(), spec.norm_eps)
        torch.mm(normed.to(out.dtype), self._matrix, out=out)

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        return in_raster_order(scratch.normed[:rows], self._spec)


class Gemma3Adapter(ProjectedSiglipAdapter):
    top_keys, own_settings = ("mm_tokens_per_image",), ("do_pan_and_scan", *_PAN_AND_SCAN)

    def _read_spec(self, config: Any) -> TowerSpec:
        tile, tokens = table_side(config.vision_config), size_of(config, "mm_tokens_per_image")
        side = math.isqrt(tokens)  # transformers rounds down too
        if tile % side:
            raise ValueError(f"{tile}×{tile} patches do not pool into {tokens} mm_tokens_per_image")
        require_at_most("the side of a token in patches", tile // side, LIMITS["scale_factor"])
        out_width = size_of(config.text_config, "hidden_size")
        return self._tower_spec(config.vision_config, out_width=out_width, merge=tile // side)

    def build_processor(self, kind: str, processor_class: Any, settings: dict[str, Any]) -> Any:
        settings["do_pan_and_scan"] = bool(settings.get("do_pan_and_scan"))
        for key, default in _PAN_AND_SCAN.items():
            if settings.get(key) is None:
                settings[key] = default
            if isinstance(default, int):
                require_positive(key, settings[key])
        return processor_class.from_dict(settings)

    @staticmethod
    def described_for_prompts(processor: Any, images: Sequence[EncoderOutput]) -> dict[str, Any]:
        return {"num_crops": [int(image.grid_thw[0, 0]) - 1 for image in images]}

    @staticmethod
    def tokenize(processor: Any, prompts: list[str], options: dict[str, Any]) -> dict[str, Any]:
        """A tile's tokens attend both ways, and the model finds them by their type."""
        data = dict(processor.tokenizer(prompts, **options))
        is_image = data["input_ids"] == processor.tokenizer.image_token_id
        return data | {"token_type_ids": is_image.long()}


RECORDS = (
    ModelType(
        "gemma3",
        Gemma3Adapter,
        Parts(partial(TableStem, prefix=TOWER), block_names(TOWER), PoolingProjector),
        Processors("Gemma3Processor", "Gemma3ImageProcessor", defaults_for="gemma3"),
        transformers_tower="SiglipVisionModel",
        architecture="Gemma3ForConditionalGeneration",
        config_path=(),
        holder="Gemma3Model",
        held_modules=("vision_tower", "multi_modal_projector"),
        served_by=("vllm",),
    ),
)
