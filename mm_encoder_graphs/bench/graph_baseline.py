"""The best that transformers' own modules can do: one graph for each exact shape.

Positions and offsets are computed before the capture, attention is torch's FlashAttention-2 or
FlashAttention-3, and the patch convolution is a matmul. Nothing is padded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, GradientCheckpointingLayer, vision_utils

from ..adapters.base import Adapter
from ..engine.recorders import CudaRecorder, Replay
from ..engine.tape import TapeRecorder
from ..kernels.flash_attention_3 import find_flash_attention_3
from ..kernels.segments import Segments
from ..kernels.torch_attention import attention_reference, cuda_attention
from ..tower.spec import Grid, TowerSpec
from .reference import has_bucketed_positions, pixel_shape, tower_outputs


class MatmulConvolution(nn.Module):
    """A convolution whose kernel covers a whole patch, as the matmul that it is."""

    def __init__(self, convolution: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

    def forward(self, pixels: Tensor) -> Tensor:
        patches, kernel = pixels.to(self.weight.dtype), self.weight.shape[2:]
        for axis, side in enumerate(kernel, start=2):
            patches = patches.unfold(axis, side, side)
        positions = patches.shape[2 : 2 + len(kernel)]
        rows = patches.movedim(1, 1 + len(kernel)).reshape(-1, self.weight[0].numel())
        out = F.linear(rows, self.weight.flatten(1), self.bias)
        return out.view(len(pixels), *positions, -1).movedim(-1, 1)


def convolution_of(tower: nn.Module) -> tuple[str, nn.Conv2d | nn.Conv3d]:
    """The convolution that embeds the tower's patches, and that module's name."""
    return next((n, x) for n, x in tower.named_modules() if isinstance(x, nn.Conv2d | nn.Conv3d))


def without_convolution(tower: Any) -> Any:
    name, convolution = convolution_of(tower)
    tower.set_submodule(name, MatmulConvolution(convolution))
    return tower


@cache
def _even_offsets(rows: int, length: int, device: torch.device) -> Tensor:
    """Cached, so that the run before a capture makes them, and the graph only reads them."""
    return torch.arange(0, rows + 1, length, dtype=torch.int32, device=device)


@torch.library.custom_op("mm_encoder_graphs::baseline_attention", mutates_args=())
def baseline_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor | None, longest: int, fa3: bool
) -> Tensor:
    """Attention as one operator, so that the tape and `torch.compile` see it as on a GPU.

    Without `offsets`, every segment has `longest` rows.
    """
    offsets = _even_offsets(len(q), longest, q.device) if offsets is None else offsets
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
    fa3: bool, module: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **given: Any
) -> tuple[Tensor, None]:
    """transformers' attention hook: [n, heads, rows, head dim] to [n, rows, heads, head dim]."""
    batch, _, rows, _ = q.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    offsets, longest = given.get("cu_seq_lens_q"), given.get("max_length_q", rows)
    return baseline_attention(q, k, v, offsets, longest, fa3).unflatten(0, (batch, rows)), None


class _FixedPositions(nn.Module):
    """A tile's embeddings, with the positions that transformers finds for it computed once."""

    def __init__(self, embeddings: Any, run_on_a_tile: Callable[[], object]) -> None:
        super().__init__()
        self.patch_embedding, found = embeddings.patch_embedding, list[Tensor]()
        with embeddings.position_embedding.register_forward_hook(
            lambda module, ids, positions: found.append(positions)
        ):
            run_on_a_tile()
        (self.positions,) = found

    def forward(self, pixel_values: Tensor, **unused: Any) -> Tensor:
        return self.patch_embedding(pixel_values).flatten(2).mT + self.positions


def _precompute_for_tiles(tower: Any, adapter: Adapter) -> Callable[[Tensor], dict[str, Any]]:
    """Fix the tower's positions, which all tiles share. Returns a function like the one below."""
    visual, spec = tower.tower, adapter.spec
    if not has_bucketed_positions(visual):
        return lambda grid: {}
    shape = pixel_shape(adapter, [spec.smallest_frame])
    tile = torch.zeros(shape, device=tower.device, dtype=torch.float32)
    visual.embeddings = _FixedPositions(visual.embeddings, lambda: visual(tile))
    tower.pixel_dtype = tower.dtype  # only the positions needed fp32 pixels
    # Idefics3 would make this mask on the host.
    ones = partial(torch.ones, dtype=torch.bool, device=tower.device)
    return lambda grid: {"patch_attention_mask": ones(int(grid[:, 0].sum()), spec.tile, spec.tile)}


