"""The named candidates for each stage of a block, where each applies, and the defaults."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import mlp_up, norm, pixels, positions, qkv, residual, rope
from .attention import WIDEST_NARROW_HEAD, AttentionTiling, attention_applies, bind_attention
from .flash_attention_3 import bind_flash_attention_3, flash_attention_3_applies
from .matmul import Linear, MatmulTiling, matmul_applies
from .segments import Attend, Segments
from .target import Target
from .torch_attention import bind_attention_reference, bind_torch_attention

Choice = Mapping[str, str]  # a candidate's name for each stage
BindAttention = Callable[[Segments, int, torch.dtype], Attend]
MlpUp = Callable[[Tensor, Sequence[Linear], str, Tensor], None]
ToResidual = Callable[[Tensor, Linear, Tensor, Tensor], Tensor | None]


class Candidate(NamedTuple):
    run: Callable[..., Any]
    applies: Callable[[Target], bool]


@dataclass(frozen=True, eq=False)
class Kernels:
    """The kernels that one graph, or one eager run, uses."""

    name: str  # "triton" or "torch"
    choice: Choice
    write_pixels: Callable[[Tensor, Tensor, Tensor], None]
    add_positions: Callable[[Tensor, Tensor, Tensor, int], None]
    add_norm: Callable[[Tensor, Tensor | None, Tensor, Tensor | None, float, Tensor], None]
    rope: Callable[..., None]
    head_up: MlpUp
    qkv: Callable[[Tensor, Sequence[Linear], Tensor | None, Tensor | None, Tensor], None]
    frame_attention: BindAttention
    window_attention: BindAttention
    proj: ToResidual
    mlp_up: MlpUp
    mlp_down: ToResidual


REFERENCE = Kernels(
    name="torch",
    choice={},
    write_pixels=pixels.write_pixels_reference,
    add_positions=positions.add_positions_reference,
    add_norm=norm.add_norm_reference,
    rope=rope.rope_reference,
    head_up=mlp_up.mlp_up_reference,
    qkv=qkv.qkv_reference,
    frame_attention=bind_attention_reference,
    window_attention=bind_attention_reference,
    proj=residual.residual_reference,
    mlp_up=mlp_up.mlp_up_reference,
    mlp_down=residual.residual_reference,
)

MATMUL_TILINGS = (
    MatmulTiling(64, 64, 64, 4, 4),
    MatmulTiling(64, 128, 64, 4, 3),
    MatmulTiling(128, 128, 64, 8, 3),
    MatmulTiling(64, 64, 64, 4, 6, tma=1),
    MatmulTiling(128, 128, 64, 4, 3, tma=1),
    MatmulTiling(128, 256, 64, 8, 3, tma=1),
)
SHORT = AttentionTiling(64, 64, 4, 2)  # windows, and graphs too small to fill a GPU with LONG
LONG = AttentionTiling(128, 64, 8, 3, 128)  # 128 registers fit two programs per multiprocessor
TWO_WARPS = AttentionTiling(32, 64, 2, 2)  # replaces SHORT where more warps can race
WIDE_HEADS = AttentionTiling(64, 32, 8, 2)  # replaces SHORT where that would spill
NO_TENSOR_CORES = AttentionTiling(32, 32, 4, 2)  # without them, larger tiles run out of registers

LONGEST_SHORT_FRAME = 1024  # rows
# From this many rows, FA3's published times beat an estimate from our loop's instruction count.
SHORTEST_FA3_FRAME = 4096
FEWEST_ROWS_TO_PAD = 1024  # below this, copying the weight takes about as long as the matmul


def _matmul_candidates(
    reference: Callable[..., Any], cublas: Callable[..., Any], fused: Callable[..., Any]
) -> dict[str, Candidate]:
    return {
        "torch": Candidate(reference, lambda target: not target.uses_triton),
        "cublas": Candidate(cublas, lambda target: target.uses_triton),
        **{
            f"fused-{tiling}": Candidate(partial(fused, tiling), partial(matmul_applies, tiling))
            for tiling in MATMUL_TILINGS
        },
    }


def _for_down_matrix(name: str, candidate: Candidate) -> Candidate:
    """The tensor memory accelerator reads only rows that are aligned to 16 bytes."""
    if not name.endswith("-tma"):
        return candidate
    return Candidate(candidate.run, lambda t: candidate.applies(t) and not t.unpadded_mlp)


def _spills(tiling: AttentionTiling, target: Target) -> bool:
    """Only Hopper's and Blackwell's data-centre matmuls read their operands from shared memory."""
    if target.head_dim <= WIDEST_NARROW_HEAD or tiling in (LONG, WIDE_HEADS):
        return False
    return tiling != SHORT or not target.is_at_least(90) or target.is_at_least(120)


def _attention_candidates(loop: str, *tilings: AttentionTiling) -> dict[str, Candidate]:
    def applies(tiling: AttentionTiling, target: Target) -> bool:
        suits = target.has_tensor_cores == (tiling != NO_TENSOR_CORES)
        if tiling == TWO_WARPS:
            suits = target.can_race(SHORT.num_warps)
        elif tiling == WIDE_HEADS:
            suits &= _spills(SHORT, target)
        suits &= not _spills(tiling, target)
        return (suits or target.gpu is None) and attention_applies(loop, tiling, target)

    return {
        f"{loop}-{tiling}": Candidate(
            partial(bind_attention, loop, tiling), partial(applies, tiling)
        )
        for tiling in tilings
    }


_TO_RESIDUAL = _matmul_candidates(
    residual.residual_reference, residual.residual_reference, residual.residual_fused
)
_TORCH_ATTENTION = Candidate(bind_torch_attention, lambda target: True)

CANDIDATES: dict[str, dict[str, Candidate]] = {
    "qkv": _matmul_candidates(qkv.qkv_reference, qkv.qkv_cublas, qkv.qkv_fused),
    "frame_attention": {
        "torch": _TORCH_ATTENTION,
        **_attention_candidates("last-tile", NO_TENSOR_CORES, TWO_WARPS, WIDE_HEADS, SHORT, LONG),
        **_attention_candidates("fixed-max", SHORT, LONG),
        "flash-attention-3": Candidate(bind_flash_attention_3, flash_attention_3_applies),
    },
    "window_attention": {
        "torch": _TORCH_ATTENTION,
        **_attention_candidates("last-tile", NO_TENSOR_CORES, TWO_WARPS, SHORT),
        **_attention_candidates("one-tile", SHORT),
    },
    "proj": _TO_RESIDUAL,
    "mlp_up": {
        **_matmul_candidates(mlp_up.mlp_up_reference, mlp_up.mlp_up_cublas, mlp_up.mlp_up_fused),
        "cublas-padded": Candidate(
            mlp_up.mlp_up_padded, lambda target: target.unpadded_mlp and target.uses_triton
        ),
    },
    "mlp_down": {
        **{name: _for_down_matrix(name, candidate) for name, candidate in _TO_RESIDUAL.items()},
        "cublas-padded": Candidate(
            residual.residual_padded,
            lambda target: target.unpadded_mlp and (target.uses_triton or target.gpu is not None),
        ),
    },
}
ATTENTION_STAGES = ("frame_attention", "window_attention")


def stages_of(target: Target) -> list[str]:
    return [stage for stage in CANDIDATES if target.window_rows or stage != "window_attention"]


def applicable(stage: str, target: Target) -> list[str]:
    return [name for name, candidate in CANDIDATES[stage].items() if candidate.applies(target)]


def defaults(stage: str, target: Target, rows: int) -> list[str]:
    """The candidates to use without tuning, best first. Each is a fallback for the one before."""

    def first_that_applies(*names: str) -> str:
        return next(name for name in names if CANDIDATES[stage][name].applies(target))

    is_on_gpu = target.gpu is not None
    if stage not in ATTENTION_STAGES:
        is_half = target.dtype != torch.float32  # 3,420 fp32 values are a multiple of 16 bytes
        pads = stage.startswith("mlp") and is_on_gpu and is_half and rows >= FEWEST_ROWS_TO_PAD
        return [first_that_applies(*["cublas-padded"] * pads, "cublas", "torch")]
    is_long = stage == "frame_attention" and is_on_gpu and rows > LONGEST_SHORT_FRAME
    tilings = [LONG] if is_long else [SHORT, TWO_WARPS]
    if stage == "frame_attention":
        tilings.append(WIDE_HEADS)
    if target.dtype == torch.float32:  # in fp16, torch's attention uses even a T4's tensor cores
        tilings.append(NO_TENSOR_CORES)
    names = [first_that_applies(*(f"last-tile-{tiling}" for tiling in tilings), "torch")]
    if is_long and rows >= SHORTEST_FA3_FRAME and flash_attention_3_applies(target):
        names.insert(0, "flash-attention-3")
    return names


def kernels_for(target: Target, choice: Choice) -> Kernels:
    stages: dict[str, Any] = {stage: CANDIDATES[stage][name].run for stage, name in choice.items()}
    if not target.uses_triton:
        return replace(REFERENCE, choice=choice, **stages)
    return replace(
        REFERENCE,
        name="triton",
        choice=choice,
        write_pixels=pixels.write_pixels,
        add_positions=positions.add_positions,
        add_norm=norm.add_norm,
        rope=rope.rope,
        head_up=mlp_up.mlp_up_cublas,
        **stages,
    )
