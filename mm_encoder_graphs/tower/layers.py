"""The tower's one forward pass: a family's stem, the shared blocks, and the family's head.

Eager and recorded runs share it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..kernels.registry import Kernels
from ..kernels.segments import Attend
from ..kernels.target import Gpu, Target
from .layout import Layout
from .spec import TowerSpec
from .weights import Block, BlockNames, Norm, WeightSource


class Scratch(NamedTuple):
    """All the large activations, given to the tower so that its memory is known in advance."""

    # [rows, width], like the next two. A head reads it through `Run.norm` or `Run.residual`, since
    # it can still lack the last branch.
    residual: Tensor
    normed: Tensor
    branch: Tensor
    wide: Tensor  # flat, at least 3 × width a row; holds QKV, then the MLP's hidden state

    def wide_as(self, *shape: int) -> Tensor:
        return self.wide[: math.prod(shape)].view(shape)


class Run:
    """One forward pass: what a stem or a head works with, and the steps of a block."""

    def __init__(self, spec: TowerSpec, kernels: Kernels, layout: Layout, scratch: Scratch) -> None:
        self.spec, self.kernels, self.layout, self.scratch = spec, kernels, layout, scratch
        self._cos: Tensor | None = None
        self._sin: Tensor | None = None
        self._branch: Tensor | None = None  # not yet added to the residual; the next norm adds it

    def rotate_by(self, angles: Tensor) -> None:
        """Give the blocks their rotary angles, as fp32 [rows, head dim / 2]."""
        self._cos, self._sin = angles.cos(), angles.sin()

    def norm(self, norm: Norm) -> Tensor:
        """Normalise the residual stream into `scratch.normed`, in rows of the norm's size."""
        shape = -1, len(norm.weight)
        residual, normed = self.scratch.residual.view(shape), self.scratch.normed.view(shape)
        branch, self._branch = None if self._branch is None else self._branch.view(shape), None
        self.kernels.add_norm(residual, branch, *norm, normed)
        return self.scratch.normed

    def norm_into(self, out: Tensor, x: Tensor, norm: Norm) -> Tensor:
        """Normalise contiguous rows that are not the residual stream."""
        self.kernels.add_norm(x, None, *norm, out)
        return out

    def by_channel(self, rows: Tensor) -> Tensor:
        """Each token's features in a convolution's order, [channel, patch], in `scratch.branch`."""
        patches = rows.view(-1, self.spec.merge**2, self.spec.width).mT
        return self.scratch.branch.view(patches.shape).copy_(patches).flatten(1)

    def residual(self) -> Tensor:
        """The residual stream, for a head that has no norm."""
        branch, self._branch = self._branch, None
        return self.scratch.residual if branch is None else self.scratch.residual.add_(branch)

    def block(self, block: Block, attend: Attend) -> None:
        self._branch = self._attention(self.norm(block.norm1), block, attend)
        self._branch = self._mlp(self.norm(block.norm2), block)

    def _attention(self, x: Tensor, block: Block, attend: Attend) -> Tensor | None:
        spec, kernels, scratch = self.spec, self.kernels, self.scratch
        qkv = scratch.wide_as(len(x), 3, spec.heads, spec.head_dim)
        if spec.qk_norm:
            kernels.qkv(x, block.qkv, None, None, qkv)
            weights = [norm.weight for norm in block.qk_norms]
            kernels.rope(qkv, self._cos, self._sin, weights, spec.norm_eps)
        else:
            kernels.qkv(x, block.qkv, self._cos, self._sin, qkv)
        attend(qkv, x.view(len(x), spec.heads, spec.head_dim))
        return kernels.proj(x, block.proj, scratch.residual, scratch.branch)

    def _mlp(self, x: Tensor, block: Block) -> Tensor | None:
        spec, scratch = self.spec, self.scratch
        hidden = scratch.wide_as(len(block.mlp_up), len(x), spec.padded_mlp_width)
        self.kernels.mlp_up(x, block.mlp_up, spec.activation, hidden)
        return self.kernels.mlp_down(hidden[0], block.mlp_down, scratch.residual, scratch.branch)


