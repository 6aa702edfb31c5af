"""transformers' own tower on the same weights: what `check` and `bench` compare us with."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.base import Adapter, transformers_release
from ..engine.cases import Expected
from ..tower.spec import Grid

FLOAT32_TOLERANCE = 5e-5  # on the worst token's relative error
HALF_PRECISION_FACTOR = 1.5  # on our mean distance from fp32, over transformers' own


class TowerAndHead(nn.Module):
    """Lets transformers' modules be called as a tower that takes grids and returns its tokens."""

    def __init__(self, adapter: Adapter, stock: Any) -> None:
        super().__init__()
        self.stock, self.device, self.dtype = stock, stock.device, stock.dtype
        self._adapter, self.pixel_dtype = adapter, stock.dtype
        if has_bucketed_positions(self.tower) and transformers_release() < (5, 21):
            # These releases round Idefics3's positions to the pixels' dtype. That error would
            # pass for the dtype's own, and loosen our bound, so only the convolution gets a cast.
            self.pixel_dtype = torch.float32
            self.tower.embeddings.patch_embedding.register_forward_pre_hook(
                lambda convolution, inputs: inputs[0].to(convolution.weight.dtype)
            )

    @property
    def tower(self) -> Any:
        return self._adapter.record.tower_in(self.stock)

    def forward(self, pixel_values: Tensor, grid_thw: Tensor, /, **options: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPooling

        pixels = pixel_values.to(self.pixel_dtype)
        tokens = self._adapter.stock_tokens(self.stock, pixels, grid_thw, **options)
        return BaseModelOutputWithPooling(pooler_output=tokens)


def has_bucketed_positions(tower: Any) -> bool:
    """Whether it finds a tile's positions anew on every call, as Idefics3 does."""
    return "patch_attention_mask" in inspect.signature(tower.forward).parameters


def transformers_tower(
    adapter: Adapter,
    weights: Iterable[tuple[str, Tensor]],
    device: torch.device,
    dtype: torch.dtype,
) -> Any:
    stock = adapter.stock_with(((name, w.to(device, dtype)) for name, w in weights), "sdpa")
    # These buffers are in no checkpoint. The frequencies stay fp32, as `from_pretrained` has them.
    for name, module in list(stock.named_modules()):
        if hasattr(module, "inv_freq"):
            stock.set_submodule(name, type(module)(module.config).to(device))
        if (ids := getattr(module, "position_ids", None)) is not None:
            module.position_ids = torch.arange(ids.numel(), device=device).view(ids.shape)
    stock.eval().requires_grad_(False)
    is_called_as_qwen = type(adapter).stock_tokens is Adapter.stock_tokens and not adapter.spec.tile
    return stock if is_called_as_qwen else TowerAndHead(adapter, stock)


def process_images(
    adapter: Adapter, processor: Any, images: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    """transformers' pixels for these pictures, as its tower takes them, and our form of grids."""
    if not (side := adapter.spec.tile):
        batch = processor(list(images), do_resize=True, return_tensors="pt")
        if not adapter.takes_pictures:
            return batch["pixel_values"], batch["image_grid_thw"]
        sides = torch.as_tensor(batch["image_sizes"]) // adapter.spec.patch
        return batch["pixel_values"], nn.functional.pad(sides, (1, 0), value=1)
    # One by one, a picture's tiles need not be told from the next one's, or from padding.
    each = [processor([image], return_tensors="pt")["pixel_values"] for image in images]
    each = [pixels.flatten(0, -4) for pixels in each]
    return torch.cat(each), torch.tensor([(len(tiles), side, side) for tiles in each])


def pixel_shape(adapter: Adapter, grids: Sequence[Grid]) -> tuple[int, ...]:
    """The shape in which transformers' tower takes the pixels of these grids."""
    spec = adapter.spec
    if spec.tile or adapter.takes_pictures:
        frames, heights, widths = zip(*grids, strict=True)
        return sum(frames), spec.channels, max(heights) * spec.patch, max(widths) * spec.patch
    return sum(map(math.prod, grids)), spec.patch_features


def run_transformers(tower: Any, pixel_values: Tensor, grid_thw: Tensor) -> Tensor:
    """Returns [1 + deepstack levels, tokens, width], computed with no TF32 in the convolution."""
    with torch.no_grad(), exact_float32():
        result = tower(pixel_values.to(tower.device, tower.dtype), grid_thw.to(tower.device))
    return torch.stack(tower_outputs(result))


def tower_outputs(result: Any) -> list[Tensor]:
    return [result.pooler_output, *(result.get("deepstack_features") or ())]


def expected_by_transformers(
    exact_tower: Any, tower: Any, pixels: Tensor, grid: Tensor
) -> Expected:
    """The fp32 result of `exact_tower`, with the bound for the dtype of `tower`."""
    exact = run_transformers(exact_tower, pixels, grid)
    expected = Expected(exact, FLOAT32_TOLERANCE, "transformers' fp32 result")
    if tower.dtype == torch.float32:
        return expected
    expected = expected._replace(on_average=True)
    rounding = expected.error_of(run_transformers(tower, pixels, grid))
    return expected._replace(allowed=HALF_PRECISION_FACTOR * rounding)


def check_pass(
    outputs: Iterable[Sequence[Tensor]], expected: Iterable[Expected]
) -> dict[str, float]:
    """Check each call's outputs. Returns the figures of the one that is nearest to its bound."""
    found = [
        {"error": wanted.check(torch.stack(list(levels))), "allowed": wanted.allowed}
        for levels, wanted in zip(outputs, expected, strict=True)
    ]
    return max(found, key=lambda call: call["error"] - call["allowed"])


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn off TF32, in which cuDNN would otherwise run the patch convolution."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
