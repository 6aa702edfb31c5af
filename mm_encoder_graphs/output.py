"""What the encoder returns."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class EncoderOutput:
    """The tensors belong to the caller: no later call changes them."""

    embeddings: Tensor  # [tokens, width]
    deepstack: tuple[Tensor, ...]  # each [tokens, width]; empty where the model has none
    grid_thw: Tensor  # int64 [items, 3], on the host

    def split(self) -> list[EncoderOutput]:
        """One result per item, as views of this one."""
        patches = self.grid_thw.prod(1).tolist()
        if not patches:
            return []
        patches_per_token = sum(patches) // len(self.embeddings)
        sizes = [count // patches_per_token for count in patches]
        parts = (tensor.split(sizes) for tensor in (self.embeddings, *self.deepstack))
        return [
            EncoderOutput(embeddings, tuple(deepstack), grid[None])
            for grid, embeddings, *deepstack in zip(self.grid_thw, *parts, strict=True)
        ]
