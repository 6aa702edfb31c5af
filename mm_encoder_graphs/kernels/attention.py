"""Packed attention: out = softmax(q·kᵀ / √head size)·v within each segment, and 0 on padding.

`qkv` is [rows, 3, heads, head size] and `out` is [rows, heads, head size]. Scores, softmax and
sums are fp32; probabilities are rounded to the model's dtype for the second product. No row ever
loads a key from outside its own segment, since a masked product would still pass NaN on.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .segments import Segments, cut_tiles
from .triton_support import ceil_div, jit, operator, power_of_two_above, target_architecture, tl

Attend = Callable[[Tensor, Tensor], None]  # (qkv, out), bound to one set of segments


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    hopper_registers: int = 0  # a cap for each thread on sm_90; 0 leaves it to the compiler


SHORT = Tiling(64, 64, 4, 2)  # windows, and graphs too small to fill a GPU with LONG tiles
LONG = Tiling(128, 64, 8, 3, 128)  # with the cap, two programs share a multiprocessor
FLOAT32 = Tiling(32, 32, 4, 2)  # exact products run without tensor cores, out of registers
LONGEST_SHORT_SEGMENT = 1024


def tiling_for(dtype: torch.dtype, longest: int) -> Tiling:
    if dtype == torch.float32:
        return FLOAT32
    return SHORT if longest <= LONGEST_SHORT_SEGMENT else LONG


@operator("out")
def attention_reference(qkv: Tensor, offsets: Tensor, out: Tensor) -> None:
    """Reads the offsets on the host, which a CPU may do inside an operator and a graph may not."""
    start = 0
    for length, alike in groupby(end - begin for begin, end in pairwise(offsets.tolist())):
        if length == 0:
            continue
        end = start + length * len(list(alike))
        q, k, v = rearrange(qkv[start:end], "(n l) three h d -> three n h l d", l=length)
        attended = F.scaled_dot_product_attention(q, k, v)
        rearrange(out[start:end], "(n l) h d -> n h l d", l=length).copy_(attended)
        start = end
    out[start:].zero_()


def plan_attention_reference(segments: Segments, rows: int, dtype: torch.dtype) -> Attend:
    return lambda qkv, out: attention_reference(qkv, segments.offsets, out)


@jit()
def _attention_kernel(
    qkv: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head_start = tl.program_id(1) * HEAD
    query, key = tl.arange(0, QUERIES)[:, None], tl.arange(0, KEYS)
    main, rest = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, REST)[None, :]
    # Programs stride over the tiles, so the launch need not cover the table's worst case.
    for tile in range(tl.program_id(0), tl.load(table), tl.num_programs(0)):
        entry = table + 4 * (1 + tile)
        first_query, first_key = tl.load(entry), tl.load(entry + 2)
        is_query = query < tl.load(entry + 1) - first_query
        key_count = tl.load(entry + 3) - first_key
        queries = qkv + first_query.to(tl.int64) * (3 * WIDTH) + head_start + query * (3 * WIDTH)
        q = tl.load(queries + main, is_query, 0.0)
        q_rest = tl.load(queries + rest, is_query & (rest < HEAD), 0.0)

        # The online softmax: `total` and `mass` are sums relative to the running `peak`.
        total = tl.zeros([QUERIES, MAIN], tl.float32)
        total_rest = tl.zeros([QUERIES, REST], tl.float32)
        peak = tl.full([QUERIES], float("-inf"), tl.float32)
        mass = tl.zeros([QUERIES], tl.float32)
        for done in range(0, key_count, KEYS):
            is_key = key < key_count - done
            keys = qkv + (first_key + done).to(tl.int64) * (3 * WIDTH) + WIDTH + head_start
            keys += key[:, None] * (3 * WIDTH)
            # Without "ieee", fp32 products silently become TF32. Other dtypes ignore it.
            k = tl.load(keys + main, is_key[:, None], 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if HEAD > MAIN:
                k_rest = tl.load(keys + rest, is_key[:, None] & (rest < HEAD), 0.0)
                scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
            scores = tl.where(is_key[None, :], scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
            weights = tl.exp2(scores * SCALE - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
            rounded = weights.to(q.dtype)
            v = tl.load(keys + WIDTH + main, is_key[:, None], 0.0)
            total = tl.dot(rounded, v, total * decay[:, None], input_precision="ieee")
            if HEAD > MAIN:
                v_rest = tl.load(keys + WIDTH + rest, is_key[:, None] & (rest < HEAD), 0.0)
                total_rest *= decay[:, None]
                total_rest = tl.dot(rounded, v_rest, total_rest, input_precision="ieee")

        share = 1.0 / tl.where(key_count > 0, mass, 1.0)[:, None]
        results = out + first_query.to(tl.int64) * WIDTH + head_start + query * WIDTH
        tl.store(results + main, (total * share).to(q.dtype), is_query)
        if HEAD > MAIN:
            tl.store(results + rest, (total_rest * share).to(q.dtype), is_query & (rest < HEAD))


@operator("out")
def attend_tiles(qkv: Tensor, table: Tensor, tiling: list[int], out: Tensor) -> None:
    rows, _, heads, head_size = qkv.shape
    queries, keys, warps, stages, registers = tiling
    # Block sizes are powers of two: 80 runs as 64 + 16, and 72 as 64 + a masked 16.
    main = 1 << (head_size.bit_length() - 1)
    full_tiles = ceil_div(rows, queries)
    programs = min(len(table) - 1, full_tiles + full_tiles // 4 + 2)  # some tiles are part empty
    _attention_kernel[(programs, heads)](
        *(qkv, table, out),
        SCALE=math.log2(math.e) / math.sqrt(head_size),
        WIDTH=heads * head_size,
        HEAD=head_size,
        MAIN=main,
        REST=power_of_two_above(max(16, head_size - main)),
        QUERIES=queries,
        KEYS=keys,
        num_warps=warps,
        num_stages=stages,
        # Triton's other backends refuse the keyword itself.
        **({"maxnreg": registers} if registers and target_architecture() == 90 else {}),
    )


def plan_attention(
    segments: Segments, rows: int, dtype: torch.dtype, tiling: Tiling | None = None
) -> Attend:
    """Cut the tiles once, for all the blocks that share these segments."""
    chosen = tiling or tiling_for(dtype, segments.longest)
    table = cut_tiles(segments.offsets, rows, chosen.queries)
    return lambda qkv, out: attend_tiles(qkv, table, list(chosen), out)
