"""The tower's one forward pass, which eager and recorded runs share."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.registry import Kernels
from ..kernels.segments import Attend
from ..kernels.target import Gpu, Target
from .layout import Layout
from .spec import TowerSpec
from .weights import Block, Merger, Norm, Weights

NORM_EPS = 1e-6


class Scratch(NamedTuple):
    """All the large activations, given to the tower so that its memory is known in advance."""

    residual: Tensor  # [rows, width], like the next two
    normed: Tensor
    branch: Tensor
    wide: Tensor  # flat; holds QKV, then the MLP's hidden state

    def wide_as(self, *shape: int) -> Tensor:
        return self.wide[: math.prod(shape)].view(shape)


def target_for(
    spec: TowerSpec, device: torch.device, dtype: torch.dtype, uses_triton: bool
) -> Target:
    """The target for weights that we allocate, which are padded and aligned."""
    return Target(Gpu.of(device), dtype, uses_triton, spec.width, spec.head_dim, spec.window_rows)


class Tower:
    def __init__(self, spec: TowerSpec, weights: Weights) -> None:
        self.spec, self.weights = spec, weights
        self.device, self.dtype = weights.embed.device, weights.embed.dtype
        if (frequencies := weights.rope_frequencies) is None:
            half = spec.head_dim // 2
            exponents = torch.arange(0, half, 2, dtype=torch.float32, device="cpu") / half
            frequencies = (1.0 / spec.rope_theta**exponents).to(self.device)
        self._frequencies = frequencies
        corners = [divmod(index, spec.merge) for index in range(spec.patches_per_token)]
        self._patch_in_token = torch.tensor(corners, dtype=torch.float32, device=self.device)

    def target(self, uses_triton: bool) -> Target:
        spec, weights = self.spec, self.weights
        return replace(
            target_for(spec, self.device, self.dtype, uses_triton),
            unpadded_mlp=weights.blocks[0].mlp_down.weight.shape[1] != spec.padded_mlp_width,
            aligned_weights=all(
                w.data_ptr() % 16 == 0 for w in weights.named.values() if w.ndim == 2
            ),
        )

    def forward(
        self, kernels: Kernels, pixels: Tensor, layout: Layout, scratch: Scratch, out: Tensor
    ) -> None:
        """Encode [rows, patch features] into `out`, which is [outputs, tokens, out width].

        The last block's output stays in `scratch.residual`, in window order.
        """
        spec, weights, rows = self.spec, self.weights, len(pixels)
        positions = torch.add(self._patch_in_token, layout.cells[:, None], alpha=spec.merge)
        angles = (positions[..., None] * self._frequencies.float()).reshape(rows, -1)
        layers = _Layers(spec, kernels, layout, scratch, angles.cos(), angles.sin())
        over_frames = over_windows = kernels.frame_attention(layout.frames, rows, self.dtype)
        if spec.window:
            over_windows = kernels.window_attention(layout.windows, rows, self.dtype)
            _reorder(self._embed(pixels, scratch.branch), layout.to_window_order, scratch.residual)
        else:
            self._embed(pixels, scratch.residual)
        if weights.position_table is not None:
            side = spec.position_side
            points = (positions * (side - 1) / layout.extents[:, None]).reshape(rows, 2)
            table = weights.position_table.view(side, side, -1)
            kernels.add_positions(scratch.residual, table, points)

        branch, level = None, 1
        for index, block in enumerate(weights.blocks):
            attend = over_windows if spec.uses_windows(index) else over_frames
            branch = layers.attention(layers.add_norm(branch, block.norm1), block, attend)
            branch = layers.mlp(layers.add_norm(branch, block.norm2), block)
            if index in spec.deepstack_blocks:
                merger = weights.deepstack[spec.deepstack_blocks.index(index)]
                layers.merge(layers.add_norm(branch, merger.norm), merger, out[level])
                branch, level = None, level + 1
        layers.merge(layers.add_norm(branch, weights.merger.norm), weights.merger, out[0])

    def _embed(self, pixels: Tensor, out: Tensor) -> Tensor:
        """The patch convolution's kernel covers a whole patch, so it is a matmul."""
        weight, bias = self.weights.embed.flatten(1).T, self.weights.embed_bias
        if bias is None:
            return torch.mm(pixels, weight, out=out)
        return torch.addmm(bias, pixels, weight, out=out)


class _Layers(NamedTuple):
    """One run's layers.

    `attention` and `mlp` return the branch that the next norm must add to the residual stream, or
    None where their last kernel has added it.
    """

    spec: TowerSpec
    kernels: Kernels
    layout: Layout
    scratch: Scratch
    cos: Tensor
    sin: Tensor

    def add_norm(self, branch: Tensor | None, norm: Norm) -> Tensor:
        shape = -1, len(norm.weight)  # a deepstack merger normalises whole tokens
        residual, normed = self.scratch.residual.view(shape), self.scratch.normed.view(shape)
        branch = None if branch is None else branch.view(shape)
        self.kernels.add_norm(residual, branch, norm.weight, norm.bias, NORM_EPS, normed)
        return self.scratch.normed

    def attention(self, x: Tensor, block: Block, attend: Attend) -> Tensor | None:
        spec, scratch = self.spec, self.scratch
        qkv = scratch.wide_as(len(x), 3, spec.heads, spec.head_dim)
        self.kernels.qkv(x, block.qkv, self.cos, self.sin, qkv)
        attend(qkv, x.view(len(x), spec.heads, spec.head_dim))
        return self.kernels.proj(x, block.proj, scratch.residual, scratch.branch)

    def mlp(self, x: Tensor, block: Block) -> Tensor | None:
        spec, scratch = self.spec, self.scratch
        hidden = scratch.wide_as(len(block.mlp_up), len(x), spec.padded_mlp_width)
        self.kernels.mlp_up(x, block.mlp_up, spec.activation, hidden)
        return self.kernels.mlp_down(hidden[0], block.mlp_down, scratch.residual, scratch.branch)

    def merge(self, x: Tensor, merger: Merger, out: Tensor) -> None:
        tokens = x.view(len(out), -1)
        if self.spec.window:
            tokens = _reorder(x, self.layout.to_caller_order, self.scratch.branch)
        hidden = self.scratch.wide_as(1, *tokens.shape)
        self.kernels.merger_up(tokens, [merger.up], "gelu", hidden)
        torch.addmm(merger.down.bias, hidden[0], merger.down.weight.T, out=out)


def _reorder(rows: Tensor, token_order: Tensor, out: Tensor) -> Tensor:
    tokens = len(token_order)
    return torch.index_select(rows.view(tokens, -1), 0, token_order, out=out.view(tokens, -1))
