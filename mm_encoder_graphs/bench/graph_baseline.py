"""The best that transformers' own modules can do: one graph for each exact shape.

Positions and offsets are computed before the capture, attention is torch's FlashAttention-2 or
FlashAttention-3, and the patch convolution is a matmul. Nothing is padded.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, vision_utils

from ..engine.recorders import Recorder, Replay
from ..kernels.flash_attention_3 import find_flash_attention_3
from ..kernels.segments import Segments
from ..kernels.torch_attention import attention_reference, cuda_attention
from ..tower.spec import Grid, TowerSpec
from .reference import TowerAndHead, pixel_shape

# transformers takes its packed path for any attention whose name contains "flash".
ATTENTION_NAME = "mm_encoder_graphs_flash"
MAX_TILES = 4096  # in one call; the largest workload has a few hundred


class MatmulPatchEmbed(nn.Module):
    """A convolution whose kernel covers a whole patch, as the matmul that it is."""

    def __init__(self, convolution: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

    def forward(self, pixels: Tensor) -> Tensor:
        pixels, weight = pixels.to(self.weight.dtype), self.weight.flatten(1)
        if pixels.ndim == 2:
            return F.linear(pixels, weight, self.bias)
        patch = self.weight.shape[-1]
        patches = pixels.unfold(2, patch, patch).unfold(3, patch, patch).movedim(1, 3).flatten(3)
        return F.linear(patches, weight, self.bias).movedim(3, 1)


def convolution_of(tower: Any) -> nn.Module:
    if isinstance(tower, TowerAndHead):
        return tower.tower.embeddings.patch_embedding
    return tower.patch_embed


def without_convolution(tower: Any) -> Any:
    if isinstance(tower, TowerAndHead):
        embeddings = tower.tower.embeddings
        embeddings.patch_embedding = MatmulPatchEmbed(embeddings.patch_embedding)
    else:
        tower.patch_embed = MatmulPatchEmbed(tower.patch_embed.proj)
    return tower


class _WithFixedPositions(nn.Module):
    """A tile's embeddings, with the positions that transformers finds for it computed once."""

    def __init__(self, embeddings: Any, run_on_a_tile: Callable[[], object]) -> None:
        super().__init__()
        self.patch_embedding, found = embeddings.patch_embedding, list[Tensor]()
        with embeddings.position_embedding.register_forward_hook(
            lambda *call: found.append(call[2])
        ):
            run_on_a_tile()
        (self.positions,) = found

    def forward(self, pixel_values: Tensor, **unused: Any) -> Tensor:
        return self.patch_embedding(pixel_values).flatten(2).mT + self.positions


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


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **given: Any
) -> tuple[Tensor, None]:
    """transformers' attention hook: [n, heads, rows, head dim] to [n, rows, heads, head dim]."""
    batch, _, rows, _ = q.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    offsets = (
        given["cu_seq_lens_q"] if "cu_seq_lens_q" in given else module.tile_offsets[: batch + 1]
    )
    longest = given.get("max_length_q", rows)
    out = baseline_attention(q, k, v, offsets, longest, module.uses_fa3)
    return out.unflatten(0, (batch, rows)), None


def tower_outputs(result: Any) -> list[Tensor]:
    return [result.pooler_output, *(result.get("deepstack_features") or ())]


def precomputed_inputs(tower: Any, spec: TowerSpec, grids: Sequence[Grid]) -> dict[str, Any]:
    """The inputs that the tower would otherwise compute from the grid, with host reads."""
    grid_thw = torch.tensor(grids, device="cpu")
    if spec.tile:
        if "patch_attention_mask" not in inspect.signature(tower.tower.forward).parameters:
            return {"grid_thw": grid_thw}
        shape = sum(grid[0] for grid in grids), spec.tile, spec.tile
        mask = torch.ones(shape, dtype=torch.bool, device=tower.device)
        return {"grid_thw": grid_thw, "patch_attention_mask": mask}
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
    replay: Replay
    pixels: Tensor
    out: Tensor
    run: Replay  # holds the weights and inputs, which a graph points at but does not keep alive


class GraphBaseline:
    """Takes over `tower`. Graphs stay until the recorder is released, all together."""

    def __init__(
        self, tower: Any, spec: TowerSpec, recorder: Recorder, compiled: bool, fa3: bool = False
    ) -> None:
        AttentionInterface.register(ATTENTION_NAME, _attend)
        visual = without_convolution(tower).tower if spec.tile else without_convolution(tower)
        if spec.tile:
            shape = pixel_shape(spec, [spec.smallest_frame])
            tile = torch.zeros(shape, device=tower.device, dtype=torch.float32)
            visual.embeddings = _WithFixedPositions(visual.embeddings, lambda: visual(tile))
            tower.pixel_dtype = tower.dtype  # only the positions needed fp32 pixels
        # `set_attn_implementation` would look for the flash-attn package.
        visual.config._attn_implementation = ATTENTION_NAME
        tiles = torch.arange(MAX_TILES + 1, dtype=torch.int32, device=tower.device)
        for block in visual.encoder.layers if spec.tile else visual.blocks:
            attention = block.self_attn if spec.tile else block.attn
            attention.uses_fa3, attention.tile_offsets = fa3, tiles * spec.tile**2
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
        inside = tuple(map(slice, recording.pixels.shape))

        def encode(pixels: Tensor) -> Sequence[Tensor]:
            # A tile may have a margin that fills no patch.
            recording.pixels.copy_(pixels[inside] if self._spec.tile else pixels)
            recording.replay()
            return recording.out.clone().unbind()

        return encode

    def _record(self, grids: tuple[Grid, ...]) -> _Recording:
        tower, spec, tokens = self._tower, self._spec, sum(map(self._spec.tokens, grids))
        like = {"device": tower.device, "dtype": tower.dtype}
        pixels = torch.zeros(pixel_shape(spec, grids), **like)
        out = torch.empty(spec.outputs, tokens, spec.out_width, **like)
        inputs = precomputed_inputs(tower, spec, grids)

        def run() -> None:
            torch.stack(tower_outputs(tower(pixels, **inputs)), out=out)

        # By default `torch.compile` gives up at its ninth shape.
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=256):
            return _Recording(self._recorder.record(run), pixels, out, run)
