"""A fast path is trusted only after it has matched plain PyTorch on this device.

Kernels are checked with random weights, alone and in a shallow tower of the real widths: a trained
tower amplifies rounding so unevenly that no bound would be both safe and tight. Each graph is then
checked, with the real weights, against the same kernels run eagerly.
"""

from __future__ import annotations

import logging
import math
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import SelfCheckError, first_line
from ..kernels.registry import REFERENCE, Kernels
from ..kernels.target import Target
from ..tower.layers import Tower
from ..tower.layout import LayoutFormat
from ..tower.random_weights import random_tower
from ..tower.spec import Grid, TowerSpec
from .buffers import Buffers
from .cases import TOWER_TOLERANCE, Expected, stage_case, tolerance_for
from .graphs import Graph
from .items import Item
from .transfer import Transfer

logger = logging.getLogger(__name__)

# Enough rows for the largest tile and a ragged one after it. On a GPU, also enough to fill every
# multiprocessor and to wrap each software pipeline several times.
CHECK_ROWS = {"cuda": 2668, "cpu": 132}


def check_candidate(model: Tower, target: Target, stage: str, name: str) -> None:
    """Raise unless this candidate alone matches the reference. This also compiles it."""
    rows = CHECK_ROWS[model.device.type]
    case, launch_of = stage_case(stage, model.spec, target, model.device, rows)
    case.check(launch_of(name), case.fp32_result())


def check_kernels(
    model: Tower, target: Target, choices: Iterable[Kernels], transfer: Transfer
) -> None:
    """Raise unless each of `choices` matches the reference, on uint8 pictures with padding."""
    device, dtype = model.device, model.dtype
    deepstack = (0,) if model.spec.deepstack_blocks else ()
    spec = replace(model.spec, depth=2, frame_blocks=(1,), deepstack_blocks=deepstack)
    tower = random_tower(spec, model.parts, device, dtype, not target.unpadded_mlp)
    generator = torch.Generator(device).manual_seed(1)
    table = torch.randn(spec.channels, 256, generator=generator, device=device, dtype=dtype)
    grids = [(1, 5 * spec.merge, 7 * spec.merge), (2, 2 * spec.merge, spec.merge)]
    padding = 5
    if spec.tile:
        grids, padding = [spec.smallest_frame] * 2, spec.tokens(spec.smallest_frame)
    items = [Item(_random_frames(spec, grid, generator), grid) for grid in grids]
    tokens, frames = sum(map(spec.tokens, grids)), sum(grid[0] for grid in grids)

    def run(kernels: Kernels, padding: int) -> Tensor:
        layout = LayoutFormat(spec, tokens + padding, frames + padding)
        buffers = Buffers.allocate(layout, device, dtype)
        buffers.poison()
        buffers.fill(items, [table], kernels, transfer)
        buffers.run(tower, kernels)
        if not buffers.out.isfinite().all():
            raise SelfCheckError("the result is not finite")
        return buffers.out[:, :tokens]

    expected = Expected(run(REFERENCE, 0), tolerance_for(TOWER_TOLERANCE, table), "plain PyTorch")
    for kernels in choices:
        expected.check(run(kernels, padding))


def check_graphs(tower: Tower, graphs: Iterable[Graph], transfer: Transfer) -> None:
    """Raise unless every graph, on frames unlike its dummy's, matches an eager run."""
    spec = tower.spec
    generator = torch.Generator(tower.device).manual_seed(0)
    for _, (tokens, _, _), kernels, buffers, replay in graphs:
        height = min(5, tokens)
        grid = (1, height * spec.merge, min(7, tokens // height) * spec.merge)
        if spec.tile:  # every slot is filled, so that no tile's work can be missing from the graph
            grid = spec.grid_for(tokens)
        shape = (math.prod(grid), spec.patch_features)
        pixels = torch.randn(shape, generator=generator, device=tower.device, dtype=tower.dtype)
        buffers.fill([Item(pixels, grid)], [], kernels, transfer)
        buffers.run(tower, kernels)
        out = buffers.out[:, : spec.tokens(grid)]
        # If the weights cause an overflow, both runs give NaN and the graph is not at fault.
        overflowed = ~out.isfinite()
        eager, allowed = out.masked_fill(overflowed, 0), tolerance_for(TOWER_TOLERANCE, out)
        buffers.poison()
        replay()
        expected = Expected(eager, allowed, f"an eager run at {tokens} tokens")
        expected.check(out.masked_fill(overflowed, 0))


def failure_reason(check: Callable[[], None], doing: str) -> str | None:
    """Run `check`, and return why it failed, or None.

    Running out of memory is never a reason to fall back, so it raises, with `doing` in the message.
    """
    try:
        check()
    except Exception as error:
        if not _is_out_of_memory(error):
            logger.debug("a start-up check failed:\n%s", traceback.format_exc())
            return str(error) if isinstance(error, SelfCheckError) else first_line(error)
    else:
        return None
    # This is outside the `except`, since the first error's traceback keeps its allocations alive.
    raise torch.OutOfMemoryError(f"out of memory while {doing}")


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator, the driver and cuBLAS have no error class for it, so match their messages.
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def _random_frames(spec: TowerSpec, grid: Grid, generator: torch.Generator) -> Tensor:
    frames, height, width = grid
    time = 1 if frames == 1 else spec.temporal_patch
    shape = (frames, time, height * spec.patch, width * spec.patch, spec.channels)
    # The frames are returned on the host, where a caller's pictures are.
    return torch.randint(
        256, shape, generator=generator, device=generator.device, dtype=torch.uint8
    ).cpu()
