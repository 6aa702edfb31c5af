"""Many callers at once, each with one small image: through `submit`, and with one call each."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import numpy as np
import torch

from ..encoder import VisionEncoder
from ..engine.cases import Expected
from ..engine.transfer import StreamMark
from ..media.prepared import Prepared
from ..output import EncoderOutput, Origin
from .reference import check_pass, pixel_shape
from .results import Results
from .timing import CPU, MIN_ROUNDS, percentiles, sample_for, seconds_of
from .workloads import Call, image_grid, photo

CALLERS, SIDE_TOKENS = 32, 8

Way = Callable[[Prepared], EncoderOutput]


def make_requests(encoder: VisionEncoder) -> tuple[list[Prepared], list[Call]]:
    """A prepared image for each caller, and the patches that transformers makes of it."""
    spec = encoder.adapter.spec
    requests, calls = [], []
    grid = image_grid(spec, SIDE_TOKENS, SIDE_TOKENS)
    shape = pixel_shape(encoder.adapter, [grid])
    options = {"do_resize": False, "return_tensors": "pt"}
    if hasattr(processor := encoder.preprocessor.image_processor, "max_image_size"):
        options["max_image_size"] = {"longest_edge": grid[1] * spec.patch}
    for seed in range(CALLERS):
        image = photo(grid[1] * spec.patch, grid[2] * spec.patch, seed)
        frames = torch.from_numpy(np.array(image))[None, None]
        requests.append(Prepared(frames, grid, Origin("image")))
        pixels = processor([image], **options)["pixel_values"].reshape(shape)
        calls.append(Call(pixels.to(encoder.device, encoder.dtype), (grid,)))
    return requests, calls


def measure_concurrent(
    encoder: VisionEncoder, expect: Callable[[Call], Expected], seconds: float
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
    requests, calls = make_requests(encoder)
    expected, start = [expect(call) for call in calls], Barrier(CALLERS)
    rows: Results = {}
    waits: dict[str, list[list[float]]] = {name: [] for name in ways}
    elapsed, replays = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0)

    def call_for_a_turn(way: Way, request: Prepared) -> list[list[float]]:
        start.wait()
        # On the CPU's clock, since a wait for the whole device would include other callers' work.
        return sample_for(seconds / MIN_ROUNDS / len(ways), [partial(way, request)], CPU)

    def take_turn(name: str) -> None:
        for times in callers.map(partial(call_for_a_turn, ways[name]), requests):
            waits[name] += times

    with ThreadPoolExecutor(CALLERS) as callers:
        for name, way in ways.items():
            outputs = [(out.embeddings, *out.deepstack) for out in callers.map(way, requests)]
            rows[name] = check_pass(outputs, expected)
        for name in [*ways] * MIN_ROUNDS:
            before = encoder.stats().replays
            elapsed[name] += seconds_of(partial(take_turn, name), CPU)
            replays[name] += encoder.stats().replays - before
    for name, row in rows.items():
        row |= percentiles(np.array(waits[name]))
        row["requests_per_s"] = row["samples"] / elapsed[name]
        row["replays_per_request"] = replays[name] / row["samples"]
    return {
        "callers": CALLERS,
        "tokens": encoder.adapter.spec.tokens(requests[0].grid),
        "ways": rows,
    }
