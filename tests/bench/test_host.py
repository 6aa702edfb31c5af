import pytest
import torch

from mm_encoder_graphs.bench import host
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.engine.graphs import Capacity
from mm_encoder_graphs.media.preprocess import Preprocessor
from mm_encoder_graphs.tower import layout
from tests.support.bench import results_of, shrink


def padding(budgets):
    spec = open_checkpoint("random:qwen2-vl-2b").adapter.spec
    return host.ladder_padding(spec, [Capacity(budget, 64, 64) for budget in budgets])


def test_padding_is_log_uniform_and_over_real_tokens(monkeypatch):
    monkeypatch.setattr(host, "PADDING_RANGE", range(2, 6))
    # 2 tokens are padded by 100% and 3 by a third; 4 fit, and 5 run eagerly.
    mean = (1 / 2 + 1 / 9) / (1 / 2 + 1 / 3 + 1 / 4 + 1 / 5)
    assert padding([4]) == pytest.approx({"mean_padding": mean, "worst_padding": 1})


def test_new_grids_miss_the_layout_cache_and_seen_ones_hit_it():
    layout._frame_layout.cache_clear()
    adapter = open_checkpoint("random:qwen2.5-vl-7b").adapter
    host.planning_times(adapter, [Capacity(1024, 64, 1024)])
    cache = layout._frame_layout.cache_info()
    assert cache.hits == cache.misses > 50


def test_a_long_calls_time_is_per_frame_and_that_of_the_worst_call(monkeypatch):
    seconds = iter([0.009, 0.001, 0.002, 0.004, 0.004, 0.004])  # three for each call
    monkeypatch.setattr(host, "LONG_CALLS", (100, 400))
    monkeypatch.setattr(host, "seconds_of", lambda *given: next(seconds))
    adapter = open_checkpoint("random:qwen2-vl-2b").adapter
    assert host.long_call_time(adapter) == pytest.approx(20)


def test_pixels_that_differ_from_the_processors_are_not_timed(checkpoint, monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(host, "PICTURE_SIZE", (100, 160))
    monkeypatch.setattr(host, "LONG_CALLS", (100,))
    monkeypatch.setattr(Preprocessor, "normalisation", lambda self, is_video: torch.zeros(3, 256))
    threads = torch.get_num_threads()
    results = results_of(checkpoint("qwen2_vl"), host.measure_host, mode="host")
    assert "differ from the processor's" in results["failures"][0]["error"]
    assert [target["met"] is None for target in results["targets"][:9]] == [True] * 2 + [False] * 7
    assert torch.get_num_threads() == threads
