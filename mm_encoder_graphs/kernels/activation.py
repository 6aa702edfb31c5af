"""The first half of an MLP: a matrix product, and its activation in place.

A gated product has columns [gate | up], and act(gate)·up replaces the gate, so that the widest
activation of the tower exists once. The kernel computes in fp32 and rounds once.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .triton_support import PROGRAM_ELEMENTS, ceil_div, jit, operator, power_of_two_above, tl

_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": lambda x: torch.ops.aten.gelu_(x, approximate="tanh"),
    "quick_gelu": lambda x: x.mul_((1.702 * x).sigmoid_()),
    "silu": lambda x: F.silu(x, inplace=True),
}


def activate_reference(x: Tensor, kind: str, gated: bool) -> None:
    if gated:
        gate, up = x.chunk(2, dim=1)
        _IN_PLACE[kind](gate).mul_(up)
    else:
        _IN_PLACE[kind](x)


def linear_activate_reference(
    x: Tensor, weight: Tensor, bias: Tensor, kind: str, gated: bool, out: Tensor
) -> None:
    activate_reference(torch.addmm(bias, x, weight.T, out=out), kind, gated)


@jit(do_not_specialize=["rows"])
def _activate_kernel(
    product: tl.tensor,
    rows: tl.int32,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    at = product + row * (2 * WIDTH if GATED else WIDTH) + column

    x = tl.load(at, inside, 0.0).to(tl.float32)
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
    if GATED:
        y *= tl.load(at + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(at, y.to(product.dtype.element_ty), inside)


def launch_activate(x: Tensor, kind: str, gated: bool, elements: int = PROGRAM_ELEMENTS) -> None:
    rows, width = x.shape[0], x.shape[1] // (2 if gated else 1)
    columns = min(256, power_of_two_above(width))
    block_rows = elements // columns
    _activate_kernel[(ceil_div(rows, block_rows), ceil_div(width, columns))](
        x, rows, KIND=kind, GATED=gated, WIDTH=width, ROWS=block_rows, COLUMNS=columns, num_warps=4
    )


activate = operator("x")(launch_activate)


def linear_activate(
    x: Tensor, weight: Tensor, bias: Tensor, kind: str, gated: bool, out: Tensor
) -> None:
    if x.is_cuda and x.dtype != torch.float32 and kind == "gelu_tanh" and not gated:
        # cuBLASLt's epilogue is the tanh form, with a tanh too coarse for fp32. On a CPU this
        # same call applies the erf form.
        torch._addmm_activation(bias, x, weight.T, use_gelu=True, out=out)
    else:
        activate(torch.addmm(bias, x, weight.T, out=out), kind, gated)
