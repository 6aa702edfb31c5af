from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mm_encoder_graphs.bench import roofline, timing
from mm_encoder_graphs.bench.reference import run_transformers, transformers_tower
from mm_encoder_graphs.checkpoint import open_checkpoint
from tests.support.bench import CPU
from tests.support.models import FAMILIES, random_pixels


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_flop_count_equals_torchs_for_transformers_tower(checkpoint, model_type):
    opened, grids = open_checkpoint(checkpoint(model_type)), [(1, 10, 18), (3, 2, 4)]
    tower = transformers_tower(opened.adapter, opened.weights(), CPU, torch.float32)
    tower.config._attn_implementation = "eager"  # the counter does not know the CPU's fused kernel
    with FlopCounterMode(display=False) as counter:
        run_transformers(tower, random_pixels(model_type, grids), torch.tensor(grids))
    assert roofline.count_flops(opened.adapter, grids) == counter.get_total_flops()


def test_the_rate_is_that_of_one_matmul_of_the_best_size(monkeypatch):
    matmuls = []  # each takes about a millisecond, so that a sample repeats it
    clock = SimpleNamespace(perf_counter=lambda: len(matmuls) / 1024)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(torch, "mm", lambda *given, out: matmuls.append(out))
    monkeypatch.setattr(roofline, "MATRIX_SIDES", {"cpu": (20, 10)})
    assert roofline.matrix_rate(CPU, torch.float32) == 2 * 20**3 * 1024
    assert len(matmuls) > 30
