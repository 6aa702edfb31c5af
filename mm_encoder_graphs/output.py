"""What the encoder returns."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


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
        """Return one result for each item. Their tensors are views of this result's."""
        patches = self.grid_thw.prod(1).tolist()
        if not patches:
            return []
        patches_per_token = sum(patches) // len(self.embeddings)
        sizes = [count // patches_per_token for count in patches]
        parts = (tensor.split(sizes) for tensor in (self.embeddings, *self.deepstack))
        # `dataclasses.replace` may have changed the items without updating `origins`.
        origins = self.origins if len(self.origins) == len(sizes) else [Origin()] * len(sizes)
        return [
            EncoderOutput(
                embeddings,
                tuple(deepstack),
                grid[None],
                model_type=self.model_type,
                origins=(origin,),
            )
            for grid, origin, embeddings, *deepstack in zip(
                self.grid_thw, origins, *parts, strict=True
            )
        ]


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
