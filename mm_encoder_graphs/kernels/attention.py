"""Packed attention: out = softmax(q·kᵀ / √head dim)·v within each segment, and 0 on padding.

`qkv` is [rows, 3, heads, head dim] and `out` is [rows, heads, head dim]. Scores, softmax and sums
are fp32; probabilities are rounded to the model's dtype for the second matmul. No row ever loads
a key from outside its own segment, since a masked matmul would still pass NaN on.

A segment's last key tile is the only ragged one. It is done first, with masks, so that the loop
over the others needs none. That loop has three forms:

    last-tile   The online softmax.
    fixed-max   `row_max` stays what the last tile gave, plus headroom, so the loop neither takes
                a maximum nor rescales. A tile that overflows is flagged, and a second launch
                repeats it online. In one kernel, ptxas would serialise both loops' `wgmma`.
    one-tile    No loop, for windows that fit one key tile.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .segments import Attend, Segments, cut_tiles
from .target import Target
from .triton_support import (
    FP_FUSION,
    ceil_div,
    jit,
    next_power_of_two,
    operator,
    target_architecture,
    tl,
)

# A wider head needs more registers than some tilings have, and more than the cap on Hopper allows.
WIDEST_NARROW_HEAD = 80


class AttentionTiling(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    num_warps: int
    num_stages: int
    hopper_maxnreg: int = 0  # registers per thread on sm_90; 0 leaves it to the compiler

    def __str__(self) -> str:
        return f"{self.block_m}x{self.block_n}"


@jit()
def _load_heads(
    first_row: tl.tensor,
    count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load one head of `count` rows (all BLOCK_ROWS if None), split into MAIN and REST columns."""
    row = tl.arange(0, BLOCK_ROWS)[:, None]
    main, rest = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, REST)[None, :]
    pointers = first_row + row * (3 * WIDTH)
    if count is None:
        return tl.load(pointers + main), tl.load(pointers + rest, rest < HEAD_DIM, 0.0)
    else:
        is_row = row < count
        main_part = tl.load(pointers + main, is_row, 0.0)
        return main_part, tl.load(pointers + rest, is_row & (rest < HEAD_DIM), 0.0)


@jit()
def _scores(
    q: tl.tensor, q_rest: tl.tensor, k: tl.tensor, k_rest: tl.tensor, HAS_REST: tl.constexpr
) -> tl.tensor:
    # Without "ieee", fp32 matmuls silently become TF32. Other dtypes ignore it.
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if HAS_REST:
        scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
    return scores


