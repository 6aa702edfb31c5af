"""What the encoder returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .identity import Identity


class Origin(NamedTuple):
    """What a prompt needs to know about an item besides its grid. Unknown for raw patches."""

    kind: str | None = None  # "image" or "video"
    timestamps: Tensor | None = None  # float64 [sampled frames], in seconds after the first frame
    duration: float | None = None  # the whole video's length in seconds
    tiles: tuple[int, int] | None = None  # a tiled picture's rows and columns; zeros if it is uncut


@dataclass(frozen=True, eq=False)
class EncoderOutput:
    """The result of encoding a list of images or videos (items).

    `embeddings` holds the tokens of all items, concatenated in the caller's order; `split()`
    separates them. `deepstack` holds the same tokens' features from intermediate blocks, in models
    such as Qwen3-VL. `grid_thw` gives each item's (frames, height, width) in patches; each tile of
    a picture is a frame.

    The tensors belong to the caller: no later call changes them.
    """

    embeddings: Tensor  # [tokens, width]
    deepstack: tuple[Tensor, ...]  # each [tokens, width]; empty where the model has none
    grid_thw: Tensor  # int64 [items, 3], on the host
    _: KW_ONLY
    model_type: str | None = None
    identity: Identity | None = None  # of the weights that made it
    origins: tuple[Origin, ...] = ()  # one for each item, or none at all

    @property
    def timestamps(self) -> Tensor | None:
        """Each sampled frame's time in seconds, video by video. None unless all items have them."""
        times = [origin.timestamps for origin in self.origins if origin.timestamps is not None]
        return torch.cat(times) if times and len(times) == len(self.origins) else None

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Return the result with `Tensor.to` applied to the embeddings and the deepstack.

        Grids and timestamps stay on the host. Raises ValueError if a value overflows the new dtype.
        """
        levels = [level.to(*args, **kwargs) for level in (self.embeddings, *self.deepstack)]
        for old, new in zip((self.embeddings, *self.deepstack), levels, strict=True):
            _check_conversion(old, new)
        return replace(self, embeddings=levels[0], deepstack=tuple(levels[1:]))

    def split(self) -> list[EncoderOutput]:
        """Return one result for each item. Each is a copy, and holds nothing of the others."""
        return [replace(item, **_copied_tensors(item)) for item in views_of(self)]

    def __getstate__(self) -> dict[str, Any]:
        # The levels are views of one tensor, which pickle would write whole for each of them.
        return vars(self) | _copied_tensors(self)


def _copied_tensors(output: EncoderOutput) -> dict[str, Any]:
    return {
        "embeddings": output.embeddings.clone(),
        "deepstack": tuple(level.clone() for level in output.deepstack),
        "grid_thw": output.grid_thw.clone(),
    }


def views_of(output: EncoderOutput, counts: Sequence[int] | None = None) -> list[EncoderOutput]:
    """Cut a result into runs of `counts` items, or into single ones, that share its memory."""
    patches = [0, *output.grid_thw.prod(1).cumsum(0).tolist()]
    items = len(patches) - 1
    # `dataclasses.replace` may have changed the items without updating `origins`.
    origins = output.origins if len(output.origins) == items else (Origin(),) * items
    views = []
    for start, end in pairwise(accumulate(counts or [1] * items, initial=0)):
        per_token = patches[-1] // len(output.embeddings)
        rows = slice(patches[start] // per_token, patches[end] // per_token)
        views.append(
            EncoderOutput(
                output.embeddings[rows],
                tuple(level[rows] for level in output.deepstack),
                output.grid_thw[start:end],
                model_type=output.model_type,
                identity=output.identity,
                origins=origins[start:end],
            )
        )
    return views


def _check_conversion(old: Tensor, new: Tensor) -> None:
    if new.dtype == old.dtype:
        return
    if not new.is_floating_point():
        raise ValueError(f"embeddings need a floating-point dtype, not {new.dtype}")
    # Trained towers give values too large for float16 and float8. This check waits for the device.
    limit = torch.finfo(new.dtype).max
    if limit < 1e38 and old.numel() and not old.is_meta:
        # torch has no reductions for float8, so widen first, in blocks to keep the copies small.
        wide = torch.float64 if old.dtype == torch.float64 else torch.float32
        blocks = (block.to(wide).nan_to_num(0, 0, 0) for block in old.detach().split(4096))
        largest = torch.stack([block.abs().max() for block in blocks]).max().item()
        if largest > limit:
            raise ValueError(f"a value of {largest:g} overflows {new.dtype}; use torch.bfloat16")
