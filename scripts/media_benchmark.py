"""Measure sparse video sampling, a window, a cache hit, and the host memory of a long call.

    python scripts/media_benchmark.py seek [--minutes 10] [--size 640x360]
    python scripts/media_benchmark.py cache MODEL
    python scripts/media_benchmark.py memory MODEL [--images 2000 20000]

The inputs are seeded, and written to a temporary folder.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from mm_encoder_graphs import VisionEncoder
from mm_encoder_graphs.bench.whole_call import cache_times, decode_on_one_thread
from mm_encoder_graphs.checkpoint import open_checkpoint

RATE, LOOP_FRAMES, SAMPLES, MIN_SPEED_UP = 30, 600, 4, 5
WINDOW = 4  # seconds
FILES = [("mp4", "libx264"), ("mpegts", "libx264"), ("mp4", "libx265"), ("webm", "libvpx-vp9")]
QUICK_ENCODING = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
}


def write_clip(path: Path, format: str, codec: str, frames: int, width: int, height: int) -> None:
    """A pan over a smooth picture, with the encoder's own key frames, repeated to this length."""
    import av

    coarse = np.random.default_rng(0).integers(0, 256, (24, 96, 3), np.uint8)
    wide = np.asarray(Image.fromarray(coarse).resize((width + LOOP_FRAMES, height)))
    loop = path.with_name("loop")
    with av.open(str(loop), "w", "webm" if format == "webm" else "mp4") as container:
        stream = container.add_stream(codec, RATE, QUICK_ENCODING[codec])
        stream.width, stream.height = width, height
        for step in range(LOOP_FRAMES):
            frame = av.VideoFrame.from_ndarray(wide[:, step : step + width].copy(), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with av.open(str(path), "w", format) as clip:
        for repeat in range(max(1, frames // LOOP_FRAMES)):
            with av.open(str(loop)) as source:
                if repeat == 0:
                    stream = clip.add_stream_from_template(source.streams.video[0], opaque=True)
                for packet in filter(lambda packet: packet.size, source.demux()):
                    shift = round(repeat * LOOP_FRAMES / RATE / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    clip.mux(packet)


def best_seconds(work: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def measure_seeking(minutes: float, size: str) -> None:
    prepare = open_checkpoint("random:qwen2.5-vl-3b").preprocessor().prepare_videos
    width, height = map(int, size.split("x"))
    print(f"{'file':<18} {'decode s':>9} {'sample s':>9} {'speed-up':>9} {'window s':>9}")
    for format, codec in FILES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "clip")
            write_clip(path, format, codec, round(minutes * 60 * RATE), width, height)
            full = best_seconds(partial(decode_on_one_thread, path), 1)
            sparse = best_seconds(partial(prepare, path, max_frames=SAMPLES), 3)
            middle = minutes * 30
            window = best_seconds(partial(prepare, path, start=middle, end=middle + WINDOW), 3)
        verdict = "" if full / sparse >= MIN_SPEED_UP else f"  missed: under {MIN_SPEED_UP}"
        figures = f"{full:>9.2f} {sparse:>9.2f} {full / sparse:>9.1f} {window:>9.3f}"
        print(f"{format:<7}{codec:<11} {figures}{verdict}")


def measure_memory(model: str, path: Path, count: int) -> None:
    """Must run in its own process, since a peak cannot be reset. Linux gives the peak in KiB."""
    with VisionEncoder.from_pretrained(model, "cpu") as encoder:
        encoder.encode_images([path] * 40)
        before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        out = encoder.encode_images([path] * count)
        seconds = time.perf_counter() - began
        growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**10
    result = sum(level.nbytes for level in (out.embeddings, *out.deepstack)) / 2**20
    print(f"{count:>7,} {result:>11,.0f} {growth - result:>11,.0f} {seconds:>8.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    seek, memory = commands.add_parser("seek"), commands.add_parser("memory")
    seek.add_argument("--minutes", type=float, default=10)
    seek.add_argument("--size", default="640x360")
    commands.add_parser("cache").add_argument("model")
    memory.add_argument("model")
    memory.add_argument("--images", type=int, nargs="+", default=[2000, 20_000])
    args = parser.parse_args()
    if args.command == "cache":
        with VisionEncoder.from_pretrained(args.model, cache_bytes=1 << 28) as encoder:
            return print(cache_times(encoder, seconds=5))
    if args.command == "seek":
        torch.set_num_threads(1)
        return measure_seeking(args.minutes, args.size)
    print(f"{'images':>7} {'result MiB':>11} {'beside MiB':>11} {'seconds':>8}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "picture.jpg")
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (448, 448, 3), np.uint8)).save(
            path
        )
        for count in args.images:
            context = multiprocessing.get_context("spawn")
            process = context.Process(target=measure_memory, args=(args.model, path, count))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"the measurement exited with {process.exitcode}")


if __name__ == "__main__":
    main()
