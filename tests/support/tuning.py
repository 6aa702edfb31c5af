"""Tuning tables with chosen contents, and tuning runs with candidates that misbehave."""

import os
import signal
import time

import torch

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.atomic_write import write_json
from mm_encoder_graphs.bench import isolation, trials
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


def run_trials_with_faults(job, journal):
    """Runs in a worker. `proj` gets a candidate for each way to fail, and then a correct one."""
    right = CANDIDATES["proj"]["torch"].run

    def lose_the_device(*arguments):
        isolation.device_works = lambda device: False
        raise RuntimeError("an illegal memory access was encountered")

    faults = {
        "wrong": lambda *arguments: 1.01 * right(*arguments),
        "raises": lambda *arguments: 1 / 0,
        "crashes": lambda *arguments: os.kill(os.getpid(), signal.SIGKILL),
        "hangs": lambda *arguments: time.sleep(3600),
        "loses": lose_the_device,
        "right": right,
    }
    CANDIDATES["proj"] = CANDIDATES["proj"] | {
        name: Candidate(run, lambda target: True) for name, run in faults.items()
    }
    attempt = journal.attempt
    # Only the one that hangs gets a short limit, so that a busy machine cannot fail the others.
    journal.attempt = lambda who, during, limit: attempt(
        who, during, 0.1 if "hang" in who else limit
    )
    trials.run_trials(job, journal)


def hang(journal):
    print(os.getpid(), flush=True)
    time.sleep(120)
