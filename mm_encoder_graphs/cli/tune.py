"""Find the fastest kernels for this GPU, and write the table that later encoders follow."""

import argparse
import os
import sys
from pathlib import Path

from ..atomic_write import write_json
from .options import (
    add_kernels_argument,
    add_model_arguments,
    capture_config,
    open_model,
    require_writable,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_kernels_argument(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: the cache, where encoders find it"
    )


def run(args: argparse.Namespace) -> int:
    config = capture_config(args)
    checkpoint, device, dtype = open_model(args, args.kernels, config)

    from ..bench.report import format_table
    from ..bench.tuning import TuningJob, dropped_candidates, find_winners, sizes_of, tune
    from ..engine.options import wants_triton
    from ..tuning_tables import TUNING_ENV_VAR, cache_path, table_content, table_key

    spec, parts = checkpoint.adapter.spec, checkpoint.adapter.record.parts
    uses_triton = wants_triton(args.kernels, device)
    job = TuningJob(spec, parts, device, dtype, uses_triton, config.budgets(spec)[-1])
    key = table_key(spec, job.target(), device)
    path = args.out or cache_path(key)
    require_writable(path)

    journal = tune(job)
    timings = journal.results["timings"]
    winners = find_winners(job, timings, dropped_candidates(journal))
    rows = [
        (stage + ", unpadded" * unpadded, str(tokens), name, default, f"{speedup - 1:+.1%}")
        for (tokens, stage, unpadded), name, default, speedup in winners
    ]
    table = format_table(("stage", "tokens", "winner", "default", "speed of a block"), rows)
    print(table if job.trials() else "Each stage has one candidate here.")
    for failure in journal.failures:
        print("dropped {who} in {during}: {error}".format_map(failure))
    if job.trials() and not winners:
        print("error: no candidate works here, so no table was written", file=sys.stderr)
        return 1

    record = [trial._asdict() | {"microseconds": times} for trial, times in timings.items()]
    write_json(path, table_content(key, sizes_of(job, winners), record))
    print(f"wrote {path}")
    if args.out:
        print(f"Encoders follow it where {TUNING_ENV_VAR} names it.")
    elif os.environ.get(TUNING_ENV_VAR):
        print(f"Encoders follow it once {TUNING_ENV_VAR} is unset.")
    return 0 if len(timings) == len(job.trials()) else 1
