"""Small benchmark runs."""

import torch

from mm_encoder_graphs import CaptureConfig
from mm_encoder_graphs.bench import callers, floor, workloads
from mm_encoder_graphs.bench.report import Report
from mm_encoder_graphs.bench.settings import Settings
from mm_encoder_graphs.bench.side_by_side import measure_side_by_side

CPU = torch.device("cpu")


def shrink(monkeypatch):
    """Keep each workload's form, at a size that takes milliseconds."""
    monkeypatch.setattr(floor, "MATRIX_SIDES", {"cpu": (128,), "cuda": (1024,)})
    monkeypatch.setattr(callers, "SIDE_TOKENS", 2)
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
        "config": CaptureConfig(),
        "dtype": torch.float32,
        "workloads": ("batch",),
        "contenders": ("ours", "transformers"),
        "seconds": 0,
    }
    device = CPU if device == "cpu" else torch.device("cuda", 0)
    return Settings(str(model), None, device=device, **fields | changes)


def side_by_side(model, path=None, **changes):
    settings = settings_for(model, **changes)
    return measure_side_by_side(settings, Report("speed", settings, path))


def made_up_results(device="cuda", **workload_times):
    """Results with these times in ms, by workload (`image_64`) and contender or `floor`."""
    workloads = {
        name.replace("_", "-"): {
            "tokens": 64,
            "floor_ms": times["floor"],
            "contenders": {
                contender: {"ms": ms, "floor_share": times["floor"] / ms}
                for contender, ms in times.items()
                if contender != "floor"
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