@jit()
def _attend_tile(
    qkv: tl.tensor,
    entry: tl.tensor,
    out: tl.tensor,
    LOOP: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Attend one tile of queries. Returns a magnitude for each, huge or NaN if a sum overflowed."""
    first_query, first_key = tl.load(entry), tl.load(entry + 2)
    query_count, key_count = tl.load(entry + 1) - first_query, tl.load(entry + 3) - first_key
    queries = qkv + first_query.to(tl.int64) * (3 * WIDTH)
    keys = qkv + first_key.to(tl.int64) * (3 * WIDTH) + WIDTH
    q, q_rest = _load_heads(queries, query_count, BLOCK_M, WIDTH, HEAD_DIM, MAIN, REST)

    unmasked = tl.maximum(key_count - 1, 0) // BLOCK_N * BLOCK_N
    last, last_count = keys + unmasked.to(tl.int64) * (3 * WIDTH), key_count - unmasked
    k, k_rest = _load_heads(last, last_count, BLOCK_N, WIDTH, HEAD_DIM, MAIN, REST)
    scores = _scores(q, q_rest, k, k_rest, HEAD_DIM > MAIN)
    scores = tl.where(tl.arange(0, BLOCK_N)[None, :] < last_count, scores, float("-inf"))
    row_max = tl.where(key_count > 0, tl.max(scores, 1) * SCALE, 0.0)
    if LOOP == "fixed-max":
        # The headroom is in base 2. With it, scores may rise by 160 before a sum is flagged, and
        # terms that underflow are under 2^-66 of this tile's largest.
        row_max += 60.0
    p = tl.exp2(scores * SCALE - row_max[:, None])
    row_sum, p = tl.sum(p, 1), p.to(q.dtype)
    v, v_rest = _load_heads(last + WIDTH, last_count, BLOCK_N, WIDTH, HEAD_DIM, MAIN, REST)
    acc = tl.dot(p, v, input_precision="ieee")
    acc_rest = tl.zeros([BLOCK_M, REST], tl.float32)
    if HEAD_DIM > MAIN:
        acc_rest = tl.dot(p, v_rest, input_precision="ieee")

    if LOOP != "one-tile":
        for start in range(0, unmasked, BLOCK_N):
            tile = keys + tl.cast(start, tl.int64) * (3 * WIDTH)
            k, k_rest = _load_heads(tile, None, BLOCK_N, WIDTH, HEAD_DIM, MAIN, REST)
            scores = _scores(q, q_rest, k, k_rest, HEAD_DIM > MAIN)
            if LOOP == "last-tile":
                new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
                rescale = tl.exp2(row_max - new_max)
                row_max, row_sum = new_max, row_sum * rescale
                acc, acc_rest = acc * rescale[:, None], acc_rest * rescale[:, None]
            weights = tl.exp2(scores * SCALE - row_max[:, None])
            row_sum += tl.sum(weights, 1)
            p = weights.to(q.dtype)
            v, v_rest = _load_heads(tile + WIDTH, None, BLOCK_N, WIDTH, HEAD_DIM, MAIN, REST)
            # In the other order, Triton 3.9's ptxas runs out of registers and serialises `wgmma`.
            if HEAD_DIM > MAIN:
                acc_rest = tl.dot(p, v_rest, acc_rest, input_precision="ieee")
            acc = tl.dot(p, v, acc, input_precision="ieee")

    inverse = 1.0 / tl.where(key_count > 0, row_sum, 1.0)[:, None]
    query = tl.arange(0, BLOCK_M)[:, None]
    main, rest = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, REST)[None, :]
    results, is_query = out + first_query.to(tl.int64) * WIDTH + query * WIDTH, query < query_count
    tl.store(results + main, (acc * inverse).to(q.dtype), is_query)
    magnitude = row_sum + tl.sum(tl.abs(acc), 1)
    if HEAD_DIM > MAIN:
        tl.store(results + rest, (acc_rest * inverse).to(q.dtype), is_query & (rest < HEAD_DIM))
        magnitude += tl.sum(tl.abs(acc_rest), 1)
    return magnitude


@jit()
def _attention_kernel(
    qkv: tl.tensor,
    table: tl.tensor,
    overflowed: tl.tensor,
    out: tl.tensor,
    LOOP: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The fixed-max loop writes `overflowed`. Other loops, if given it, run only flagged tiles."""
    head = tl.program_id(1)
    qkv, out = qkv + head * HEAD_DIM, out + head * HEAD_DIM
    # Programs stride over the tiles, so the launch need not cover the table's worst case.
    for tile in range(tl.program_id(0), tl.load(table), tl.num_programs(0)):
        entry, flag = table + 4 * (1 + tile), tile * (WIDTH // HEAD_DIM) + head
        if LOOP == "fixed-max":
            magnitude = _attend_tile(
                qkv, entry, out, LOOP, SCALE, WIDTH, HEAD_DIM, MAIN, REST, BLOCK_M, BLOCK_N
            )
            # The comparison is false for NaN, so NaN is flagged too.
            tl.store(overflowed + flag, tl.max(tl.where(magnitude < 1e30, 0, 1), 0))
        elif overflowed is None or tl.load(overflowed + flag) != 0:
            _attend_tile(
                qkv, entry, out, LOOP, SCALE, WIDTH, HEAD_DIM, MAIN, REST, BLOCK_M, BLOCK_N
            )


def _split_head(head_dim: int) -> tuple[int, int]:
    """Block sizes are powers of two: 80 runs as 64 + 16, and 72 as 64 + a masked 16."""
    main = 1 << (head_dim.bit_length() - 1)
    return main, next_power_of_two(max(16, head_dim - main))


@operator("overflowed", "out")
def attend_tiles(
    qkv: Tensor, table: Tensor, loop: str, tiling: list[int], overflowed: Tensor | None, out: Tensor
) -> None:
    rows, _, heads, head_dim = qkv.shape
    block_m, block_n, num_warps, num_stages, maxnreg = tiling
    main, rest = _split_head(head_dim)
    if head_dim > WIDEST_NARROW_HEAD or target_architecture() != 90:
        maxnreg = 0
    full_tiles = ceil_div(rows, block_m)
    programs = min(len(table) - 1, full_tiles + full_tiles // 4 + 2)  # allows for partial tiles
    _attention_kernel[(programs, heads)](
        qkv,
        table,
        overflowed,
        out,
        LOOP=loop,
        SCALE=math.log2(math.e) / math.sqrt(head_dim),
        WIDTH=heads * head_dim,
        HEAD_DIM=head_dim,
        MAIN=main,
        REST=rest,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=num_warps,
        num_stages=num_stages,
        enable_fp_fusion=FP_FUSION,
        # Triton's other backends reject the `maxnreg` keyword, whatever its value.
        **({"maxnreg": maxnreg} if maxnreg else {}),
    )


def bind_attention(
    loop: str, tiling: AttentionTiling, segments: Segments, rows: int, dtype: torch.dtype
) -> Attend:
    """Cut the tiles once, for all the blocks that share these segments."""
    table = cut_tiles(segments.offsets, rows, tiling.block_m)
    sizes = list(tiling)

    def attend(qkv: Tensor, out: Tensor) -> None:
        overflowed = table.new_empty(len(table), qkv.shape[2]) if loop == "fixed-max" else None
        attend_tiles(qkv, table, loop, sizes, overflowed, out)
        if overflowed is not None:
            attend_tiles(qkv, table, "last-tile", sizes, overflowed, out)

    return attend


def attention_applies(loop: str, tiling: AttentionTiling, target: Target) -> bool:
    main, rest = _split_head(target.head_dim)
    columns = main if main == target.head_dim else main + rest
    # Hopper's matmuls are asynchronous, so they hold one more stage of keys and values.
    buffers = tiling.num_stages if target.is_at_least(90) else tiling.num_stages - 1
    return (
        target.uses_triton
        and not target.can_race(tiling.num_warps)
        and target.fits(columns * (tiling.block_m + 2 * tiling.block_n * max(1, buffers)))
        and (loop != "fixed-max" or target.dtype != torch.float16)  # needs fp32's exponent range
        and (loop != "one-tile" or target.window_rows <= tiling.block_n)
    )
