"""A fast path is trusted only after it has matched plain PyTorch on this device.

Kernels are checked on a shallow tower of the real widths with random weights: a trained tower
amplifies rounding so unevenly that no bound would be both safe and tight. Each graph is then
checked, with the real weights, against the same kernels run eagerly.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..adapters.base import Adapter
from ..errors import SelfCheckError
from ..kernels import REFERENCE, Kernels
from ..kernels.attention import LONGEST_SHORT_SEGMENT, tiling_for
from ..tower.layers import Tower
from ..tower.layout import LayoutFormat
from ..tower.random_weights import fill_randomly
from ..tower.spec import Grid, TowerSpec
from .buffers import Buffers
from .engine import Engine
from .pixel_sources import Piece
from .transfer import Transfer

# On each token's relative error after two blocks. Rounding gives a fifth of this or less.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def token_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each token's distance from the expected one, over that one's length."""
    actual, expected = actual.float(), expected.float()
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


def check_kernels(adapter: Adapter, model: Tower, kernels: Kernels, transfer: Transfer) -> None:
    """Raise unless `kernels`, with padding, match the reference. This also compiles them."""
    device, dtype = model.device, model.dtype
    deepstack = (0,) if model.spec.deepstack_blocks else ()
    spec = replace(model.spec, depth=2, frame_blocks=(1,), deepstack_blocks=deepstack)
    tower = Tower(spec, device, dtype)
    generator = torch.Generator(device).manual_seed(0)
    fill_randomly(adapter.weight_views(tower), generator)
    table = torch.randn(spec.channels, 256, generator=generator, device=device, dtype=dtype)

    def run(chosen: Kernels, frames: list[Tensor], grids: list[Grid], longest: int) -> Tensor:
        tokens = sum(spec.tokens(grid) for grid in grids)
        padding = 0 if chosen is REFERENCE else 5
        layout = LayoutFormat(spec, tokens + padding, sum(grid[0] for grid in grids) + padding)
        buffers = Buffers.allocate(layout, device, dtype, longest)
        _poison(buffers)
        engine = Engine(adapter, tower, chosen, transfer, tokens)
        engine.stage(buffers, [Piece(item, table) for item in frames], grids)
        buffers.run(tower, chosen)
        if not buffers.out.isfinite().all():
            raise SelfCheckError("the result is not finite")
        return buffers.out[:, :tokens]

    # A bound on either side of the switch between tilings, so that each one is run.
    bounds = (35, LONGEST_SHORT_SEGMENT)
    tilings = {tiling_for(dtype, bound * spec.patches_per_token): bound for bound in bounds}
    grids = [(1, 5 * spec.merge, 7 * spec.merge), (2, 2 * spec.merge, spec.merge)]
    frames = [_random_frames(spec, grid, generator) for grid in grids]
    expected = run(REFERENCE, frames, grids, bounds[0])
    for bound in tilings.values():
        _compare(run(kernels, frames, grids, bound), expected, "plain PyTorch")


def check_graphs(engine: Engine) -> None:
    """Raise unless every graph, on frames unlike its dummy's, matches an eager run."""
    tower, spec = engine.tower, engine.tower.spec
    generator = torch.Generator(tower.device).manual_seed(0)
    for graph in engine.graphs:
        capacity, buffers = graph.plan.capacity, graph.buffers
        down = min(5, capacity.tokens)
        grid = (1, down * spec.merge, min(7, capacity.tokens // down) * spec.merge)
        shape = (grid[1] * grid[2], spec.patch_features)
        pixels = torch.randn(shape, generator=generator, device=tower.device, dtype=tower.dtype)
        engine.stage(buffers, [Piece(pixels, None)], [grid])
        buffers.run(tower, engine.kernels)
        expected = buffers.out[:, : spec.tokens(grid)].clone()
        _poison(buffers)
        graph.replay()
        # Where the weights themselves overflow, both are NaN and the graph is not at fault.
        lost = ~expected.isfinite()
        actual = buffers.out[:, : spec.tokens(grid)].masked_fill(lost, 0)
        _compare(actual, expected.masked_fill(lost, 0), f"an eager run at {capacity.tokens} tokens")


def _random_frames(spec: TowerSpec, grid: Grid, generator: torch.Generator) -> Tensor:
    frames, height, width = grid
    time = 1 if frames == 1 else spec.temporal_patch
    shape = (frames, time, height * spec.patch, width * spec.patch, spec.channels)
    return torch.randint(
        256, shape, generator=generator, device=generator.device, dtype=torch.uint8
    ).cpu()  # from the host, as a caller's pictures are


def _poison(buffers: Buffers) -> None:
    rows = len(buffers.pixels)
    for part in (
        *buffers.scratch[:3],
        buffers.scratch.wide_as(rows, 3 * buffers.format.spec.width),
    ):
        part.fill_(torch.nan)
    buffers.out.fill_(torch.nan)


def _compare(actual: Tensor, expected: Tensor, baseline: str) -> None:
    worst, allowed = token_errors(actual, expected).max().item(), TOLERANCE[expected.dtype]
    if expected.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        # The application has asked for fp32 products with fp16's precision.
        allowed = max(allowed, TOLERANCE[torch.float16])
    if not worst <= allowed:
        raise SelfCheckError(f"a token differs from {baseline} by {worst:.2g}, over {allowed:g}")
