"""What the three Qwen families share: 2-D rotary positions, the merger, and their processors."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tower.layers import Run, Scratch
from ..tower.spec import TowerSpec
from ..tower.weights import BlockNames, PatchEmbedding, WeightSource
from .base import Adapter, Processors, VideoCaps, activation_of
from .sizes import size_of

BOTH_STACKS = ("vllm", "sglang")
IN_THINKER = ("thinker_config", "vision_config")
CLIP_SIZED_PROCESSOR = "Qwen3VLVideoProcessor"  # its `size` bounds a whole clip, not a frame
_CLASSES = {
    "image": ("Qwen2VLImageProcessor",),
    "video": ("Qwen2VLVideoProcessor", CLIP_SIZED_PROCESSOR),
}
_ANY_CLASS = re.compile(r"Qwen[\d_]+(VL|Omni)?(Moe)?(Image|Video)Processor(Fast|Pil)?")
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_FRAME_TOKENS = 768
_IMAGE_PIXELS = 12_845_056  # the published limit of Qwen2-VL and Qwen2.5-VL
_BUDGET_FRACTION = 0.9  # of `max_video_tokens`

block_names = partial(BlockNames, "blocks", "norm1", ("attn.qkv",), "attn.proj", "norm2")
processors = partial(Processors, image_class=_CLASSES["image"][0], video_class=_CLASSES["video"][0])


class RotaryStem:
    def __init__(self, source: WeightSource) -> None:
        spec, half = source.spec, source.spec.head_dim // 2
        self._embed = PatchEmbedding(source, "patch_embed.proj", spec.patch_shape)
        self._frequencies = source.constant(
            "inv_freq",
            lambda: 1.0 / spec.rope_theta ** (torch.arange(0, half, 2, dtype=torch.float32) / half),
        )
        corners = [divmod(index, spec.merge) for index in range(spec.merge**2)]
        self._patch_in_token = torch.tensor(corners, dtype=torch.float32, device=source.device)

    def __call__(self, run: Run, pixels: Tensor) -> None:
        positions = torch.add(self._patch_in_token, run.layout.cells[:, None], alpha=run.spec.merge)
        run.rotate_by((positions[..., None] * self._frequencies.float()).reshape(len(pixels), -1))
        self._write_residual(run, pixels, positions)

    def _write_residual(self, run: Run, pixels: Tensor, positions: Tensor) -> None:
        """`positions` is [tokens, patches of a token, 2]: each patch's row and column."""
        self._embed(pixels, run.scratch.residual)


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
        self._up = source.linear(f"{prefix}.{names.up}", (token_width, token_width))
        self._down = source.linear(f"{prefix}.{names.down}", (spec.out_width, token_width))

    def __call__(self, run: Run, out: Tensor) -> None:
        tokens = self._in_callers_order(run, run.norm(self._norm).view(len(out), -1))
        hidden = run.scratch.wide_as(1, *tokens.shape)
        run.kernels.head_up(tokens, [self._up], "gelu", hidden)
        torch.addmm(self._down.bias, hidden[0], self._down.weight.T, out=out)

    def _in_callers_order(self, run: Run, tokens: Tensor) -> Tensor:
        return tokens

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        return scratch.residual[:rows].clone()


class QwenAdapter(Adapter):
    name_starts = ("patch_embed.", "pos_embed.", "blocks.", "merger", "deepstack_merger_list.")
    implies_its_head = True

    def _read_spec(self, config: Any) -> TowerSpec:
        activation, rope = activation_of(config), config.rope_parameters
        if rope["rope_type"] != "axial":
            raise ValueError(f"rope_type {rope['rope_type']!r} is not 'axial'")
        return TowerSpec(
            depth=size_of(config, "depth"),
            heads=size_of(config, "num_heads"),
            patch=size_of(config, "patch_size"),
            temporal_patch=size_of(config, "temporal_patch_size"),
            merge=size_of(config, "spatial_merge_size"),
            channels=size_of(config, "in_channels"),
            rope_theta=float(rope["rope_theta"]),
            activation=activation,
            **self._spec_fields(config),
        )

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

    def default_settings(self, kind: str) -> dict[str, Any]:
        return super().default_settings(kind) | self._geometry()

    def build_processor(self, kind: str, processor_class: Any, settings: dict[str, Any]) -> Any:
        if kind == "video" and (forced := self.record.processors.video_size):
            settings = {key: settings[key] for key in settings.keys() - _EDGES.keys()}
            settings["size"] = forced
        settings["size"] = _size(settings.get("size") or {}, processor_class.size)
        processor = processor_class.from_dict(settings)
        for name, value in self._geometry().items():
            if (found := getattr(processor, name)) != value:
                raise ValueError(f"{name} is {found}, but the tower's is {value}")
        for edge in _EDGES.values():
            if not isinstance(pixels := processor.size[edge], int | float) or pixels <= 0:
                raise ValueError(
                    "neither size nor min_pixels and max_pixels give a range of pixels"
                )
        return processor

    @staticmethod
    def frame_size(
        processor: Any, spec: TowerSpec, empty: Tensor, area: Any, cap: bool
    ) -> Sequence[int]:
        return processor.resize(
            empty,
            size=area,
            resample=processor.resample,
            factor=spec.patch * spec.merge,
            temporal_factor=spec.temporal_patch,
            cap_pixels_per_frame=cap or getattr(processor, "cap_pixels_per_frame", None),
        ).shape[-2:]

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

    def _geometry(self) -> dict[str, int]:
        spec = self.spec
        return {
            "patch_size": spec.patch,
            "temporal_patch_size": spec.temporal_patch,
            "merge_size": spec.merge,
        }


def _size(given: Any, default: Any) -> Any:
    """The `size` setting, as a new dict.

    Some releases of transformers write min_pixels and max_pixels into the dict that they get.
    """
    if not isinstance(given, dict):
        return given
    # Older releases saved the edges as min_pixels and max_pixels, sometimes beside the edge keys.
    legacy = {edge: given[key] for key, edge in _EDGES.items() if given.get(key) is not None}
    size = {key: value for key, value in given.items() if key not in _EDGES and value is not None}
    return (dict(default) if legacy or not size else {}) | legacy | size
