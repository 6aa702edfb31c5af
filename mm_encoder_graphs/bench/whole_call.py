"""What a call costs beside the tower: decoding files, a cache hit, and `accelerate`'s check."""

from __future__ import annotations

import io
import os
import timeit
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from ..adapters import adapter_for
from ..adapters.base import Adapter
from ..checkpoint import random_weights
from ..encoder import VisionEncoder
from ..errors import SelfCheckError
from ..integrations.transformers.borrowed_weights import BorrowedWeights
from ..integrations.transformers.stock_causes import check_call
from ..media.preprocess import Preprocessor
from .isolation import Journal
from .results import Results
from .targets import at_least, at_most
from .timing import CPU, Action, time_in_turns, typical_seconds
from .workloads import photo

PHOTOS, PHOTO_SIZE, PHOTO_TOKENS = 8, (3000, 4000), 1024
CLIP_FRAMES, CLIP_SIZE, CLIP_RATE, CLIP_BITS_PER_PIXEL = 240, (1080, 1920), 30, 0.13  # 8 Mbit/s
CACHED_SIZE = 448, 448
SMALL_TOWER = {"depth": 2, "embed_dim": 160, "num_heads": 2, "mlp_ratio": 1, "hidden_size": 64}
MAX_CORES = 4
PHOTO_SPEED, CLIP_SPEED = 0.55, 0.85  # for each core, over a bare decode on one
HIT_SPEEDUP, CHECK_MS = 5, 0.2


def measure_whole_call(
    adapter: Adapter, preprocessor: Preprocessor, seconds: float, journal: Journal
) -> tuple[Results, list[Results]]:
    """The figures, and their targets. This sets torch's number of threads."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(MAX_CORES, usable or 1)
    torch.set_num_threads(cores)
    work = {
        "photos": partial(photo_times, adapter, preprocessor, seconds),
        "cache": partial(small_tower_cache_times, seconds),
        "change check": partial(change_check_time, adapter),
    }
    if find_spec("av") and preprocessor.supports("video"):
        work["clip"] = partial(clip_times, preprocessor, seconds)
    found: Results = {"cores": cores}
    for figures in journal.attempt_each(work, "the whole call").values():
        found |= figures
    on_cores = f"on {cores} cores, over a bare decode on one"
    return found, [
        at_least(f"12 MP JPEGs {on_cores}", found.get("photos_speedup"), PHOTO_SPEED * cores),
        at_least(f"1080p H.264 {on_cores}", found.get("clip_speedup"), CLIP_SPEED * cores),
        at_least("a cache hit over a miss, small tower", found.get("cache_speedup"), HIT_SPEEDUP),
        at_most("accelerate's check for changes, ms", found.get("change_check_ms"), CHECK_MS),
    ]


def write_photos(folder: Path) -> list[Path]:
    paths = [folder / f"{number}.jpg" for number in range(PHOTOS)]
    for seed, path in enumerate(paths):
        photo(*PHOTO_SIZE, seed=seed).save(path, quality=90)
    return paths


def write_clip(folder: Path) -> Path:
    """A pan under changing grain, with x264's own B-frames and only one key frame."""
    import av

    (height, width), path = CLIP_SIZE, folder / "clip.mp4"
    wide = np.asarray(photo(height, width + 3 * CLIP_FRAMES)) // 8 * 7
    generator = np.random.default_rng(0)
    grain = generator.integers(0, 8, (2 * height, width, 1), np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", CLIP_RATE, {"preset": "veryfast"})
        stream.height, stream.width = CLIP_SIZE
        stream.bit_rate = round(CLIP_BITS_PER_PIXEL * height * width * CLIP_RATE)
        for step, top in enumerate(generator.integers(height, size=CLIP_FRAMES)):
            picture = wide[:, 3 * step : 3 * step + width] + grain[top : top + height]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())
    return path


def photo_pixels(adapter: Adapter) -> int:
    return PHOTO_TOKENS * (adapter.spec.patch * adapter.spec.merge) ** 2


def photo_times(adapter: Adapter, preprocessor: Preprocessor, seconds: float) -> Results:
    def decode() -> None:
        for path in paths:
            with Image.open(path) as image:
                image.load()

    with TemporaryDirectory() as folder:
        paths = write_photos(Path(folder))
        prepare = partial(preprocessor.prepare_images, paths, max_pixels=photo_pixels(adapter))
        return _side_by_side("photos", {"decode": decode, "prepare": prepare}, seconds)


def clip_times(preprocessor: Preprocessor, seconds: float) -> Results:
    with TemporaryDirectory() as folder:
        path = write_clip(Path(folder))
        prepare = partial(preprocessor.prepare_videos, [path], fps=2)
        decode = partial(decode_on_one_thread, path)
        return _side_by_side("clip", {"decode": decode, "prepare": prepare}, seconds)


def decode_on_one_thread(path: Path) -> None:
    import av

    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        for _ in container.decode(video=0):
            pass


def small_tower_cache_times(seconds: float) -> Results:
    """The smaller the tower and the picture, the less a hit saves."""
    adapter = adapter_for("qwen2_vl", SMALL_TOWER)
    with VisionEncoder(adapter, Preprocessor(adapter), CPU, torch.float32) as encoder:
        encoder.load_weights(random_weights(adapter, torch.float32))
        encoder.capture()
        encoder.engine.cache.max_bytes = 1 << 20
        return cache_times(encoder, seconds)


def cache_times(encoder: VisionEncoder, seconds: float) -> Results:
    photo(*CACHED_SIZE).save(file := io.BytesIO(), "JPEG", quality=90)
    serials, seen = count(), [b""]

    def miss() -> torch.Tensor:
        seen[0] = file.getvalue() + b"%d" % next(serials)  # decoders ignore what follows the end
        return hit()

    def hit() -> torch.Tensor:
        return encoder.encode_images(seen).embeddings

    if not torch.equal(miss(), hit()) or not encoder.stats().cache_hits:
        raise SelfCheckError("a picture that came again did not get its result from the cache")
    return _side_by_side("cache", {"miss": miss, "hit": hit}, seconds, encoder.device)


def change_check_time(adapter: Adapter) -> Results:
    """The best of many loops, so with warm caches. The weights take no memory: none is touched."""
    stock = adapter.stock_skeleton("sdpa").bfloat16().to_empty(device="cpu")
    visual = adapter.record.tower_in(stock.eval())
    borrowed, pixels = BorrowedWeights(stock, adapter, on_move=lambda: None), torch.empty(0)

    def check() -> None:
        with borrowed.checked() as tower:
            check_call(pixels, {}, visual.device, visual.dtype, tower.replayed)

    with torch.no_grad():
        return {"change_check_ms": 1e3 * min(timeit.repeat(check, number=10, repeat=100)) / 10}


def _side_by_side(
    name: str, actions: dict[str, Action], seconds: float, device: torch.device = CPU
) -> Results:
    """`actions` has the baseline first, and then ours."""
    samples = time_in_turns({key: [action] for key, action in actions.items()}, device, seconds)
    ms = {f"{name}_{key}_ms": 1e3 * typical_seconds(samples[key]) for key in actions}
    baseline, ours = ms.values()
    return ms | {f"{name}_speedup": baseline / ours}
