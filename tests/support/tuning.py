"""Tuning tables with chosen contents, and further candidates for `tune`."""

import torch

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.atomic_write import write_json
from mm_encoder_graphs.kernels.registry import CANDIDATES, Candidate
from mm_encoder_graphs.tower.layers import target_for
from mm_encoder_graphs.tuning_tables import SizeChoice, cache_path, table_content, table_key


def table_for(model_type, sizes, device="cpu", dtype=torch.float32, uses_triton=True):
    """A table for a test model. `sizes` are (tokens, kernels[, unpadded kernels])."""
    from tests.support.models import VISION

    spec, device = adapter_for(model_type, VISION[model_type]).spec, torch.device(device)
    key = table_key(spec, target_for(spec, device, dtype, uses_triton), device)
    return table_content(key, [SizeChoice(*(*size, {})[:3]) for size in sizes], [])


def put_in_cache(content):
    path = cache_path(content["key"])
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, content)
    return path


def add_candidates(monkeypatch, stage, **runs):
    candidates = {name: Candidate(run, lambda target: True) for name, run in runs.items()}
    monkeypatch.setitem(CANDIDATES, stage, CANDIDATES[stage] | candidates)
