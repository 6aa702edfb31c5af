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
from .triton_support import ceil_div, jit, operator, power_of_two_above, tl

Attend = Callable[[Tensor, Tensor], None]  # (qkv, out), bound to one set of segments


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


SHORT = Tiling(64, 64, 4, 2)  # windows, and graphs too small to fill a GPU with LONG tiles
LONG = Tiling(128, 64, 8, 3)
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
def _load_head(
    pointers: tl.tensor,
    present: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    HEAD: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """COUNT features from FIRST of each row, zero past the head and (if RAGGED) in absent rows."""
    feature = FIRST + tl.arange(0, COUNT)[None, :]
    if RAGGED:
        values = tl.load(pointers + feature, present & (feature < HEAD), 0.0)
    elif FIRST + COUNT > HEAD:
        values = tl.load(pointers + feature, feature < HEAD, 0.0)
    else:
        values = tl.load(pointers + feature)
    return values


@jit()
def _attend_to_keys(
    q: tl.tensor,
    q_rest: tl.tensor,
    total: tl.tensor,
    total_rest: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    KEYS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """One step of the online softmax, over KEYS keys or (if RAGGED) the first `count` of them."""
    key = tl.arange(0, KEYS)
    at, present = keys + key[:, None] * (3 * WIDTH), key[:, None] < count
    # Without "ieee", fp32 products silently become TF32. Other dtypes ignore it.
    k = _load_head(at, present, 0, MAIN, HEAD, RAGGED)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if HEAD > MAIN:
        k_rest = _load_head(at, present, MAIN, REST, HEAD, RAGGED)
        scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
    if RAGGED:
        scores = tl.where(key[None, :] < count, scores, float("-inf"))

    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mass = mass * decay + tl.sum(weights, 1)
    rounded = weights.to(q.dtype)
    v = _load_head(at + WIDTH, present, 0, MAIN, HEAD, RAGGED)
    total = tl.dot(rounded, v, total * decay[:, None], input_precision="ieee")
    if HEAD > MAIN:
        v_rest = _load_head(at + WIDTH, present, MAIN, REST, HEAD, RAGGED)
        total_rest = tl.dot(rounded, v_rest, total_rest * decay[:, None], input_precision="ieee")
    return total, total_rest, new_peak, mass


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
    # Programs stride over the tiles, so the launch need not cover the table's worst case.
    for tile in range(tl.program_id(0), tl.load(table), tl.num_programs(0)):
        entry = table + 4 * (1 + tile)
        first_query, first_key = tl.load(entry), tl.load(entry + 2)
        key_count = tl.load(entry + 3) - first_key
        query = tl.arange(0, QUERIES)[:, None]
        present = query < tl.load(entry + 1) - first_query
        queries = qkv + first_query.to(tl.int64) * (3 * WIDTH) + head_start + query * (3 * WIDTH)
        q = _load_head(queries, present, 0, MAIN, HEAD, True)
        q_rest = _load_head(queries, present, MAIN, REST, HEAD, True)

        total = tl.zeros([QUERIES, MAIN], tl.float32)
        total_rest = tl.zeros([QUERIES, REST], tl.float32)
        peak = tl.full([QUERIES], float("-inf"), tl.float32)
        mass = tl.zeros([QUERIES], tl.float32)
        keys = qkv + first_key.to(tl.int64) * (3 * WIDTH) + WIDTH + head_start
        for _ in range(0, key_count // KEYS):
            total, total_rest, peak, mass = _attend_to_keys(
                q, q_rest, total, total_rest, peak, mass, keys, KEYS,
                SCALE, WIDTH, HEAD, MAIN, REST, KEYS, False,
            )  # fmt: skip
            keys += KEYS * 3 * WIDTH
        if key_count % KEYS != 0:
            total, total_rest, peak, mass = _attend_to_keys(
                q, q_rest, total, total_rest, peak, mass, keys, key_count % KEYS,
                SCALE, WIDTH, HEAD, MAIN, REST, KEYS, True,
            )  # fmt: skip

        share = 1.0 / tl.where(key_count > 0, mass, 1.0)[:, None]
        results = out + first_query.to(tl.int64) * WIDTH + head_start + query * WIDTH
        tl.store(results + tl.arange(0, MAIN)[None, :], (total * share).to(q.dtype), present)
        if HEAD > MAIN:
            rest = MAIN + tl.arange(0, REST)[None, :]
            tl.store(results + rest, (total_rest * share).to(q.dtype), present & (rest < HEAD))


@operator("out")
def attend_tiles(qkv: Tensor, table: Tensor, tiling: list[int], out: Tensor) -> None:
    rows, _, heads, head_size = qkv.shape
    queries, keys, warps, stages = tiling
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
    )


def plan_attention(
    segments: Segments, rows: int, dtype: torch.dtype, tiling: Tiling | None = None
) -> Attend:
    """Cut the tiles once, for all the blocks that share these segments."""
    chosen = tiling or tiling_for(dtype, segments.longest)
    table = cut_tiles(segments.offsets, rows, chosen.queries)
    return lambda qkv, out: attend_tiles(qkv, table, list(chosen), out)
