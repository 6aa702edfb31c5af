"""The best that transformers' own modules can do: one graph for each exact shape.

Positions and offsets are computed before the capture, attention is torch's FlashAttention-2 or
FlashAttention-3, and the patch convolution is a matmul. Nothing is padded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, vision_utils

from ..capture.recorders import Recorder, Run
from ..kernels.flash_attention_3 import find_flash_attention_3
from ..kernels.segments import Segments
from ..kernels.torch_attention import attention_reference, cuda_attention
from ..tower.spec import Grid, TowerSpec

# transformers takes its packed path for any attention whose name contains "flash".
ATTENTION_NAME = "mm_encoder_graphs_flash"


class MatmulPatchEmbed(nn.Module):
    """The 3-D convolution, whose kernel covers a whole patch, as the matmul that it is."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.proj = convolution

    def forward(self, pixels: Tensor) -> Tensor:
        weight = self.proj.weight
        return F.linear(pixels.to(weight.dtype), weight.flatten(1), self.proj.bias)


def without_convolution(tower: Any) -> Any:
    tower.patch_embed = MatmulPatchEmbed(tower.patch_embed.proj)
    return tower


@torch.library.custom_op("mm_encoder_graphs::baseline_attention", mutates_args=())
def baseline_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, fa3: bool
) -> Tensor:
    """Attention as one operator, so that the tape and `torch.compile` see it as on a GPU."""
    if fa3:
        flash_attention_3 = find_flash_attention_3()
        assert flash_attention_3 is not None
        return flash_attention_3(q, k, v, Segments(offsets, longest), None).contiguous()
    if q.is_cuda:
        return cuda_attention(q, k, v, Segments(offsets, longest)).contiguous()
    if offsets.dtype != torch.int32 or offsets.diff().max() > longest:
        raise ValueError("FlashAttention needs int32 offsets, and a bound on every segment")
    out = q.new_empty(q.shape)
    attention_reference(torch.stack((q, k, v), dim=1), offsets, out)
    return out


baseline_attention.register_fake(lambda q, k, v, offsets, longest, fa3: q.new_empty(q.shape))


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> tuple[Tensor, None]:
    """transformers' attention hook: [1, heads, rows, head dim] to [1, rows, heads, head dim]."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    offsets, longest = given["cu_seq_lens_q"], given["max_length_q"]
    return baseline_attention(q, k, v, offsets, longest, module.uses_fa3)[None], None


def tower_outputs(result: Any) -> list[Tensor]:
    return [result.pooler_output, *(result.get("deepstack_features") or ())]


def precomputed_inputs(tower: Any, spec: TowerSpec, grids: Sequence[Grid]) -> dict[str, Any]:
    """The inputs that the tower would otherwise compute from the grid, with host reads."""
    grid_thw = torch.tensor(grids, device="cpu")
    frames = vision_utils.get_vision_cu_seqlens(grid_thw)
    inputs = {
        "grid_thw": grid_thw,
        "position_ids": vision_utils.get_vision_position_ids(grid_thw, spec.merge),
        "cu_seqlens": frames,
        "max_seqlen": int(frames.diff().max()),
    }
    if spec.window:
        order, windows = vision_utils.get_vision_window_index(
            grid_thw, spec.merge, tower.window_size, spec.patch
        )
        longest = int(windows.diff().max())
        inputs.update(window_index=order, cu_window_seqlens=windows, max_window_seqlen=longest)
    if spec.position_side:
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid_thw,
            spec.position_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=spec.merge,
        )
        inputs.update(interp_indices=indices, interp_weights=weights)
    return {name: x.to(tower.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}


class _Recording(NamedTuple):
    replay: Run
    pixels: Tensor
    out: Tensor
    run: Run  # holds the weights and inputs, which a graph points at but does not keep alive


class GraphBaseline:
    """Takes over `tower`. Graphs stay until the recorder is released, all together."""

    def __init__(
        self, tower: Any, spec: TowerSpec, recorder: Recorder, compiled: bool, fa3: bool = False
    ) -> None:
        AttentionInterface.register(ATTENTION_NAME, _attend)
        # `set_attn_implementation` would look for the flash-attn package.
        tower.config._attn_implementation = ATTENTION_NAME
        without_convolution(tower)
        for block in tower.blocks:
            block.attn.uses_fa3 = fa3
            # The blocks share their code, so each shape compiles one block, not the whole depth.
            if compiled:
                block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)
        self._tower, self._spec, self._recorder = tower, spec, recorder
        self._recordings: dict[tuple[Grid, ...], _Recording] = {}

    def for_shape(self, grids: tuple[Grid, ...]) -> Callable[[Tensor], Sequence[Tensor]]:
        """A function from patches to results. The caller owns the results, as with our encoder."""
        if grids not in self._recordings:
            self._recordings[grids] = self._record(grids)
        recording = self._recordings[grids]

        def encode(pixels: Tensor) -> Sequence[Tensor]:
            recording.pixels.copy_(pixels)
            recording.replay()
            return recording.out.clone().unbind()

        return encode

    def _record(self, grids: tuple[Grid, ...]) -> _Recording:
        tower, spec, tokens = self._tower, self._spec, sum(map(self._spec.tokens, grids))
        like = {"device": tower.device, "dtype": tower.dtype}
        pixels = torch.zeros(tokens * spec.patches_per_token, spec.patch_features, **like)
        out = torch.empty(spec.outputs, tokens, spec.out_width, **like)
        inputs = precomputed_inputs(tower, spec, grids)

        def run() -> None:
            torch.stack(tower_outputs(tower(pixels, **inputs)), out=out)

        # By default `torch.compile` gives up at its ninth shape.
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=256):
            return _Recording(self._recorder.record(run), pixels, out, run)
