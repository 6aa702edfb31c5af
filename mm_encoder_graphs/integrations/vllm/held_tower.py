"""Models whose head lies beside their tower, in `model.model`. This does not import vLLM.

Our module takes the place of both, as `model.visual`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn


class HeldModules(nn.Module):
    """vLLM's tower and head as one module, for the checks that a lone tower gets."""

    def __init__(self, holder: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        for name in names:
            self.add_module(name, holder.get_submodule(name))
        weight = next(self.parameters())
        self.device, self.dtype = weight.device, weight.dtype


class HeldTowerMethods:
    """Comes before vLLM's model class. Without `visual`, the model has kept its own tower."""

    visual: Any

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        if hasattr(self, "visual"):
            held = tuple(
                f"model.{name}." for name in self.visual.encoder.adapter.record.held_modules
            )
            weights = (
                (f"visual.{key.removeprefix('model.')}" if key.startswith(held) else key, tensor)
                for key, tensor in weights
            )
        return super().load_weights(weights)  # type: ignore[misc]

    def _process_image_input(self, image_input: Any) -> Sequence[Tensor]:
        if image_input["type"] != "pixel_values" or not hasattr(self, "visual"):
            return super()._process_image_input(image_input)  # type: ignore[misc]
        spec = self.visual.encoder.adapter.spec
        # vLLM calls a tile a patch. Its processor makes only whole tiles, so no mask is needed.
        grids = [(tiles, spec.tile, spec.tile) for tiles in image_input["num_patches"].tolist()]
        return self.visual(image_input["pixel_values"], grids).split(list(map(spec.tokens, grids)))
