"""Time what `accelerate` spends on each call to see whether the model has changed."""

from __future__ import annotations

import timeit
from collections.abc import Callable

import torch

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.checkpoint.geometries import GEOMETRIES
from mm_encoder_graphs.integrations.transformers.borrowed_weights import BorrowedWeights
from mm_encoder_graphs.integrations.transformers.stock_causes import check_call

DEEPEST = ("qwen2-vl-7b", "qwen2.5-vl-7b", "qwen3-vl-8b", "smolvlm2-2.2b", "siglip-so400m-384")


def change_check(geometry: str) -> Callable[[], None]:
    """One call's check of a published tower, which is frozen so that gradients may be on.

    The weights are never read or written, so they take address space but no memory.
    """
    adapter = adapter_for(*GEOMETRIES[geometry])
    stock = adapter.stock_skeleton("sdpa").bfloat16().to_empty(device="cpu")
    visual = adapter.record.tower_in(stock.eval().requires_grad_(False))
    borrowed, pixels = BorrowedWeights(stock, adapter, on_move=lambda: None), torch.empty(0)

    def check() -> None:
        with borrowed.checked() as tower:
            check_call(pixels, {}, visual.device, visual.dtype, tower.replayed)

    check()  # the first one examines the tower in full
    return check


def main() -> None:
    print(f"{'ms, best of 200 loops of 10':28} no_grad  gradients on")
    for geometry in DEEPEST:
        check, ms = change_check(geometry), []
        for has_gradients in (False, True):
            with torch.set_grad_enabled(has_gradients):
                ms.append(1e3 * min(timeit.repeat(check, number=10, repeat=200)) / 10)
        print(f"{geometry:28} {ms[0]:7.3f} {ms[1]:13.3f}")


if __name__ == "__main__":
    main()
