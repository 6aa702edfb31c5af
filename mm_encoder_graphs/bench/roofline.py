"""The roofline: the least time a call could take, as its FLOPs over the measured matrix rate."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from statistics import median

import torch

from ..adapters.base import Adapter
from ..tower.spec import Grid
from .timing import seconds_of

MATRIX_SIDES = {"cuda": (4096, 8192), "cpu": (1024, 2048)}


def count_flops(adapter: Adapter, grids: Iterable[Grid]) -> int:
    """Count two FLOPs for each multiply-add of the matmuls and of attention, with no padding.

    Each of a head's matrices counts once for each token.
    """
    spec, width, tower = adapter.spec, adapter.spec.width, adapter.skeleton()
    head = (tower.weights[name] for name in tower.head_names)
    block = 4 * width**2 + (3 if spec.gated else 2) * width * spec.mlp_width
    per_patch = spec.patch_features * width + spec.depth * block
    per_token = spec.outputs * sum(weight.numel() for weight in head if weight.ndim in (2, 4))
    window_blocks = sum(map(spec.uses_windows, range(spec.depth)))
    side = spec.window * spec.merge
    total = 0
    for frames, h, w in grids:
        pairs = (spec.depth - window_blocks) * (h * w) ** 2
        if window_blocks:
            pairs += window_blocks * _pairs_along(h, side) * _pairs_along(w, side)
        total += frames * (h * w * per_patch + 2 * width * pairs)
        total += spec.tokens((frames, h, w)) * per_token
    return 2 * total


def _pairs_along(length: int, side: int) -> int:
    """Pairs of positions on one axis that share a window."""
    return length // side * side**2 + (length % side) ** 2


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s of a few square matmuls.

    The inputs are random, since zeros would draw less power and run faster.
    """
    generator, rates = torch.Generator(device).manual_seed(0), []
    for side in MATRIX_SIDES[device.type]:
        x, weight, out = torch.randn(3, side, side, generator=generator, device=device, dtype=dtype)
        matmul = partial(torch.mm, x, weight.T, out=out)
        matmul()  # warm up: the first call also initialises the BLAS library
        # Several milliseconds for each sample make the one wait for the device negligible.
        repeats = 1 + int(0.005 / seconds_of(matmul, device))
        rates.append(2 * side**3 / median(seconds_of(matmul, device, repeats) for _ in range(3)))
    return max(rates)
