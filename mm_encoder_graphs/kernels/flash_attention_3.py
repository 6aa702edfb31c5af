"""Packed attention on FlashAttention-3, from its own package, vLLM's or SGLang's.

FA3 loads whole tiles, so a segment's last tile holds its neighbour's rows. It overwrites their
scores, so a NaN in their keys does no harm. But it multiplies their values by zero, and 0 × NaN is
NaN. So a kernel first replaces each non-finite value with zero, and writes NaN into its key. That
head's output is then NaN in its own segment, as it should be, and nowhere else. The same kernel
zeroes the output's padding rows, which FA3 leaves unwritten.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..errors import first_line
from .segments import Attend, Segments
from .target import Gpu, Target
from .triton_support import (
    FP_FUSION,
    PROGRAM_ELEMENTS,
    ceil_div,
    jit,
    operator,
    rows_per_program,
    tl,
)

logger = logging.getLogger(__name__)

# Takes (q, k, v, segments, out). The result is `out` only if the package can write into it.
FlashAttention = Callable[[Tensor, Tensor, Tensor, Segments, Tensor | None], Tensor]


def _lengths(segments: Segments) -> dict[str, Any]:
    offsets, longest = segments
    return {
        "cu_seqlens_q": offsets,
        "cu_seqlens_k": offsets,
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
        "num_splits": 1,  # FA3 would choose a split for `longest`, not for the real lengths
    }


def _call_standalone(
    module: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, out: Tensor | None
) -> Tensor:
    result = module.flash_attn_varlen_func(q, k, v, **_lengths(segments))
    return result[0] if isinstance(result, tuple) else result  # early builds add the log-sum-exp


def _call_vllm(
    module: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, out: Tensor | None
) -> Tensor:
    return module.flash_attn_varlen_func(q, k, v, **_lengths(segments), out=out, fa_version=3)


def _call_sglang(
    module: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, out: Tensor | None
) -> Tensor:
    return module.flash_attn_varlen_func(q, k, v, **_lengths(segments), out=out)


def _import_standalone() -> ModuleType | None:
    """Import FA3's own package by one of its two names. Using both unregisters its operators."""
    names = "flash_attn_3.flash_attn_interface", "flash_attn_interface"
    for name in sorted(names, key=lambda name: name not in sys.modules):
        with suppress(ModuleNotFoundError):
            return import_module(name)
    return None


def _import_from_vllm() -> ModuleType | None:
    if "vllm" in sys.modules:
        return import_module("vllm.vllm_flash_attn")
    if (vllm := find_spec("vllm")) is None:
        return None
    # Importing vLLM would change the process's environment and patch torch.compile. Its
    # FlashAttention folder needs no other part of vLLM, so it is imported under a name of ours.
    package = sys.modules[f"{__name__}_of_vllm"] = ModuleType(f"{__name__}_of_vllm")
    package.__path__ = [f"{root}/vllm_flash_attn" for root in vllm.submodule_search_locations or ()]
    return import_module(f"{package.__name__}.flash_attn_interface")


def _import_sglangs() -> ModuleType | None:
    """Import the package that SGLang requires. Its wrapper of it may download a kernel instead."""
    return import_module("sgl_fa3") if find_spec("sgl_fa3") else None


@cache
def find_flash_attention_3() -> FlashAttention | None:
    for whose, load, call in (
        ("its own", _import_standalone, _call_standalone),
        ("vLLM's", _import_from_vllm, _call_vllm),
        ("SGLang's", _import_sglangs, _call_sglang),
    ):
        try:
            if (module := load()) and getattr(module, "FA3_AVAILABLE", True):
                return partial(call, module)
        except Exception as error:  # a build for another torch fails in many ways
            logger.info("not using FlashAttention-3 from %s package: %s", whose, first_line(error))
    return None


def flash_attention_3_is_sglangs() -> bool:
    return getattr(find_flash_attention_3(), "func", None) is _call_sglang


def why_no_flash_attention_3(gpu: Gpu | None, dtype: torch.dtype) -> str | None:
    if gpu is None or gpu.architecture != 90 or dtype == torch.float32:
        return "FlashAttention-3 needs a Hopper GPU, and bfloat16 or float16"
    if find_flash_attention_3() is None:
        return "FlashAttention-3 is not installed; vLLM and SGLang have it, as does its own package"
    return None


def flash_attention_3_applies(target: Target) -> bool:
    return (
        target.uses_triton
        and target.head_dim % 8 == 0
        and not why_no_flash_attention_3(target.gpu, target.dtype)
    )


@jit(do_not_specialize=["rows"])
def _contain_nan_kernel(
    qkv: tl.tensor,
    is_real: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    keys = qkv + row * (3 * WIDTH) + WIDTH + column
    v = tl.load(keys + WIDTH, mask, 0.0)
    is_finite = tl.abs(v.to(tl.float32)) < float("inf")
    if tl.min(is_finite.to(tl.int32)) == 0:
        tl.store(keys, tl.where(is_finite, tl.load(keys, mask, 0.0), float("nan")), mask)
        tl.store(keys + WIDTH, tl.where(is_finite, v, 0.0), mask)
    is_padding = tl.load(is_real + row, row < rows, 1) == 0
    tl.store(out + row * WIDTH + column, tl.zeros_like(v), mask & is_padding)


def contain_nan(
    qkv: Tensor, is_real: Tensor, out: Tensor, elements: int = PROGRAM_ELEMENTS
) -> None:
    rows, _, heads, head_dim = qkv.shape
    width, columns = heads * head_dim, 128
    block_rows = rows_per_program(rows, columns, elements)
    _contain_nan_kernel[(ceil_div(rows, block_rows), ceil_div(width, columns))](
        qkv,
        is_real,
        out,
        rows,
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=columns,
        num_warps=4,
        enable_fp_fusion=FP_FUSION,
    )


@operator("qkv", "out")
def attend_flash_3(
    qkv: Tensor, offsets: Tensor, longest: int, is_real: Tensor, out: Tensor
) -> None:
    flash_attention = find_flash_attention_3()
    assert flash_attention is not None
    contain_nan(qkv, is_real, out)
    q, k, v = qkv.unbind(1)
    result = flash_attention(q, k, v, Segments(offsets, longest), out)
    if result.data_ptr() != out.data_ptr():
        torch.where(is_real[:, None, None], result, out, out=out)


def bind_flash_attention_3(segments: Segments, rows: int, dtype: torch.dtype) -> Attend:
    is_real = segments.real_rows(rows)
    return lambda qkv, out: attend_flash_3(qkv, segments.offsets, segments.longest, is_real, out)
