"""What the three Qwen families share: the merger, and their processors."""

from __future__ import annotations

import re
from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..tower.layers import HeadMlp, Run, Scratch
from ..tower.spec import TowerSpec
from ..tower.weights import BlockNames, WeightSource
from .base import VideoCaps
from .records import Processors
from .rotary import EDGES, AreaAdapter, shared_fields

BOTH_STACKS = ("vllm", "sglang")
IN_THINKER = ("thinker_config", "vision_config")
CLIP_SIZED_PROCESSOR = "Qwen3VLVideoProcessor"  # its `size` bounds a whole clip, not a frame
_CLASSES = {
    "image": ("Qwen2VLImageProcessor",),
    "video": ("Qwen2VLVideoProcessor", CLIP_SIZED_PROCESSOR),
}
_ANY_CLASS = re.compile(r"Qwen[\d_]+(VL|Omni)?(Moe)?(Image|Video)Processor(Fast|Pil)?")
_FRAME_TOKENS = 768
_IMAGE_PIXELS = 12_845_056  # the published limit of Qwen2-VL and Qwen2.5-VL
_BUDGET_FRACTION = 0.9  # of `max_video_tokens`

block_names = partial(BlockNames, "blocks", "norm1", ("attn.qkv",), "attn.proj", "norm2")
processors = partial(Processors, image_class=_CLASSES["image"][0], video_class=_CLASSES["video"][0])


class MergerNames(NamedTuple):
    norm: str = "ln_q"
    up: str = "mlp.0"
    down: str = "mlp.2"


class Merger:
    """A norm, then an MLP on each token's patches side by side."""

    def __init__(
        self,
        source: WeightSource,
        names: MergerNames,
        prefix: str = "merger",
        norms_tokens: bool = False,
    ) -> None:
        spec = source.spec
        token_width = spec.width * spec.merge**2
        norm_size = token_width if norms_tokens else spec.width
        self._norm = source.norm(f"{prefix}.{names.norm}", norm_size)
        up, down = f"{prefix}.{names.up}", f"{prefix}.{names.down}"
        self._mlp = HeadMlp(source, [up], down, token_width)

    def __call__(self, run: Run, out: Tensor) -> None:
        self._mlp(run, self._in_callers_order(run, run.norm(self._norm).view(len(out), -1)), out)

    def _in_callers_order(self, run: Run, tokens: Tensor) -> Tensor:
        return tokens

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        return scratch.residual[:rows].clone()


class QwenAdapter(AreaAdapter):
    name_starts = ("patch_embed.", "pos_embed.", "blocks.", "merger", "deepstack_merger_list.")

    def _read_spec(self, config: Any) -> TowerSpec:
        return TowerSpec(**shared_fields(config), **self._spec_fields(config))

    @abstractmethod
    def _spec_fields(self, config: Any) -> dict[str, Any]:
        """The fields of `TowerSpec` that this family's config spells in its own way."""

    def processor_classes(self, kind: str) -> tuple[str, ...]:
        return _CLASSES[kind]

    def processor_name(self, kind: str, named: str) -> str:
        if named in _CLASSES[kind] or not _ANY_CLASS.fullmatch(named):
            return named
        if named == _CLASSES["image"][0]:  # transformers derives a video class from this name alone
            return _CLASSES["video"][0]
        # The image processor has had several names, such as Qwen2_5_VLImageProcessor and ...Fast.
        return _CLASSES[kind][0] if kind == "image" else str(self.record.processors.video_class)

    def build_processor(self, kind: str, processor_class: Any, settings: dict[str, Any]) -> Any:
        if kind == "video" and (forced := self.record.processors.video_size):
            settings = {key: settings[key] for key in settings.keys() - EDGES.keys()}
            settings["size"] = forced
        return super().build_processor(kind, processor_class, settings)

    @staticmethod
    def sizes_clips(processor: Any) -> bool:
        return type(processor).__name__ == CLIP_SIZED_PROCESSOR

    def video_caps(self, video_processor: Any, image_processor: Any) -> VideoCaps:
        """The bounds of `qwen_vl_utils`, unless the checkpoint has chosen its own."""
        if (
            self.record.processors.video_size
            or self.sizes_clips(video_processor)
            or getattr(video_processor, "cap_pixels_per_frame", False) is not None
        ):
            return VideoCaps()
        tokens = int((video_processor.max_video_tokens or 0) * _BUDGET_FRACTION)
        # transformers copies the limit for images into the settings for videos, which is no choice.
        for_images = _IMAGE_PIXELS, image_processor and image_processor.size.longest_edge
        if video_processor.size.longest_edge not in for_images:
            return VideoCaps(None, tokens)
        return VideoCaps(_FRAME_TOKENS * (self.spec.patch * self.spec.merge) ** 2, tokens)