def precomputed_inputs(tower: Any, spec: TowerSpec, grid_thw: Tensor) -> dict[str, Any]:
    """The inputs that the tower would otherwise compute from the grid, with host reads."""
    frames = vision_utils.get_vision_cu_seqlens(grid_thw)
    merge = 1 if spec.raster_patches else spec.merge
    inputs = {
        "position_ids": vision_utils.get_vision_position_ids(grid_thw, merge),
        "cu_seqlens": frames,
        "max_seqlen": int(frames.diff().max()),
    }
    if spec.window:
        order, windows = vision_utils.get_vision_window_index(
            grid_thw, spec.merge, tower.window_size, spec.patch
        )
        longest = int(windows.diff().max())
        inputs.update(window_index=order, cu_window_seqlens=windows, max_window_seqlen=longest)
    if sampler := next((x for x in tower.modules() if hasattr(x, "interpolation_mode")), None):
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid_thw,
            spec.position_side,
            mode=sampler.interpolation_mode,
            align_corners=sampler.interpolation_align_corners,
            spatial_merge_size=merge,
        )
        inputs.update(interp_indices=indices, interp_weights=weights)
    elif spec.position_side:  # the tower samples its table itself, by each frame's size
        inputs["grid_thw"] = grid_thw.repeat_interleave(grid_thw[:, 0], 0)
    return {name: x.to(tower.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}


class _HostGrids(tuple[Grid, ...]):
    """Grids for a head that reads them on the host. The tape would refuse that of a tensor."""

    def prod(self, dim: int) -> np.ndarray:
        return np.array(self).prod(dim)


class _Recording(NamedTuple):
    replay: Replay
    pixels: Tensor
    out: Tensor
    run: Replay  # holds the weights and inputs, which a graph points at but does not keep alive

    def encode(self, pixels: Tensor) -> Sequence[Tensor]:
        self.pixels.copy_(pixels)
        self.replay()
        return self.out.clone().unbind()


class GraphBaseline:
    """Takes over `tower`. On a CPU, the tape stands in for CUDA graphs."""

    def __init__(self, tower: Any, adapter: Adapter, compiled: bool, fa3: bool = False) -> None:
        self._tower, self._spec = without_convolution(tower), (spec := adapter.spec)
        self._inputs_for = (
            _precompute_for_tiles(tower, adapter)
            if spec.tile
            else partial(precomputed_inputs, tower, spec)
        )
        # transformers takes its packed path for any attention whose name contains "flash".
        attention = f"mm_encoder_graphs_flash_{3 if fa3 else 2}"
        AttentionInterface.register(attention, partial(_attend, fa3))
        for module in tower.modules():
            # `set_attn_implementation` would look for the flash-attn package.
            if hasattr(module, "config"):
                module.config._attn_implementation = attention
            # The blocks share their code, so each shape compiles one block, not the whole depth.
            if compiled and isinstance(module, GradientCheckpointingLayer):
                module.forward = torch.compile(module.forward, fullgraph=True, dynamic=False)
        self._record: Callable[[Replay], Replay]
        if tower.device.type == "cuda":
            self._record = CudaRecorder(tower.device).record
        else:  # the tape cannot see compiled kernels
            self._record = _run_unrecorded if compiled else TapeRecorder().record
        self._recordings: dict[object, _Recording] = {}

    def for_shape(
        self, shape: tuple[int, ...], grids: tuple[Grid, ...]
    ) -> Callable[[Tensor], Sequence[Tensor]]:
        """A function from pixels to results. The caller owns the results, as with our encoder."""
        if (shape, grids) not in self._recordings:
            self._recordings[shape, grids] = self._recording(shape, grids)
        return self._recordings[shape, grids].encode

    def _recording(self, shape: tuple[int, ...], grids: tuple[Grid, ...]) -> _Recording:
        tower, spec, grid_thw = self._tower, self._spec, torch.tensor(grids, device="cpu")
        pixels = torch.zeros(shape, device=tower.device, dtype=tower.dtype)
        out = pixels.new_empty(spec.outputs, sum(map(spec.tokens, grids)), spec.out_width)
        inputs = self._inputs_for(grid_thw)
        given_grids = _HostGrids(grids) if spec.raster_patches else grid_thw

        def run() -> None:
            torch.stack(tower_outputs(tower(pixels, given_grids, **inputs)), out=out)

        # By default `torch.compile` gives up at its ninth shape.
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=256):
            return _Recording(self._record(run), pixels, out, run)


def _run_unrecorded(run: Replay) -> Replay:
    run()
    return run