class HeadMlp:
    """The MLP that ends a head. `up` names one layer, or the gate and up of a gated MLP."""

    def __init__(self, source: WeightSource, up: Sequence[str], down: str, inputs: int) -> None:
        spec = source.spec
        hidden, bias = spec.head_width or inputs, spec.head_bias
        self._up = [source.linear(name, (hidden, inputs), bias=bias) for name in up]
        self._down = source.linear(down, (spec.out_width, hidden), bias=bias)

    def __call__(self, run: Run, x: Tensor, out: Tensor) -> None:
        hidden = run.scratch.wide_as(len(self._up), len(x), self._down.weight.shape[1])
        run.kernels.head_up(x, self._up, run.spec.head_activation, hidden)
        torch.addmm(self._down.bias, hidden[0], self._down.weight.T, out=out)


class Stem(Protocol):
    def __call__(self, run: Run, pixels: Tensor) -> None:
        """Write [patches, patch features] into `run.scratch.residual`, and set any angles."""


class Head(Protocol):
    def __call__(self, run: Run, out: Tensor) -> None:
        """Turn the residual stream into `out`, which is [tokens, out width].

        It may use all of `run.scratch`. What else it allocates comes from the graphs' pool.
        """

    def last_hidden_state(self, scratch: Scratch, rows: int) -> Tensor:
        """After a run, a copy of what transformers' tower returns for its first `rows` rows."""


class Parts(NamedTuple):
    """What a family puts around the shared blocks. Each part takes its tensors from the source."""

    stem: Callable[[WeightSource], Stem]
    block_names: BlockNames
    head: Callable[[WeightSource], Head]
    deepstack_head: Callable[[WeightSource, int], Head] | None = None  # takes its level


def target_for(
    spec: TowerSpec, device: torch.device, dtype: torch.dtype, uses_triton: bool
) -> Target:
    """The target for weights that we allocate, which are padded and aligned."""
    return Target(Gpu.of(device), dtype, uses_triton, spec.width, spec.head_dim, spec.window_rows)


class Tower:
    def __init__(self, parts: Parts, source: WeightSource) -> None:
        self.parts, self.spec = parts, source.spec
        self.device, self.dtype = source.device, source.dtype
        self.weights, self.constants = source.weights, source.constants
        self.stem = parts.stem(source)
        self.blocks = [source.block(parts.block_names, index) for index in range(self.spec.depth)]
        before_the_head = len(self.weights)
        self.head = parts.head(source)
        self.head_names = list(self.weights)[before_the_head:]
        self.deepstack_heads = [
            parts.deepstack_head(source, level)
            for level in range(len(self.spec.deepstack_blocks))
            if parts.deepstack_head
        ]

    def target(self, uses_triton: bool) -> Target:
        spec = self.spec
        return replace(
            target_for(spec, self.device, self.dtype, uses_triton),
            unpadded_mlp=self.blocks[0].mlp_down.weight.shape[1] != spec.padded_mlp_width,
            aligned_weights=all(
                weight.data_ptr() % 16 == 0 for weight in self.weights.values() if weight.ndim == 2
            ),
        )

    def forward(
        self, kernels: Kernels, pixels: Tensor, layout: Layout, scratch: Scratch, out: Tensor
    ) -> None:
        """Encode [patches, patch features] into `out`, which is [outputs, tokens, out width]."""
        spec, rows = self.spec, len(scratch.residual)
        run = Run(spec, kernels, layout, scratch)
        over_frames = over_windows = kernels.frame_attention(layout.frames, rows, self.dtype)
        if spec.window:
            over_windows = kernels.window_attention(layout.windows, rows, self.dtype)

        self.stem(run, pixels)
        levels = iter(out[1:])
        for index, block in enumerate(self.blocks):
            run.block(block, over_windows if spec.uses_windows(index) else over_frames)
            if index in spec.deepstack_blocks:
                self.deepstack_heads[spec.deepstack_blocks.index(index)](run, next(levels))
        self.head(run, out[0])
