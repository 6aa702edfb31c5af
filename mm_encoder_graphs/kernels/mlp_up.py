"""An MLP's first matmul with its activation: out[0] = act(x·gateᵀ + bias) · (x·upᵀ + bias).

`parts` is one linear layer, or the gate and up of a gated MLP. `out` is
[len(parts), rows, padded width], and out[1] is scratch. The padding columns become zeros.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .activation import IN_PLACE, activate, apply_activation
from .matmul import Linear, MatmulTiling, known_multiple, load_tile, tile_origin
from .triton_support import ceil_div, jit, operator, tl


def mlp_up_reference(x: Tensor, parts: Sequence[Linear], kind: str, out: Tensor) -> None:
    width = len(parts[0].weight)
    gate, *up = (
        torch.addmm(bias, x, weight.T, out=out[index, :, :width])
        for index, (weight, bias) in enumerate(parts)
    )
    IN_PLACE[kind](gate)
    if up:
        gate.mul_(up[0])
    if width < out.shape[-1]:
        out[0, :, width:].zero_()


def mlp_up_cublas(x: Tensor, parts: Sequence[Linear], kind: str, out: Tensor) -> None:
    (weight, bias), width = parts[0], len(parts[0].weight)
    is_plain = len(parts) == 1 and len(bias) == out.shape[-1]
    if is_plain and kind == "gelu_tanh" and x.is_cuda and x.dtype != torch.float32:
        # cuBLASLt's epilogue is the tanh form, with a tanh too coarse for fp32. On a CPU this
        # same call applies the erf form.
        torch._addmm_activation(bias, x, weight.T, use_gelu=True, out=out[0])
        return
    # `activate` adds the bias, since `addmm` would first copy it into each row of a strided output.
    for index, part in enumerate(parts):
        torch.mm(x, part.weight.T, out=out[index, :, :width])
    activate(out, [part.bias for part in parts], kind)


def mlp_up_padded(x: Tensor, parts: Sequence[Linear], kind: str, out: Tensor) -> None:
    """cuBLAS on zero-padded copies of the weights, made on every run as in `residual_padded`."""
    padding = 0, 0, 0, out.shape[-1] - len(parts[0].weight)
    mlp_up_cublas(x, [Linear(F.pad(weight, padding), bias) for weight, bias in parts], kind, out)


@jit(do_not_specialize=["rows", "inputs", "outputs", "padded"])
def _mlp_up_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    gate_bias: tl.tensor,
    up_bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    padded: tl.int32,
    KIND: tl.constexpr,
    BIAS_VECTOR: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    VECTOR: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    inputs, padded = known_multiple(inputs, VECTOR), known_multiple(padded, 8)
    outputs = known_multiple(outputs, BIAS_VECTOR)
    first_row, first_column = tile_origin(padded, BLOCK_M, BLOCK_N)
    # A tile that lies wholly in the padding still needs weights to read. Its results are dropped.
    first = tl.minimum(first_column, outputs - 1)
    acc, up_acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, inputs, BLOCK_K):
        x_tile = load_tile(x, first_row, rows, inputs, start, inputs, BLOCK_M, BLOCK_K, RAGGED, TMA)
        tile = load_tile(gate, first, outputs, inputs, start, inputs, BLOCK_N, BLOCK_K, RAGGED, TMA)
        acc = tl.dot(x_tile, tl.trans(tile), acc, input_precision="ieee")
        if up is not None:
            tile = load_tile(
                up, first, outputs, inputs, start, inputs, BLOCK_N, BLOCK_K, RAGGED, TMA
            )
            up_acc = tl.dot(x_tile, tl.trans(tile), up_acc, input_precision="ieee")

    row = first_row.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
    column = first_column + tl.arange(0, BLOCK_N)[None, :]
    is_real = column < outputs
    y = apply_activation(acc + tl.load(gate_bias + column, is_real, 0.0).to(tl.float32), KIND)
    if up is not None:
        y *= up_acc + tl.load(up_bias + column, is_real, 0.0).to(tl.float32)
    y = tl.where(is_real, y, 0.0).to(out.dtype.element_ty)
    tl.store(out + row * padded + column, y, (row < rows) & (column < padded))


@operator("out")
def launch_mlp_up(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], kind: str, sizes: list[int], out: Tensor
) -> None:
    rows, inputs = x.shape
    padded = out.shape[-1]
    is_gated = len(weights) == 2
    tiling = MatmulTiling(*sizes)
    tiling = tiling._replace(block_n=tiling.block_n // len(weights))  # gate and up share a tile
    _mlp_up_kernel[(ceil_div(rows, tiling.block_m) * ceil_div(padded, tiling.block_n),)](
        tiling.operand(x, tiling.block_m),
        tiling.operand(weights[0], tiling.block_n),
        tiling.operand(weights[1], tiling.block_n) if is_gated else None,
        biases[0],
        biases[1] if is_gated else None,
        out,
        rows,
        inputs,
        len(weights[0]),
        padded,
        KIND=kind,
        BIAS_VECTOR=math.gcd(len(weights[0]), 4),
        **tiling.settings(inputs),
    )


def mlp_up_fused(
    tiling: MatmulTiling, x: Tensor, parts: Sequence[Linear], kind: str, out: Tensor
) -> None:
    weights, biases = [part.weight for part in parts], [part.bias for part in parts]
    launch_mlp_up(x, weights, biases, kind, list(tiling), out)
