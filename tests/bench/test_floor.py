import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mm_encoder_graphs.bench import floor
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
    assert floor.count_flops(opened.adapter, grids) == counter.get_total_flops()


def test_the_rate_is_that_of_the_best_size(monkeypatch):
    monkeypatch.setattr(floor, "MATRIX_SIDES", {"cpu": (20, 10)})
    monkeypatch.setattr(floor, "median_seconds", lambda launch, device: 0.5)
    assert floor.matrix_rate(CPU, torch.float32) == 2 * 20**3 / 0.5
