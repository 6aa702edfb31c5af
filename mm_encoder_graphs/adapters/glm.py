"""What GLM-4V and GLM-OCR share: RMSNorm, SwiGLU, the head, and their processors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tower.layers import HeadMlp, Run, Scratch
from ..tower.spec import TowerSpec
from ..tower.weights import WeightSource
from . import qwen
from .base import activation_of
from .records import Processors
from .rotary import AreaAdapter, shared_fields
from .sizes import size_of

_GENERATIONS = ("Glm4v", "Glm46V")  # a checkpoint of any of the types may name either's processors

block_names = partial(qwen.block_names, ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")


def processors(classes: str, defaults_for: str, takes_videos: bool = True) -> Processors:
    return Processors(
        f"{classes}Processor",
        f"{classes}ImageProcessor",
        defaults_for,
        image_settings={"size": {"shortest_edge": 12_544, "longest_edge": 9_633_792}},
        video_class=f"{classes}VideoProcessor" if takes_videos else None,
        time_input="timestamps",
        videos_as_images=True,
        also_fits=tuple(f"{each}Processor" for each in _GENERATIONS),
    )


class ConvolutionMerger:
    def __init__(self, source: WeightSource) -> None:
        self._spec = spec = source.spec
        out = spec.out_width
        self._norm = source.norm("post_layernorm", spec.width)
        self._convolution = source.linear("downsample", (out, spec.width, spec.merge, spec.merge))
        self._proj = source.tensor("merger.proj.weight", (out, out))
        self._own_norm = source.norm(
            "merger.post_projection_norm", out, "layer", spec.head_norm_eps
        )
        self._mlp = HeadMlp(source, ("merger.gate_proj", "merger.up_proj"), "merger.down_proj", out)

    def __call__(self, run: Run, out: Tensor) -> None:
        weight, bias = self._convolution
        torch.addmm(bias, run.by_channel(run.norm(self._norm)), weight.flatten(1).T, out=out)
        run.norm_into(out, out @ self._proj.T, self._own_norm)
        self._mlp(run, torch.ops.aten.gelu_(out), out)

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        """The convolution's output. It is computed again, which spares the graphs a buffer."""
        weight, bias = self._convolution
        by_channel = scratch.branch[:rows].view(rows // self._spec.merge**2, -1)
        return F.linear(by_channel, weight.flatten(1), bias)


class GlmAdapter(AreaAdapter):
    name_starts = ("patch_embed.", "embeddings.", "blocks.", "post_", "downsample.", "merger.")

    def _tower_spec(self, config: Any, **own: Any) -> TowerSpec:
        return TowerSpec(
            **shared_fields(config),
            width=size_of(config, "hidden_size"),
            out_width=size_of(config, "out_hidden_size"),
            gated=True,
            embed_bias=True,
            norm="rms",
            norm_eps=float(config.rms_norm_eps),
            head_activation=activation_of(config),
            head_bias=False,
            **own,
        )

    def processor_classes(self, kind: str) -> tuple[str, ...]:
        return tuple(f"{each}{kind.title()}Processor" for each in _GENERATIONS)

    @staticmethod
    def sizes_clips(processor: Any) -> bool:
        return hasattr(processor, "sample_frames")

    @staticmethod
    def area_range(processor: Any, spec: TowerSpec) -> tuple[float, float]:
        frames = _times_counted(processor, spec)
        return processor.size.shortest_edge / frames, processor.size.longest_edge / frames

    @staticmethod
    def frame_size(
        processor: Any, spec: TowerSpec, empty: Tensor, area: Any, cap: bool
    ) -> Sequence[int]:
        frames = _times_counted(processor, spec)
        low, high = frames * area.shortest_edge, frames * area.longest_edge
        area = type(area)(shortest_edge=low, longest_edge=high)
        return AreaAdapter.frame_size(processor, spec, empty, area, cap)


def _times_counted(processor: Any, spec: TowerSpec) -> int:
    """The processor counts an image's pixels once for each frame of a temporal patch."""
    return 1 if GlmAdapter.sizes_clips(processor) else spec.temporal_patch
