"""The tensors that a tower reads, in the checkpoint's shapes. They may be borrowed from a model.

Nothing derived from them is cached, so a graph sees every in-place edit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.matmul import Linear
from .spec import TowerSpec

Shape = tuple[int, ...]


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # None makes it an RMSNorm
    eps: float


class Block(NamedTuple):
    norm1: Norm
    qkv: tuple[Linear, ...]
    qk_norms: tuple[Norm, ...]  # for queries and for keys, or empty
    proj: Linear
    norm2: Norm
    mlp_up: tuple[Linear, ...]
    mlp_down: Linear


class BlockNames(NamedTuple):
    """What a family's checkpoints call the list of blocks, and the layers within a block."""

    blocks: str
    norm1: str
    qkv: tuple[str, ...]  # one layer, or three
    proj: str
    norm2: str
    mlp_up: tuple[str, ...]  # gate and up, in a gated MLP
    mlp_down: str
    qk_norms: tuple[str, ...] = ()


class WeightSource:
    """Hands a tower's parts the tensors that they ask for by name, and keeps the list of them.

    It allocates zeros, unless `borrowed` has a model's own parameters and buffers. Those must be
    contiguous, apart from convolutions' weights. `padded` applies only to what is allocated.
    """

    def __init__(
        self,
        spec: TowerSpec,
        device: torch.device,
        dtype: torch.dtype,
        padded: bool = True,
        borrowed: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.spec, self.device, self.dtype = spec, device, dtype
        self._padded, self._borrowed = padded, borrowed
        self.weights: dict[str, Tensor] = {}  # by checkpoint name, and without padding
        self.constants: dict[str, Tensor] = {}  # by the last part of the model's name for each

    def tensor(self, name: str, shape: Shape, padded_shape: Shape | None = None) -> Tensor:
        if self._borrowed is None:
            found = self._zeros(padded_shape if padded_shape and self._padded else shape)
        else:
            found = self._borrowed[name].detach()
        self.weights[name] = found[tuple(map(slice, shape))]
        return found

    def constant(self, last_name: str, compute: Callable[[], Tensor]) -> Tensor:
        """A constant that is in no checkpoint. A model's own is used, since it may be edited."""
        for name, buffer in (self._borrowed or {}).items():
            if name.endswith(f".{last_name}"):
                return self.constants.setdefault(last_name, buffer.detach())
        with torch.device("cpu"):
            return self.constants.setdefault(last_name, compute().to(self.device))

    def linear(
        self, name: str, shape: Shape, padded_shape: Shape | None = None, bias: bool = True
    ) -> Linear:
        """A layer without a bias gets zeros, so that the kernels need no variant for it."""
        weight = self.tensor(f"{name}.weight", shape, padded_shape)
        if not bias:
            return Linear(weight, self._zeros((len(weight),)))
        return Linear(weight, self.tensor(f"{name}.bias", shape[:1], (len(weight),)))

    def norm(self, name: str, size: int, kind: str | None = None, eps: float | None = None) -> Norm:
        """By default, a norm like the blocks'."""
        weight = self.tensor(f"{name}.weight", (size,))
        has_bias = (kind or self.spec.norm) == "layer"
        bias = self.tensor(f"{name}.bias", (size,)) if has_bias else None
        return Norm(weight, bias, self.spec.norm_eps if eps is None else eps)

    def block(self, names: BlockNames, index: int) -> Block:
        """The MLP is padded, since cuBLAS's fastest kernels need multiples of 16 bytes."""
        spec, prefix = self.spec, f"{names.blocks}.{index}."
        width, mlp, padded = spec.width, spec.mlp_width, spec.padded_mlp_width
        return Block(
            self.norm(prefix + names.norm1, width),
            self._qkv([prefix + name for name in names.qkv]),
            tuple(self.norm(prefix + name, spec.head_dim) for name in names.qk_norms),
            self.linear(prefix + names.proj, (width, width), bias=spec.attention_bias),
            self.norm(prefix + names.norm2, width),
            tuple(
                self.linear(prefix + name, (mlp, width), (padded, width), spec.mlp_bias)
                for name in names.mlp_up
            ),
            self.linear(prefix + names.mlp_down, (width, mlp), (width, padded), spec.mlp_bias),
        )

    def _qkv(self, names: Sequence[str]) -> tuple[Linear, ...]:
        """Where we allocate q, k and v, they are views of one layer, and so take one matmul."""
        width, has_bias = self.spec.width, self.spec.attention_bias
        if self._borrowed is not None:
            shape = 3 * width // len(names), width
            return tuple(self.linear(name, shape, bias=has_bias) for name in names)
        whole = Linear(self._zeros((3 * width, width)), self._zeros((3 * width,)))
        for name, weight, bias in zip(names, *(x.chunk(len(names)) for x in whole), strict=True):
            self.weights[f"{name}.weight"] = weight
            if has_bias:
                self.weights[f"{name}.bias"] = bias
        return (whole,)

    def _zeros(self, shape: Shape) -> Tensor:
        return torch.zeros(shape, device=self.device, dtype=self.dtype)


class PatchEmbedding:
    """A convolution whose kernel covers a whole patch, which makes it a matmul."""

    def __init__(self, source: WeightSource, name: str, kernel: Shape) -> None:
        width = source.spec.width
        self._weight = source.tensor(f"{name}.weight", (width, *kernel))
        self._bias = source.tensor(f"{name}.bias", (width,)) if source.spec.embed_bias else None

    def __call__(self, pixels: Tensor, out: Tensor) -> Tensor:
        weight = self._weight.flatten(1).T
        if self._bias is None:
            return torch.mm(pixels, weight, out=out)
        return torch.addmm(self._bias, pixels, weight, out=out)
