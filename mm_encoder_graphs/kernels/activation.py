"""An MLP's bias and activation, in place: out[0] = act(out[0] + bias) · (out[1] + up bias).

`out` is [1 or 2, rows, padded width]; the second factor is there in a gated MLP. Columns past the
biases' length become zeros. The kernel computes in fp32 and rounds once.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .triton_support import (
    FP_FUSION,
    PROGRAM_ELEMENTS,
    ceil_div,
    jit,
    next_power_of_two,
    operator,
    rows_per_program,
    tl,
)

IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": lambda x: torch.ops.aten.gelu_(x, approximate="tanh"),
    "quick_gelu": lambda x: x.mul_((1.702 * x).sigmoid_()),
    "silu": lambda x: F.silu(x, inplace=True),
}


def activate_reference(out: Tensor, biases: list[Tensor], kind: str) -> None:
    width = len(biases[0])
    gate = IN_PLACE[kind](out[0, :, :width].add_(biases[0]))
    if len(out) == 2:
        gate.mul_(out[1, :, :width] + biases[1])
    out[0, :, width:].zero_()


@jit()
def apply_activation(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "gelu":
        y = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z), and the interpreter has no tanh.
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "quick_gelu":
        y = x * tl.sigmoid(1.702 * x)
    else:
        tl.static_assert(KIND == "silu")
        y = x * tl.sigmoid(x)
    return y


@jit(do_not_specialize=["rows"])
def _activate_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    gate_bias: tl.tensor,
    up_bias: tl.tensor,
    rows: tl.int32,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    offsets, mask, is_real = row * PADDED + column, (row < rows) & (column < PADDED), column < WIDTH

    x = tl.load(gate + offsets, mask, 0.0).to(tl.float32)
    y = apply_activation(x + tl.load(gate_bias + column, is_real, 0.0).to(tl.float32), KIND)
    if up is not None:
        x = tl.load(up + offsets, mask, 0.0).to(tl.float32)
        y *= x + tl.load(up_bias + column, is_real, 0.0).to(tl.float32)
    tl.store(gate + offsets, tl.where(is_real, y, 0.0).to(gate.dtype.element_ty), mask)


def launch_activate(
    out: Tensor, biases: list[Tensor], kind: str, elements: int = PROGRAM_ELEMENTS
) -> None:
    parts, rows, padded = out.shape
    columns = min(256, next_power_of_two(padded))
    block_rows = rows_per_program(rows, columns, elements)
    _activate_kernel[(ceil_div(rows, block_rows), ceil_div(padded, columns))](
        out[0],
        out[1] if parts == 2 else None,
        biases[0],
        biases[1] if parts == 2 else None,
        rows,
        KIND=kind,
        WIDTH=len(biases[0]),
        PADDED=padded,
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=columns,
        num_warps=4,
        enable_fp_fusion=FP_FUSION,
    )


activate = operator("out")(launch_activate)
