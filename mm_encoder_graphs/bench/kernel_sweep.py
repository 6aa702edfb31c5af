"""Check and time each kernel alone at a tower's real shapes: its candidates, and baselines."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..checkpoint import open_checkpoint
from ..engine.buffers import as_patches
from ..engine.cases import (
    Case,
    Launch,
    Randn,
    attention_launch,
    nan_like,
    seeded_randn,
    stage_case,
)
from ..errors import first_line
from ..kernels import activation, norm, pixels, positions, rope
from ..kernels.registry import (
    ATTENTION_STAGES,
    CANDIDATES,
    REFERENCE,
    applicable,
    defaults,
    stages_of,
)
from ..kernels.segments import Segments
from ..kernels.target import Target
from ..kernels.triton_support import GPU_PROGRAM_ELEMENTS, why_unusable
from ..tower.layers import target_for
from ..tower.spec import TowerSpec
from .isolation import CANDIDATE_SECONDS, Journal, run_isolated
from .results import Results
from .settings import Settings
from .timing import time_candidates

logger = logging.getLogger(__name__)

# Square numbers. The interpreter needs seconds for what a GPU does in microseconds.
PATCHES = {"cuda": (256, 1024, 4096, 16_384), "cpu": (36,)}
ELEMENTS = (1024, 2048, 4096, 8192, 16384)
LAUNCHES_PER_GRAPH = 20
# Errors that mean only that this GPU cannot run a candidate: cuDNN or FlashAttention has no kernel
# for the shape, or there is too little shared memory.
_UNAVAILABLE = ("out of resource", "No available kernel", "execution plans")


class Column(NamedTuple):
    """One kernel at one shape: a column of the printed table."""

    kernel: str
    shape: str
    case: Case
    candidates: dict[str, Launch]
    shipped: str  # the candidate that an encoder without a table uses


def measure_kernels(settings: Settings, journal: Journal) -> None:
    if reason := why_unusable(settings.device, settings.dtype):
        raise ValueError(f"--kernels cannot run: {reason}")
    spec = open_checkpoint(settings.model, settings.revision, settings.subfolder).adapter.spec
    journal.results["kernels"], journal.limit = [], CANDIDATE_SECONDS[settings.device.type]
    run_isolated(partial(_sweep, spec, settings.dtype), journal)


@torch.no_grad()
def _sweep(spec: TowerSpec, dtype: torch.dtype, journal: Journal) -> None:
    entries = journal.results["kernels"]
    for column in islice(columns_of(spec, journal.device, dtype), len(entries), None):
        logger.info("measuring %s, %s", column.kernel, column.shape)
        entry = {"kernel": column.kernel, "shape": column.shape, "shipped": column.shipped}
        entries.append(entry | {"candidates": _measure(column, journal)})
        journal.save()


def _measure(column: Column, journal: Journal) -> Results:
    kernel, shape, case, candidates, shipped = column
    exact = journal.attempt(f"{kernel}'s fp32 reference", shape, case.fp32_result)
    if exact is None:
        return {}

    def check(name: str) -> Results:
        try:
            return {"error": case.check(candidates[name], exact)}
        except Exception as error:
            if name == shipped or not any(sign in str(error) for sign in _UNAVAILABLE):
                raise
            return {"unavailable": first_line(error)}

    each = partial(journal.attempt_each, during=shape, prefix=f"{kernel} ")
    rows = each({name: partial(check, name) for name in candidates})
    launches = {
        name: [partial(candidates[name], *(x.clone() for x in case.inputs))]
        for name, row in rows.items()
        if "error" in row
    }
    for name, (us,) in time_candidates(launches, journal.device, LAUNCHES_PER_GRAPH, each).items():
        rows[name]["us"] = us
    return {name: row for name, row in rows.items() if "us" in row or "unavailable" in row}


def columns_of(spec: TowerSpec, device: torch.device, dtype: torch.dtype) -> Iterator[Column]:
    """Yield every column. Attention comes first, since it matters most if the run is cut short."""
    randn, target = seeded_randn(device, dtype), target_for(spec, device, dtype, uses_triton=True)
    sizes = sorted({spec.rows_for(spec.tokens_within(count)) for count in PATCHES[device.type]})
    segments = [("frame_attention", 1, rows) for rows in sizes]  # (stage, count, length)
    if spec.tile:
        tile = spec.rows(spec.smallest_frame)
        segments = [("frame_attention", rows // tile, tile) for rows in sizes]
    elif device.type == "cuda":
        segments.append(("frame_attention", 20, 576))  # a batch of small images
    if window := spec.window_rows:
        segments += [("window_attention", max(2, rows // window), window) for rows in sizes]
    for stage, count, length in segments:
        yield _attention(stage, target, randn(count * length, 3, spec.heads, spec.head_dim), length)
    for rows in sizes:
        for stage in (stage for stage in stages_of(target) if stage not in ATTENTION_STAGES):
            case, launch_of = stage_case(stage, spec, target, device, rows)
            candidates = {name: launch_of(name) for name in applicable(stage, target)}
            shipped = defaults(stage, target, rows)[0]
            yield Column(stage, f"{rows} rows", case, candidates, shipped)
        yield from _row_kernels(spec, rows, randn)


def _attention(stage: str, target: Target, qkv: Tensor, length: int) -> Column:
    rows = len(qkv)
    offsets = torch.arange(0, rows + 1, length, dtype=torch.int32, device=qkv.device)
    launch = partial(attention_launch, Segments(offsets, length), qkv)

    def dense(backend: SDPBackend, qkv: Tensor, out: Tensor) -> Tensor:
        q, k, v = rearrange(qkv, "(n l) three h d -> three n h l d", l=length)
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)

    candidates = {name: launch(CANDIDATES[stage][name].run) for name in applicable(stage, target)}
    # These take only segments of one length, so the encoder cannot use them. They show a limit.
    if not qkv.is_cuda or qkv.dtype != torch.float32:
        candidates["flash, dense"] = partial(dense, SDPBackend.FLASH_ATTENTION)
    if qkv.is_cuda and qkv.dtype != torch.float32:
        candidates["cudnn, dense"] = partial(dense, SDPBackend.CUDNN_ATTENTION)
    case = Case((qkv, nan_like(qkv[:, 0])), launch(REFERENCE.frame_attention))
    shipped = defaults(stage, target, rows)[0]
    return Column("attention", f"{rows // length} x {length}", case, candidates, shipped)


def _row_kernels(spec: TowerSpec, rows: int, randn: Randn) -> Iterator[Column]:
    x = randn(rows, spec.width)

    def column(
        kernel: str,
        inputs: tuple[Tensor, ...],
        reference: Any,
        launch: Any,
        call: Callable[..., None],
    ) -> Column:
        """`call(function, *inputs)` puts the inputs in the kernel's order. The last is written."""

        def run(function: Any, *inputs: Tensor) -> Tensor:
            call(function, *inputs)
            return inputs[-1]

        candidates: dict[str, Launch] = {
            f"elements={count}": partial(run, partial(launch, elements=count))
            for count in (GPU_PROGRAM_ELEMENTS, *ELEMENTS)
        }
        plain = candidates["torch"] = partial(run, reference)
        shipped = f"elements={GPU_PROGRAM_ELEMENTS}"
        return Column(kernel, f"{rows} rows", Case(inputs, plain), candidates, shipped)

    yield column(
        "add_norm",
        (x, randn(*x.shape), randn(spec.width), randn(spec.width), nan_like(x)),
        norm.add_norm_reference,
        norm.launch_add_norm,
        lambda function, residual, branch, weight, bias, out: function(
            residual, branch, weight, bias if spec.norm == "layer" else None, spec.norm_eps, out
        ),
    )
    if spec.rope_theta:
        angles = randn(rows, spec.head_dim // 2).float()
        norms = randn(2 * spec.qk_norm, spec.head_dim)
        yield column(
            "rope",
            (angles.cos(), angles.sin(), norms, randn(rows, 3, spec.heads, spec.head_dim)),
            rope.rope_reference,
            rope.launch_rope,
            lambda function, cos, sin, norms, qkv: function(qkv, cos, sin, [*norms], spec.norm_eps),
        )
    parts, hidden = 1 + spec.gated, spec.padded_mlp_width
    yield column(
        "activate",
        (randn(parts, hidden), randn(parts, rows, hidden)),
        activation.activate_reference,
        activation.launch_activate,
        lambda function, biases, out: function(out, list(biases), spec.activation),
    )
    if side := spec.position_side:
        yield column(
            "add_positions",
            (randn(side, side, spec.width), randn(rows, 2).float().sigmoid() * (side - 1), x),
            positions.add_positions_reference,
            positions.launch_add_positions,
            lambda function, table, points, x: function(x, table, points, spec.position_taps),
        )
    side = spec.tile or math.isqrt(rows)
    frames, edge = rows // side**2, side * spec.patch
    picture = (255 * randn(frames, 1, edge, edge, spec.channels).float().sigmoid()).to(torch.uint8)
    source = as_patches(picture, spec)
    yield column(
        "write_pixels",
        (randn(spec.channels, 256), nan_like(x, frames * side**2, spec.patch_features)),
        pixels.write_pixels_reference,
        pixels.write_pixels,
        lambda function, table, out: function(source, table, out),
    )
