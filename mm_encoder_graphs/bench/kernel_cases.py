"""Each kernel at a tower's real shapes, with its candidate configs and its rivals."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..capture.pixel_sources import Piece
from ..kernels import activation, attention, norm, pixels, positions, rope
from ..kernels.attention import Tiling
from ..kernels.segments import Segments
from ..kernels.triton_support import PROGRAM_ELEMENTS
from ..tower.layers import NORM_EPS
from ..tower.spec import TowerSpec
from .graph_baseline import cuda_attention

# A launch takes a case's inputs. Its result is what it returns, or else the last input.
Launch = Callable[..., Tensor | None]
REFERENCE = "torch"

# Square numbers. The interpreter needs seconds for what a GPU does in microseconds.
TOKENS = {"cuda": (64, 256, 1024, 4096), "cpu": (9,)}
ELEMENTS = (1024, 2048, 4096, 8192, 16384)
TILINGS = (
    attention.SHORT,
    attention.LONG,
    Tiling(64, 32, 4, 3),
    Tiling(64, 64, 4, 3),
    Tiling(64, 128, 4, 2),
    Tiling(128, 64, 4, 3),
    Tiling(128, 64, 8, 2, 128),
    Tiling(128, 64, 8, 3),
    Tiling(128, 64, 8, 4),
    Tiling(128, 128, 8, 2),
    Tiling(128, 128, 8, 3),
)
FLOAT32_TILINGS = (attention.FLOAT32, Tiling(32, 64, 4, 2), Tiling(64, 32, 4, 2))


class Case(NamedTuple):
    kernel: str
    shape: str
    inputs: tuple[Tensor, ...]
    reference: Launch  # run in fp32, this gives the right answer
    candidates: dict[str, Launch]
    shipped: str  # the candidate that the encoder uses


def kernel_cases(spec: TowerSpec, device: torch.device, dtype: torch.dtype) -> Iterator[Case]:
    """Attention comes first, since it matters most if the run is cut short."""
    generator = torch.Generator(device).manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    sizes = [tokens * spec.patches_per_token for tokens in TOKENS[device.type]]
    # (count, length, the bound on a segment that a graph of this size has)
    segments = [(1, rows, rows) for rows in sizes]
    if device.type == "cuda":
        segments.append((20, 576, 20 * 576))  # a batch of small images
    if spec.window:
        window = spec.window**2 * spec.patches_per_token
        segments += [(count, window, window) for count in (max(2, n // window) for n in sizes)]
    for count, length, bound in segments:
        yield attention_case(randn(count * length, 3, spec.heads, spec.head_size), length, bound)
    for rows in sizes:
        yield from _row_cases(spec, rows, randn)


def attention_case(qkv: Tensor, length: int, bound: int) -> Case:
    rows, dtype = len(qkv), qkv.dtype
    offsets = torch.arange(0, rows + 1, length, dtype=torch.int32, device=qkv.device)
    segments, shipped = Segments(offsets, length), attention.tiling_for(dtype, bound)

    def tiled(tiling: Tiling) -> Launch:
        # Planned once, at the check, as a tower plans once for all its blocks.
        plan = cache(partial(attention.plan_attention, segments, rows, dtype, tiling))
        return lambda qkv, out: plan()(qkv, out)

    def packed(qkv: Tensor, out: Tensor) -> Tensor:
        q, k, v = qkv.unbind(1)
        return cuda_attention(q, k, v, segments)

    def dense(backend: SDPBackend, qkv: Tensor, out: Tensor) -> Tensor:
        q, k, v = rearrange(qkv, "(n l) three h d -> three n h l d", l=length)
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)

    tilings = FLOAT32_TILINGS if dtype == torch.float32 else TILINGS
    candidates = {_name(tiling): tiled(tiling) for tiling in (*tilings, shipped)}
    if qkv.is_cuda:
        candidates["torch, packed"] = packed
    if not qkv.is_cuda or dtype != torch.float32:
        candidates["flash, dense"] = partial(dense, SDPBackend.FLASH_ATTENTION)
    if qkv.is_cuda and dtype != torch.float32:
        candidates["cudnn, dense"] = partial(dense, SDPBackend.CUDNN_ATTENTION)
    return Case(
        "attention",
        f"{rows // length} x {length}",
        (qkv, _unwritten(qkv[:, 0])),
        lambda qkv, out: attention.attention_reference(qkv, offsets, out),
        candidates,
        _name(shipped),
    )


def _row_cases(spec: TowerSpec, rows: int, randn: Callable[..., Tensor]) -> Iterator[Case]:
    x, shape = randn(rows, spec.width), f"{rows} rows"

    def case(
        kernel: str, inputs: tuple[Tensor, ...], reference: Any, launch: Any, call: Launch
    ) -> Case:
        """`call(function, *inputs)` puts the inputs in the kernel's own order."""
        candidates: dict[str, Launch] = {
            f"elements={count}": partial(call, partial(launch, elements=count))
            for count in (PROGRAM_ELEMENTS, *ELEMENTS)
        }
        plain = candidates[REFERENCE] = partial(call, reference)
        return Case(kernel, shape, inputs, plain, candidates, f"elements={PROGRAM_ELEMENTS}")

    yield case(
        "add_norm",
        (x, randn(*x.shape), randn(spec.width), randn(spec.width), _unwritten(x)),
        *(norm.add_norm_reference, norm.launch_add_norm),
        lambda function, residual, branch, weight, bias, out: function(
            residual, branch, weight, bias if spec.norm == "layer" else None, NORM_EPS, out
        ),
    )
    angles = randn(rows, spec.head_size // 2).float()
    yield case(
        "rope",
        (angles.cos(), angles.sin(), randn(rows, 3, spec.heads, spec.head_size)),
        *(rope.rope_reference, rope.launch_rope),
        lambda function, cos, sin, qkv: function(qkv, cos, sin),
    )
    yield case(
        "activate",
        (hidden := randn(rows, spec.up_width),),
        *(activation.activate_reference, activation.launch_activate),
        lambda function, hidden: function(hidden, spec.activation, spec.gated),
    )
    weight = randn(spec.up_width, spec.width) / math.sqrt(spec.width)
    yield _linear_case(spec, shape, (x, weight, randn(spec.up_width), _unwritten(hidden)))
    if side := spec.position_side:
        yield case(
            "add_positions",
            (randn(side, side, spec.width), randn(rows, 2).float().sigmoid() * (side - 1), x),
            *(positions.add_positions_reference, positions.launch_add_positions),
            lambda function, table, points, x: function(x, table, points),
        )
    edge = math.isqrt(rows) * spec.patch
    picture = (255 * randn(1, 1, edge, edge, spec.channels).float().sigmoid()).to(torch.uint8)
    source = Piece(picture, None).as_patches(spec)
    yield case(
        "write_pixels",
        (randn(spec.channels, 256), _unwritten(randn(rows, spec.patch_features))),
        *(pixels.write_pixels_reference, pixels.write_pixels),
        lambda function, table, out: function(source, table, out),
    )


def _linear_case(spec: TowerSpec, shape: str, inputs: tuple[Tensor, ...]) -> Case:
    """The activation as cuBLASLt's epilogue, where the encoder uses that, beside our kernel."""

    def through(function: Any) -> Launch:
        return lambda x, weight, bias, out: function(
            x, weight, bias, spec.activation, spec.gated, out
        )

    def separately(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> None:
        product = torch.addmm(bias, x, weight.T, out=out)
        activation.launch_activate(product, spec.activation, spec.gated)

    reference = through(activation.linear_activate_reference)
    candidates = {
        "linear_activate": through(activation.linear_activate),
        "addmm, then kernel": separately,
        REFERENCE: reference,
    }
    return Case("linear_activate", shape, inputs, reference, candidates, "linear_activate")


def _name(tiling: Tiling) -> str:
    return f"Tiling{tuple(tiling)}"


def _unwritten(like: Tensor) -> Tensor:
    return like.new_full(like.shape, torch.nan)
