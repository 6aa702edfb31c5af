"""Small benchmark runs, and quicker stand-ins for the spawned child that measures."""

import json
import pickle
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from mm_encoder_graphs import CaptureConfig
from mm_encoder_graphs.bench import callers, isolation, roofline, whole_call, workloads
from mm_encoder_graphs.bench.results import new_results
from mm_encoder_graphs.bench.settings import Settings
from mm_encoder_graphs.bench.speed import measure_speed

CPU = torch.device("cpu")
# `bench --json` of release 6967932 wrote this, for the small qwen2_vl in a folder named "model".
STORED_RUN = Path(__file__).parents[1] / "fixtures/bench-run.json"


def stored_run():
    return json.loads(STORED_RUN.read_text())


def measure_here(monkeypatch):
    """Measure in the test's own process, which sees patches and can watch what happens."""

    def without_a_child(measure, journal):
        try:
            pickle.loads(pickle.dumps(measure))(journal)
        except isolation.DeviceLost:
            return False
        return True

    monkeypatch.setattr(isolation, "_supervise", without_a_child)


@contextmanager
def forked_children():
    """Measure in real children that inherit patches and need no imports. Only for a CPU."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        patch.setattr(isolation, "START_METHOD", "fork")
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def shrink(monkeypatch):
    """Keep each workload's form, at a size that takes milliseconds."""
    monkeypatch.setattr(roofline, "MATRIX_SIDES", {"cpu": (128,), "cuda": (1024,)})
    monkeypatch.setattr(callers, "SIDE_TOKENS", 2)
    monkeypatch.setattr(callers, "CALLERS", 8)
    monkeypatch.setattr(whole_call, "PHOTO_SIZE", (60, 80))
    monkeypatch.setattr(whole_call, "CLIP_SIZE", (64, 96))
    monkeypatch.setattr(whole_call, "CACHED_SIZE", (56, 56))
    sizes = {
        "BATCH_IMAGES": 2,
        "BATCH_SIZE": (56, 84),
        "STREAM_CALLS": 2,
        "STREAM_TOKENS": (4, 20),
        "VIDEO_FRAMES": 4,
        "VIDEO_SIZE": (64, 96),
        "JPEG_FILES": 2,
        "JPEG_SIZE": (90, 150),
    }
    for name, value in sizes.items():
        monkeypatch.setattr(workloads, name, value)


def settings_for(model, device="cpu", **changes):
    fields = {
        "mode": "speed",
        "config": CaptureConfig(),
        "dtype": torch.float32,
        "workloads": ("batch",),
        "implementations": ("ours", "transformers"),
        "seconds": 0,
    }
    device = CPU if device == "cpu" else torch.device("cuda", 0)
    return Settings(model=str(model), device=device, **fields | changes)


def results_of(model, measure=measure_speed, path=None, **changes):
    settings = settings_for(model, **changes)
    journal = isolation.Journal(settings.device, new_results(settings), path)
    measure(settings, journal)
    return journal.results


def made_up_results(device="cuda", **workload_times):
    """Results with these times in ms, by workload (`image_64`) and implementation or `floor`."""
    workloads = {
        name.replace("_", "-"): {
            "tokens": 64,
            "floor_ms": times["floor"],
            "contenders": {
                who: {"ms": ms, "floor_share": times["floor"] / ms}
                for who, ms in times.items()
                if who != "floor"
            },
        }
        for name, times in workload_times.items()
    }
    return {
        "format": 1,
        "mode": "speed",
        "model": "model",
        "device": device,
        "dtype": "bfloat16",
        "hardware": {"gpu": "a GPU"},
        "versions": {"torch": "2", "transformers": "5"},
        "matrix_tflops": 100.0,
        "startup": {},
        "workloads": workloads,
    }
