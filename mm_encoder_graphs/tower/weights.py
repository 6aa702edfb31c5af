"""The tensors that a tower reads, in the checkpoint's shapes. They may be borrowed from a model.

Nothing derived from them is cached, so a graph sees every in-place edit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.matmul import Linear
from .spec import TowerSpec

Shape = tuple[int, ...]
PATCH_EMBED = "patch_embed.proj.weight"


class WeightNames(NamedTuple):
    """Layer names that differ between checkpoints, relative to a block, a merger or the tower."""

    mlp_up: tuple[str, ...]  # gate and up, in a gated MLP
    mlp_down: str
    qkv: tuple[str, ...] = ("attn.qkv",)  # one layer, or three
    merger_norm: str = "ln_q"
    merger_up: str = "mlp.0"
    merger_down: str = "mlp.2"
    deepstack: str = "deepstack_merger_list"


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # None makes it an RMSNorm


class Block(NamedTuple):
    norm1: Norm
    qkv: tuple[Linear, ...]
    proj: Linear
    norm2: Norm
    mlp_up: tuple[Linear, ...]
    mlp_down: Linear


class Merger(NamedTuple):
    norm: Norm
    up: Linear
    down: Linear


@dataclass(frozen=True, eq=False)
class Weights:
    names: WeightNames
    named: dict[str, Tensor]  # the same memory as below, by checkpoint name and without padding
    embed: Tensor  # [width, C, T, P, P]
    embed_bias: Tensor | None
    position_table: Tensor | None  # [side², width]
    blocks: list[Block]
    merger: Merger
    deepstack: list[Merger]
    rope_frequencies: Tensor | None = None  # [head dim / 4]; None computes them from the spec


def allocate_weights(
    spec: TowerSpec,
    names: WeightNames,
    device: torch.device,
    dtype: torch.dtype,
    padded: bool = True,
) -> Weights:
    """Allocate zeros. The MLP is padded: cuBLAS's fastest kernels need multiples of 16 bytes."""

    def zeros(name: str, shape: Shape, padded_shape: Shape) -> Tensor:
        return torch.zeros(padded_shape if padded else shape, device=device, dtype=dtype)

    return _assemble(spec, names, zeros)


def borrow_weights(
    spec: TowerSpec,
    names: WeightNames,
    tensors: Mapping[str, Tensor],
    rope_frequencies: Tensor | None = None,
) -> Weights:
    """Wrap `tensors`, shaped as in `weight_shapes`. All but PATCH_EMBED must be contiguous."""
    weights = _assemble(spec, names, lambda name, shape, padded_shape: tensors[name].detach())
    return replace(weights, rope_frequencies=rope_frequencies)


def weight_shapes(spec: TowerSpec, names: WeightNames) -> dict[str, Shape]:
    weights = allocate_weights(spec, names, torch.device("meta"), torch.float32)
    return {name: tuple(tensor.shape) for name, tensor in weights.named.items()}


def _assemble(
    spec: TowerSpec, names: WeightNames, find: Callable[[str, Shape, Shape], Tensor]
) -> Weights:
    named: dict[str, Tensor] = {}
    width, token_width = spec.width, spec.width * spec.patches_per_token

    def tensor(name: str, shape: Shape, padded_shape: Shape | None = None) -> Tensor:
        found = find(name, shape, padded_shape or shape)
        named[name] = found[tuple(map(slice, shape))]
        return found

    def linear(name: str, shape: Shape, padded_shape: Shape | None = None) -> Linear:
        weight = tensor(f"{name}.weight", shape, padded_shape)
        return Linear(weight, tensor(f"{name}.bias", shape[:1], (len(weight),)))

    def norm(name: str, size: int) -> Norm:
        weight = tensor(f"{name}.weight", (size,))
        return Norm(weight, tensor(f"{name}.bias", (size,)) if spec.norm == "layer" else None)

    def block(prefix: str) -> Block:
        mlp, padded_mlp, qkv = spec.mlp_width, spec.padded_mlp_width, 3 * width // len(names.qkv)
        return Block(
            norm(f"{prefix}.norm1", width),
            tuple(linear(f"{prefix}.{name}", (qkv, width)) for name in names.qkv),
            linear(f"{prefix}.attn.proj", (width, width)),
            norm(f"{prefix}.norm2", width),
            tuple(
                linear(f"{prefix}.{up}", (mlp, width), (padded_mlp, width)) for up in names.mlp_up
            ),
            linear(f"{prefix}.{names.mlp_down}", (width, mlp), (width, padded_mlp)),
        )

    def merger(prefix: str, norm_size: int) -> Merger:
        return Merger(
            norm(f"{prefix}.{names.merger_norm}", norm_size),
            linear(f"{prefix}.{names.merger_up}", (token_width, token_width)),
            linear(f"{prefix}.{names.merger_down}", (spec.out_width, token_width)),
        )

    levels = range(len(spec.deepstack_blocks))
    return Weights(
        names,
        named,
        tensor(PATCH_EMBED, (width, *spec.patch_shape)),
        tensor("patch_embed.proj.bias", (width,)) if spec.embed_bias else None,
        tensor("pos_embed.weight", (spec.position_side**2, width)) if spec.position_side else None,
        [block(f"blocks.{index}") for index in range(spec.depth)],
        merger("merger", width),
        [merger(f"{names.deepstack}.{level}", token_width) for level in levels],
    )
