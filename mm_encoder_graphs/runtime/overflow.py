"""Detect float16 overflow. Trained Qwen towers can exceed its largest value, 65,504."""

from collections.abc import Sequence

from torch import Tensor

from ..kernels.target import has_bfloat16
from ..tower.spec import TowerSpec
from .planner import Step
from .staging import Item, rows_of


def refuse_overflow(spec: TowerSpec, step: Step, items: Sequence[Item], out: Tensor) -> None:
    """Raise if finite pixels gave a non-finite result. This waits for the device."""
    if out.isfinite().all():
        return
    first = 0
    for span in step.spans:
        end = first + spec.tokens(span.grid)
        item = items[span.item]
        # NaN in an item's own pixels is not an overflow: that item just gets NaN back.
        had_finite_pixels = (
            not item.pixels.is_floating_point() or item.pixels[rows_of(item, span)].isfinite().all()
        )
        if had_finite_pixels and not out[:, first:end].isfinite().all():
            remedy = "bf16 (dtype='bfloat16')" if has_bfloat16(out.device) else "dtype='float32'"
            number = (item.part_of or span).item
            raise ValueError(f"item {number} overflows float16 in the tower; use {remedy}")
        first = end
