"""Compare the whole path, from pictures to embeddings, with transformers' processor and tower."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from ..checkpoint import Checkpoint
from ..encoder import VisionEncoder
from ..output import EncoderOutput
from ..tower.spec import Grid
from .reference import expected_by_transformers, pixel_shape, process_images, transformers_tower


class Comparison(NamedTuple):
    case: str
    tokens: int
    error: float
    allowed: float

    @property
    def matches(self) -> bool:
        return self.error <= self.allowed  # false for NaN


class TransformersReference:
    """Holds transformers' tower in fp32, and in the encoder's dtype if that differs."""

    def __init__(self, encoder: VisionEncoder, checkpoint: Checkpoint) -> None:
        weights = list(checkpoint.weights())
        towers = {
            dtype: transformers_tower(checkpoint.adapter, weights, encoder.device, dtype)
            for dtype in {torch.float32, encoder.dtype}
        }
        self._exact_tower, self._tower = towers[torch.float32], towers[encoder.dtype]

    def compare(self, case: str, out: EncoderOutput, pixels: Tensor, grid: Tensor) -> Comparison:
        ours, tokens = torch.stack([out.embeddings, *out.deepstack]), len(out.embeddings)
        if not torch.equal(out.grid_thw, grid):
            return Comparison(case, tokens, torch.inf, 0.0)
        expected = expected_by_transformers(self._exact_tower, self._tower, pixels, grid)
        return Comparison(case, tokens, expected.error_of(ours), expected.allowed)


def compare_with_transformers(
    encoder: VisionEncoder, checkpoint: Checkpoint, progress: bool = False
) -> list[Comparison]:
    reference = TransformersReference(encoder, checkpoint)
    total = 4 if encoder.adapter.record.processors.video_class else 3
    cases = tqdm(_cases(encoder, checkpoint), "checking", total=total, disable=not progress)
    return [reference.compare(*case) for case in cases]


def _cases(
    encoder: VisionEncoder, checkpoint: Checkpoint
) -> Iterator[tuple[str, EncoderOutput, Tensor, Tensor]]:
    """Our result for each case, with the patches and grid that transformers makes for it.

    Where raw pictures are refused, the patches are random, on grids that are given in tokens.
    A tower that takes tiles gets its own size of frame.
    """
    spec = checkpoint.adapter.spec
    processors, generator = checkpoint.preprocessor(), torch.Generator().manual_seed(0)

    def frames(count: int, height: int, width: int) -> Tensor:
        coarse = torch.rand(count, 3, height // 12, width // 12, generator=generator)
        smooth = F.interpolate(coarse, (height, width), mode="bilinear")
        return (smooth * 255).to(torch.uint8).permute(0, 2, 3, 1)

    def patches(images: list[Tensor]) -> tuple[Tensor, Tensor]:
        return process_images(checkpoint.adapter, processors.image_processor, images)

    def random_patches(*grids: Grid) -> tuple[EncoderOutput, Tensor, Tensor]:
        grid = torch.tensor(grids)
        grid[:, 1:] = spec.tile or grid[:, 1:] * spec.merge
        pixels = torch.randn(pixel_shape(checkpoint.adapter, grid.tolist()), generator=generator)
        return encoder(pixels, grid), pixels, grid

    if processors.supports("image"):
        one = [frames(1, 500, 700)[0]]
        yield "one image", encoder.encode_images(one), *patches(one)
        # Narrow pictures have few tiles.
        sizes = ((330, 60), (60, 900)) if spec.tile else ((330, 200), (60, 900), (100, 100))
        mixed = [frames(1, *size)[0] for size in sizes]
        yield "mixed images", encoder.encode_images(mixed), *patches(mixed)
        yield "float patches", encoder(*patches(mixed[:2])), *patches(mixed[:2])
    else:
        yield "image patches", *random_patches((1, 16, 22))
        yield "mixed patches", *random_patches((1, 10, 6), (1, 2, 28), (1, 3, 3))
        yield "one token", *random_patches((1, 1, 1))
    if processors.supports("video"):
        video = frames(5, 130, 200)
        options = {"do_resize": True, "do_sample_frames": False, "return_tensors": "pt"}
        batch = processors.video_processor([video], **options)
        ours = encoder.encode_videos([video])
        yield "video", ours, batch["pixel_values_videos"], batch["video_grid_thw"]
    elif checkpoint.adapter.record.processors.video_class:
        yield "video patches", *random_patches((3, 4, 6))
