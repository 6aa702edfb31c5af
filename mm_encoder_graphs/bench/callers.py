"""Many callers at once, each with one small image: through `submit`, and with one call each."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import numpy as np
import torch
from torch import Tensor

from ..encoder import VisionEncoder
from ..engine.transfer import StreamMark
from ..media.prepared import Prepared
from ..output import EncoderOutput, Origin
from .reference import pixel_shape
from .report import Results
from .timing import MIN_ROUNDS
from .workloads import Call, image_grid, photo

CALLERS, SIDE_TOKENS = 32, 8

Way = Callable[[Prepared], EncoderOutput]
Check = Callable[[Sequence[Callable[[], Sequence[Tensor]]]], dict[str, float]]


def make_requests(encoder: VisionEncoder) -> tuple[list[Prepared], list[Call]]:
    """A prepared image for each caller, and the patches that transformers makes of it."""
    spec = encoder.adapter.spec
    requests, calls = [], []
    grid = image_grid(spec, SIDE_TOKENS, SIDE_TOKENS)
    options = {"do_resize": False, "return_tensors": "pt"}
    if hasattr(processor := encoder.preprocessor.image_processor, "max_image_size"):
        options["max_image_size"] = {"longest_edge": grid[1] * spec.patch}
    for seed in range(CALLERS):
        image = photo(grid[1] * spec.patch, grid[2] * spec.patch, seed)
        frames = torch.from_numpy(np.array(image))[None, None]
        requests.append(Prepared(frames, grid, Origin("image")))
        pixels = processor([image], **options)["pixel_values"].view(pixel_shape(spec, [grid]))
        calls.append(Call(pixels.to(encoder.device, encoder.dtype), (grid,)))
    return requests, calls


def measure_concurrent(
    encoder: VisionEncoder, requests: Sequence[Prepared], check: Check, seconds: float
) -> Results:
    """Each caller sends its next request as soon as it has the last one's result."""

    def direct(request: Prepared) -> EncoderOutput:
        out = encoder.encode_images([request])
        StreamMark(encoder.device).wait_on_host()
        return out

    ways: dict[str, Way] = {
        "submit": lambda request: encoder.submit([request]).result(),
        "direct": direct,
    }
    latencies: dict[str, list[float]] = {name: [] for name in ways}
    elapsed, replays = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0)
    with ThreadPoolExecutor(len(requests)) as callers:
        checks = {
            name: check([partial(_levels, out) for out in callers.map(way, requests)])
            for name, way in ways.items()
        }
        for _ in range(MIN_ROUNDS):
            for name, way in ways.items():
                before, began = encoder.stats().replays, time.perf_counter()
                end = began + seconds / MIN_ROUNDS / len(ways)
                call = partial(_call_until, end, Barrier(len(requests)), way)
                latencies[name] += [each for times in callers.map(call, requests) for each in times]
                elapsed[name] += time.perf_counter() - began
                replays[name] += encoder.stats().replays - before

    def row(name: str) -> Results:
        count = len(latencies[name])
        p50, p99 = np.percentile(1e3 * np.array(latencies[name]), (50, 99)).tolist()
        return {
            "requests_per_s": count / elapsed[name],
            "p50_ms": p50,
            "p99_ms": p99,
            "samples": count,
            "replays_per_request": replays[name] / count,
            **checks[name],
        }

    tokens = encoder.adapter.spec.tokens(requests[0].grid)
    return {"callers": len(requests), "tokens": tokens, "ways": {name: row(name) for name in ways}}


def _levels(out: EncoderOutput) -> Sequence[Tensor]:
    return out.embeddings, *out.deepstack


def _call_until(end: float, start: Barrier, way: Way, request: Prepared) -> list[float]:
    start.wait()
    times = [time.perf_counter()]
    while len(times) == 1 or times[-1] < end:
        way(request)
        times.append(time.perf_counter())
    return np.diff(times).tolist()
