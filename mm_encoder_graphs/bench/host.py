"""The figures that need neither a GPU nor the weights: pixels, padding, planning and buffers."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from ..adapters.base import Adapter
from ..checkpoint import open_checkpoint
from ..encoder import VisionEncoder
from ..engine.buffers import Buffers, as_patches
from ..engine.config import CaptureConfig
from ..engine.graphs import Capacity, graph_sizes
from ..engine.items import items_of_call
from ..engine.planner import Planner
from ..errors import SelfCheckError
from ..kernels.pixels import write_pixels_reference
from ..media.preprocess import Preprocessor
from ..tower.layout import LayoutFormat
from ..tower.spec import TowerSpec
from .isolation import Journal
from .results import Results
from .settings import Settings
from .targets import GRAPH_MIB, at_least, at_most
from .timing import CPU, seconds_of, time_in_turns, typical_seconds
from .whole_call import measure_whole_call
from .workloads import photo

PICTURE_SIZE = 1080, 1920
PADDING_RANGE = range(64, 5120 + 1)
LONG_CALLS, LONG_CALL_SLOTS = (1000, 3000, 30_000), 1024  # in images


def measure_host(settings: Settings, journal: Journal) -> None:
    checkpoint = open_checkpoint(settings.model, settings.revision, settings.subfolder)
    adapter, preprocessor = checkpoint.adapter, checkpoint.preprocessor()
    if adapter.spec.tile:
        raise ValueError(f"--host measures frames of many sizes, and {adapter.model_type} has one")
    if adapter.record.holder:
        raise ValueError(
            f"--host measures a tower that has its own head, unlike {adapter.model_type}"
        )
    capacities = [size.capacity for size in graph_sizes(adapter, settings.config)]
    largest = LayoutFormat(adapter.spec, capacities[-1].tokens, capacities[-1].frames)
    buffers = Buffers.allocate(largest, torch.device("meta"), settings.dtype)
    host: Results = {"graphs": len(capacities), "buffer_mib": buffers.nbytes / 2**20}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        host |= ladder_padding(adapter.spec, capacities) | planning_times(adapter, capacities)
        host["long_call_frame_us"] = long_call_time(adapter)
        preparing = partial(preparing_times, adapter, preprocessor, settings.seconds)
        host |= journal.attempt("prepare_images", "1080p", preparing) or {}
        figures, targets = measure_whole_call(adapter, preprocessor, settings.seconds, journal)
    finally:
        torch.set_num_threads(threads)
    journal.results["hardware"]["threads"] = 1
    journal.results["host"] = host | figures
    journal.results["targets"] = [
        at_least("prepare_images over the processor, PIL", host.get("pil_speedup"), 5),
        at_least("prepare_images over the processor, array", host.get("array_speedup"), 5),
        at_most("graphs", host["graphs"], 64),
        at_most("mean padding, %", 100 * host["mean_padding"], 5),
        at_most("worst padding, %", 100 * host["worst_padding"], 12.5),
        at_most("check, plan and layout, seen grid, us", host["seen_grid_us"], 150),
        at_most("check, plan and layout, new grid, us", host["new_grid_us"], 500),
        at_most("buffers, MiB", host["buffer_mib"], GRAPH_MIB),
        at_most("plan a long call, us a frame", host["long_call_frame_us"], 30),
        *targets,
    ]


def ladder_padding(spec: TowerSpec, capacities: Sequence[Capacity]) -> dict[str, float]:
    """Padded over real tokens for one image of each size, log-uniform. Eager runs pad nothing."""
    planner, paddings = Planner(capacities, capacities[-1].tokens, spec), []
    for tokens in PADDING_RANGE:
        (step,) = planner.plan(((1, spec.merge, spec.merge * tokens),))
        paddings.append(0 if step.graph is None else capacities[step.graph].tokens / tokens - 1)
    mean = np.average(paddings, weights=1 / np.array(PADDING_RANGE))
    return {"mean_padding": float(mean), "worst_padding": max(paddings)}


def planning_times(adapter: Adapter, capacities: Sequence[Capacity]) -> dict[str, float]:
    """Medians over all plausible grids of 1,000 to 1,024 tokens: first uncached, then cached."""
    spec = adapter.spec
    planner = Planner(capacities, capacities[-1].tokens, spec)
    formats = [LayoutFormat(spec, capacity.tokens, capacity.frames) for capacity in capacities]

    def host_work(pixels: torch.Tensor, grid_thw: torch.Tensor) -> None:
        grids = tuple(item.grid for item in items_of_call(pixels, grid_thw, spec))
        for step in planner.plan(grids):
            graph = step.graph
            layout = LayoutFormat(spec, step.tokens, 1) if graph is None else formats[graph]
            packed = torch.empty(layout.size, dtype=torch.int32, device="cpu").numpy()
            layout.write(step.grids, packed)

    calls = [
        partial(
            host_work,
            torch.empty(h * w * spec.merge**2, spec.patch_features, device="meta"),
            torch.tensor([[1, h * spec.merge, w * spec.merge]], device="cpu"),
        )
        for h in range(8, 129)
        for w in range(8, 129)
        if 1000 <= h * w <= 1024
    ]
    return {
        key: 1e6 * statistics.median(seconds_of(call, CPU) for call in calls)
        for key in ("new_grid_us", "seen_grid_us")
    }


def long_call_time(adapter: Adapter) -> float:
    """Microseconds a frame to plan images of 1 to 8 tokens, in the worst of the long calls."""
    spec, config = adapter.spec, CaptureConfig(max_items=LONG_CALL_SLOTS)
    capacities = [size.capacity for size in graph_sizes(adapter, config)]
    sizes = np.random.default_rng(0).integers(1, 9, max(LONG_CALLS)).tolist()
    grids = tuple((1, spec.merge, spec.merge * tokens) for tokens in sizes)

    def plan_uncached(count: int) -> None:
        Planner(capacities, capacities[-1].tokens, spec).plan(grids[:count])

    return 1e6 * max(
        statistics.median(seconds_of(partial(plan_uncached, count), CPU) for _ in range(3)) / count
        for count in LONG_CALLS
    )


def preparing_times(adapter: Adapter, preprocessor: Preprocessor, seconds: float) -> Results:
    picture, table = photo(*PICTURE_SIZE), preprocessor.normalisation(is_video=False)
    process = partial(preprocessor.image_processor, return_tensors="pt")
    assert table is not None  # only a model without a processor has no table
    times: Results = {}
    with VisionEncoder(adapter, preprocessor, CPU, torch.bfloat16) as encoder:
        for kind, image in (("pil", picture), ("array", np.array(picture))):
            ours, theirs = partial(encoder.prepare_images, [image]), partial(process, [image])
            expected = theirs()["pixel_values"]
            patches, actual = as_patches(ours()[0].frames, adapter.spec), torch.empty_like(expected)
            write_pixels_reference(patches, table, actual)
            if not torch.equal(actual, expected):
                raise SelfCheckError(f"the patches of a {kind} input differ from the processor's")
            samples = time_in_turns({"prepare": [ours], "processor": [theirs]}, CPU, seconds)
            ms = {name: 1e3 * typical_seconds(found) for name, found in samples.items()}
            times |= {f"{kind}_{name}_ms": value for name, value in ms.items()}
            times[f"{kind}_speedup"] = ms["processor"] / ms["prepare"]
    return times
