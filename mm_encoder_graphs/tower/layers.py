"""The tower's weights and its one forward pass, which eager and recorded runs share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import Kernels
from ..kernels.attention import Attend
from .layout import Layout
from .spec import TowerSpec

NORM_EPS = 1e-6


class Scratch(NamedTuple):
    """All the large activations, given to the tower so that its memory is known in advance."""

    residual: Tensor  # [rows, width], like the next two
    normed: Tensor
    branch: Tensor
    wide: Tensor  # flat; holds the QKV product, then the first MLP product

    def wide_as(self, rows: int, columns: int) -> Tensor:
        return self.wide[: rows * columns].view(rows, columns)


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight.T, out=out)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # None makes it an RMSNorm

    def __call__(self, kernels: Kernels, scratch: Scratch, add_branch: bool) -> None:
        """`normed` = norm(`residual`), after `residual` += `branch` if that is still owed."""
        residual, normed, branch = (x.view(-1, len(self.weight)) for x in scratch[:3])
        kernels.add_norm(
            residual, branch if add_branch else None, self.weight, self.bias, NORM_EPS, normed
        )


@dataclass(frozen=True)
class Block:
    norm1: Norm
    qkv: Linear
    proj: Linear
    norm2: Norm
    up: Linear  # rows [gate | up] in a gated MLP
    down: Linear


@dataclass(frozen=True)
class Merger:
    norm: Norm
    up: Linear
    down: Linear


class Tower:
    """Weights start as zeros, and are only ever written in place, since graphs point at them."""

    def __init__(self, spec: TowerSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.spec, self.device, self.dtype = spec, device, dtype
        width, token_width = spec.width, spec.width * spec.patches_per_token

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, device=device, dtype=dtype)

        def linear(inputs: int, outputs: int) -> Linear:
            return Linear(zeros(outputs, inputs), zeros(outputs))

        def norm(size: int) -> Norm:
            return Norm(zeros(size), zeros(size) if spec.norm == "layer" else None)

        def merger(norm_size: int) -> Merger:
            up, down = linear(token_width, token_width), linear(token_width, spec.out_width)
            return Merger(norm(norm_size), up, down)

        self.embed = linear(spec.patch_features, width)
        self.position_table = zeros(spec.position_side, spec.position_side, width)
        self.blocks = [
            Block(
                norm(width),
                linear(width, 3 * width),
                linear(width, width),
                norm(width),
                linear(width, spec.up_width),
                linear(spec.padded_mlp_width, width),
            )
            for _ in range(spec.depth)
        ]
        self.merger = merger(width)
        self.deepstack = [merger(token_width) for _ in spec.deepstack_blocks]

        half = spec.head_size // 2
        exponents = torch.arange(0, half, 2, dtype=torch.float32, device="cpu") / half
        self._frequencies = (1.0 / spec.rope_theta**exponents).to(device)
        corners = [divmod(index, spec.merge) for index in range(spec.patches_per_token)]
        self._patch_in_token = torch.tensor(corners, dtype=torch.float32, device=device)

    def forward(
        self, kernels: Kernels, pixels: Tensor, layout: Layout, scratch: Scratch, out: Tensor
    ) -> None:
        """Encode [rows, patch features] into `out`, which is [outputs, tokens, out width]."""
        spec, rows = self.spec, len(pixels)
        places = torch.add(self._patch_in_token, layout.cells[:, None], alpha=spec.merge)
        angles = (places[..., None] * self._frequencies).reshape(rows, -1)
        rotation = angles.cos(), angles.sin()
        over_frames = over_windows = kernels.plan_attention(layout.frames, rows, self.dtype)
        if spec.window:
            over_windows = kernels.plan_attention(layout.windows, rows, self.dtype)
            _reorder(self.embed(pixels, scratch.branch), layout.to_window_order, scratch.residual)
        else:
            self.embed(pixels, scratch.residual)
        if spec.position_side:
            points = places * (spec.position_side - 1) / layout.extents[:, None]
            kernels.add_positions(scratch.residual, self.position_table, points.reshape(rows, 2))

        # A block leaves its MLP's result in `branch`, for the next norm to add on its way.
        add_branch, level = False, 1
        for index, block in enumerate(self.blocks):
            attend = over_windows if spec.uses_windows(index) else over_frames
            block.norm1(kernels, scratch, add_branch)
            self._attention(kernels, block, attend, rotation, scratch)
            block.norm2(kernels, scratch, add_branch=True)
            self._mlp(kernels, block, scratch)
            add_branch = True
            if index in spec.deepstack_blocks:
                merger = self.deepstack[spec.deepstack_blocks.index(index)]
                merger.norm(kernels, scratch, add_branch)
                self._merge(kernels, merger, layout, scratch, out[level])
                add_branch, level = False, level + 1
        self.merger.norm(kernels, scratch, add_branch)
        self._merge(kernels, self.merger, layout, scratch, out[0])

    def _attention(
        self,
        kernels: Kernels,
        block: Block,
        attend: Attend,
        rotation: tuple[Tensor, Tensor],
        scratch: Scratch,
    ) -> None:
        rows, width = scratch.normed.shape
        qkv = block.qkv(scratch.normed, scratch.wide_as(rows, 3 * width))
        qkv = qkv.view(rows, 3, self.spec.heads, -1)
        kernels.rope(qkv, *rotation)
        attend(qkv, scratch.normed.view(rows, self.spec.heads, -1))
        block.proj(scratch.normed, scratch.branch)

    def _mlp(self, kernels: Kernels, block: Block, scratch: Scratch) -> None:
        spec = self.spec
        hidden = scratch.wide_as(len(scratch.normed), spec.up_width)
        kernels.linear_activate(
            scratch.normed, block.up.weight, block.up.bias, spec.activation, spec.gated, hidden
        )
        block.down(hidden[:, : spec.padded_mlp_width], scratch.branch)

    def _merge(
        self, kernels: Kernels, merger: Merger, layout: Layout, scratch: Scratch, out: Tensor
    ) -> None:
        tokens = scratch.normed.view(len(out), -1)
        if self.spec.window:
            tokens = _reorder(scratch.normed, layout.to_caller_order, scratch.branch)
        hidden = scratch.wide_as(*tokens.shape)
        kernels.linear_activate(tokens, merger.up.weight, merger.up.bias, "gelu", False, hidden)
        merger.down(hidden, out)


def _reorder(rows: Tensor, token_order: Tensor, out: Tensor) -> Tensor:
    tokens = len(token_order)
    return torch.index_select(rows.view(tokens, -1), 0, token_order, out=out.view(tokens, -1))
