"""The least time that a call could take: its counted FLOPs over the measured matrix rate."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import torch

from ..tower.spec import Grid, TowerSpec
from ..tuning.timing import median_seconds

MATRIX_SIDES = {"cuda": (4096, 8192), "cpu": (1024, 2048)}


def count_flops(spec: TowerSpec, grids: Iterable[Grid]) -> int:
    """Two for each multiply-add of the matmuls and of attention, with no padding."""
    width, token_width = spec.width, spec.width * spec.patches_per_token
    block = 4 * width**2 + (3 if spec.gated else 2) * width * spec.mlp_width
    per_patch = spec.patch_features * width + spec.depth * block
    per_token = spec.outputs * token_width * (token_width + spec.out_width)
    window_blocks = sum(map(spec.uses_windows, range(spec.depth)))
    side, total = spec.window * spec.merge, 0
    for frames, down, across in grids:
        pairs = (spec.depth - window_blocks) * (down * across) ** 2
        if window_blocks:
            pairs += window_blocks * _pairs_along(down, side) * _pairs_along(across, side)
        total += frames * (down * across * per_patch + 2 * width * pairs)
        total += spec.tokens((frames, down, across)) * per_token
    return 2 * total


def _pairs_along(length: int, side: int) -> int:
    """Pairs of positions on one axis that share a window."""
    return length // side * side**2 + (length % side) ** 2


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s of a few square matmuls. Zeros would draw less power and run faster."""
    generator, rates = torch.Generator(device).manual_seed(0), []
    for side in MATRIX_SIDES[device.type]:
        x, weight, out = torch.randn(3, side, side, generator=generator, device=device, dtype=dtype)
        matmul = partial(torch.mm, x, weight.T, out=out)
        matmul()  # the first one also starts the matrix library
        rates.append(2 * side**3 / median_seconds(matmul, device))
    return max(rates)
