"""What the encoder returns."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Origin(NamedTuple):
    """What a prompt must know of an item beyond its grid. Of bare patches, nothing is known."""

    kind: str | None = None  # "image" or "video"
    timestamps: Tensor | None = None  # float64 [sampled frames], in seconds after the first frame
    duration: float | None = None  # of the whole video, in seconds


@dataclass(frozen=True, eq=False)
class EncoderOutput:
    """The tensors belong to the caller: no later call changes them."""

    embeddings: Tensor  # [tokens, width]
    deepstack: tuple[Tensor, ...]  # each [tokens, width]; empty where the model has none
    grid_thw: Tensor  # int64 [items, 3], on the host
    _: KW_ONLY
    model_type: str | None = None
    origins: tuple[Origin, ...] = ()  # one for each item, or none at all

    @property
    def timestamps(self) -> Tensor | None:
        """Each sampled frame's, video after video. None unless every item has them."""
        times = [origin.timestamps for origin in self.origins if origin.timestamps is not None]
        return torch.cat(times) if times and len(times) == len(self.origins) else None

    def split(self) -> list[EncoderOutput]:
        """One result per item, as views of this one."""
        patches = self.grid_thw.prod(1).tolist()
        if not patches:
            return []
        patches_per_token = sum(patches) // len(self.embeddings)
        sizes = [count // patches_per_token for count in patches]
        parts = (tensor.split(sizes) for tensor in (self.embeddings, *self.deepstack))
        # `dataclasses.replace` may have changed the items, and left their origins behind.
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
