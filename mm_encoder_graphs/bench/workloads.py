"""The seeded inputs that every implementation gets."""

from __future__ import annotations

import math
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..adapters.base import Adapter
from ..media.preprocess import Preprocessor
from ..tower.spec import Grid, TowerSpec
from .reference import pixel_shape, process_images

BATCH_IMAGES, BATCH_SIZE = 20, (336, 336)  # sizes are (height, width)
STREAM_CALLS, STREAM_TOKENS = 16, (64, 2048)
VIDEO_FRAMES, VIDEO_SIZE = 32, (360, 640)
JPEG_FILES, JPEG_SIZE = 4, (1080, 1920)
TILE_TOKENS = 64


class Call(NamedTuple):
    """With a `path`, the call starts from that file, and the other fields describe it."""

    pixels: Tensor  # normalised patches or tiles, on the device and in the model's dtype
    grids: tuple[Grid, ...]
    path: Path | None = None


def photo(height: int, width: int, seed: int = 0) -> Image.Image:
    """A picture of smooth shapes under noise, so that a JPEG decoder has both to work on."""
    generator = np.random.default_rng(seed)
    coarse = generator.integers(0, 240, (height // 24 + 1, width // 24 + 1, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + generator.integers(0, 16, (height, width, 1), np.uint8))


def pixels_of_file(
    adapter: Adapter, preprocessor: Preprocessor, path: Path
) -> tuple[Tensor, Tensor]:
    """A file's pixels and their grid, computed with transformers alone."""
    with Image.open(path) as picture:
        return process_images(adapter, preprocessor.image_processor, [picture])


def make_calls(
    name: str,
    adapter: Adapter,
    preprocessor: Preprocessor,
    device: torch.device,
    dtype: torch.dtype,
    folder: Path,
) -> list[Call]:
    """One pass of a workload. Its files, if it has any, are written in `folder`."""
    generator, calls = torch.Generator("cpu").manual_seed(0), []
    if name == "jpeg":
        for index in range(JPEG_FILES):
            photo(*JPEG_SIZE, seed=index).save(path := folder / f"{index}.jpg", quality=90)
            pixels, grid_thw = pixels_of_file(adapter, preprocessor, path)
            calls.append(Call(pixels.to(device, dtype), (tuple(grid_thw[0].tolist()),), path))
        return calls
    for grids in workload_grids(name, adapter.spec, preprocessor):
        pixels = torch.randn(pixel_shape(adapter, grids), generator=generator)
        calls.append(Call(pixels.to(device, dtype), grids))
    return calls


def workload_grids(
    name: str, spec: TowerSpec, preprocessor: Preprocessor
) -> list[tuple[Grid, ...]]:
    if name == "batch":
        return [(preprocessor.prepare_images([photo(*BATCH_SIZE)])[0].grid,) * BATCH_IMAGES]
    if name == "video":
        frames = np.zeros((VIDEO_FRAMES, *VIDEO_SIZE, 3), np.uint8)
        return [(preprocessor.prepare_videos([frames])[0].grid,)]
    if name == "stream":
        rng = random.Random(0)
        counts = [1 + int(3 * rng.random()) for _ in range(STREAM_CALLS)]
        return [tuple(_random_grid(spec, rng) for _ in range(count)) for count in counts]
    side = math.isqrt(int(name.removeprefix("image-")))
    return [(image_grid(spec, side, side),)]


def image_grid(spec: TowerSpec, token_rows: int, token_columns: int) -> Grid:
    """One frame of this size. For tiles, about as many tokens, at TILE_TOKENS or more a tile."""
    if spec.tile:
        each = max(TILE_TOKENS, spec.tokens(spec.smallest_frame))
        return max(1, round(token_rows * token_columns / each)), spec.tile, spec.tile
    return 1, token_rows * spec.merge, token_columns * spec.merge


def _random_grid(spec: TowerSpec, rng: random.Random) -> Grid:
    """A grid that is log-uniform in tokens, and in aspect ratio between 1:2 and 2:1."""
    min_tokens, max_tokens = STREAM_TOKENS
    tokens, aspect = min_tokens * (max_tokens / min_tokens) ** rng.random(), 2 ** rng.uniform(-1, 1)
    token_rows = round(math.sqrt(tokens / aspect))
    return image_grid(spec, token_rows, round(tokens / token_rows))
