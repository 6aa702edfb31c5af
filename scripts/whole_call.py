"""Time a call from files to embeddings beside transformers and qwen_vl_utils, with peak memory.

    python scripts/whole_call.py QWEN_MODEL

The files are those of `bench --host`. The last baseline needs `pip install qwen-vl-utils decord`.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from mm_encoder_graphs import VisionEncoder
from mm_encoder_graphs.bench import whole_call
from mm_encoder_graphs.bench.reference import run_transformers, transformers_tower
from mm_encoder_graphs.bench.timing import seconds_of

FPS, FRAME_TOKENS, RUNS = 2, 768, 5
Call = Callable[[], torch.Tensor]


def calls_of(way: str, encoder: VisionEncoder, paths: list[str]) -> dict[str, Call]:
    """For each kind of file, a call that returns [tokens, width]."""
    spec, preprocessor = encoder.adapter.spec, encoder.preprocessor
    photo_pixels = whole_call.photo_pixels(encoder.adapter)
    frame_pixels = photo_pixels * FRAME_TOKENS // whole_call.PHOTO_TOKENS
    if way == "ours":
        return {
            "photos": lambda: encoder.encode_images(paths, max_pixels=photo_pixels).embeddings,
            "clip": lambda: (
                encoder.encode_videos(paths, fps=FPS, max_pixels=frame_pixels).embeddings
            ),
        }
    weights = encoder.engine.weights.items()
    tower = transformers_tower(encoder.adapter, weights, encoder.device, encoder.dtype)

    def embed(processor: Any, given: Any, **options: Any) -> torch.Tensor:
        batch = processor(given, return_tensors="pt", **options)
        pixels, grids = (batch[name] for name in processor.model_input_names[:2])
        return run_transformers(tower, pixels, grids)[0]

    for_images, for_videos = preprocessor.image_processor, preprocessor.video_processor
    if way == "qwen_vl_utils":
        from qwen_vl_utils import fetch_image, fetch_video

        def fetch_photos() -> torch.Tensor:
            asked = [{"image": path, "max_pixels": photo_pixels} for path in paths]
            return embed(for_images, [fetch_image(x, spec.patch) for x in asked], do_resize=False)

        def fetch_clip() -> torch.Tensor:
            frames = fetch_video({"video": paths[0], "fps": FPS}, spec.patch)
            return embed(for_videos, [frames], do_resize=False, do_sample_frames=False)

        return {"photos": fetch_photos, "clip": fetch_clip}

    def load_photos() -> torch.Tensor:
        size = {"shortest_edge": 1, "longest_edge": photo_pixels}
        return embed(for_images, list(map(Image.open, paths)), size=size)

    def load_clip() -> torch.Tensor:
        from transformers.video_utils import load_video

        frames, _ = load_video(paths[0], fps=FPS, backend="pyav")
        bounded = len(frames) if encoder.adapter.sizes_clips(for_videos) else 1
        size = {"shortest_edge": 1, "longest_edge": bounded * frame_pixels}
        return embed(for_videos, [frames], size=size, do_sample_frames=False)

    return {"photos": load_photos, "clip": load_clip}


def measure(model: str, way: str, kind: str, paths: list[str]) -> str:
    """Must run in its own process, since a peak cannot be reset. Linux gives the peak in KiB."""
    with VisionEncoder.from_pretrained(model) as encoder:
        call = calls_of(way, encoder, paths)[kind]
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        tokens = len(call())
        seconds = statistics.median(seconds_of(call, encoder.device) for _ in range(RUNS))
        growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**10
    return f"{kind:<7}{way:<14}{tokens:>7,}{1e3 * seconds:>8,.0f}{growth:>16,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    model = parser.parse_args().model
    ways = ["ours", "transformers", *filter(find_spec, ["qwen_vl_utils"])]
    # A spawned child inherits its parent's peak, so the files too are written in a child.
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as children,
    ):
        photos = children.submit(whole_call.write_photos, Path(folder)).result()
        clip = children.submit(whole_call.write_clip, Path(folder)).result()
        print(f"{'tokens':>28}{'ms':>8}{'peak host MiB':>16}")
        for kind, paths in ("photos", photos), ("clip", [clip]):
            for way in ways:
                row = children.submit(measure, model, way, kind, list(map(str, paths)))
                print(row.result(), flush=True)


if __name__ == "__main__":
    main()
