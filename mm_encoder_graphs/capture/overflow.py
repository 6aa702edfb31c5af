"""Trained Qwen towers can pass float16's largest value, 65,504. That must never pass unseen."""

from torch import Tensor

from ..tower.spec import TowerSpec
from .pixel_sources import Piece
from .planner import Step


def refuse_overflow(spec: TowerSpec, step: Step, pieces: list[Piece], out: Tensor) -> None:
    """Raise if finite pixels gave a result that is not. This waits for the device."""
    if out.isfinite().all():
        return
    first = 0
    for span in step.spans:
        end = first + spec.tokens(span.grid)
        # Floats always come as one piece. An item that brought its own NaN gets NaN back.
        rows = pieces[0].data[first * spec.patches_per_token : end * spec.patches_per_token]
        had_finite_pixels = pieces[0].table is not None or rows.isfinite().all()
        if had_finite_pixels and not out[:, first:end].isfinite().all():
            raise ValueError(
                f"item {span.item} overflows float16 in the tower; use bf16 (dtype='bfloat16')"
            )
        first = end
