"""Find the fastest kernels for this GPU, and write the table that later encoders follow."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..atomic_write import write_json
from ..errors import first_line
from ..text_tables import format_table
from .options import add_kernels_argument, add_model_arguments, capture_config, require_writable

if TYPE_CHECKING:
    from ..bench.isolation import Journal
    from ..bench.trials import TuningJob
    from ..bench.winners import Winner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_kernels_argument(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: the cache, where encoders find it"
    )


def run(args: argparse.Namespace) -> int:
    job = _job(args)

    from ..bench.winners import find_winners, sizes_of
    from ..tuning_tables import TUNING_ENV_VAR, cache_path, table_content, table_key

    key = table_key(job.spec, job.target(), job.device)
    path = args.out or cache_path(key)
    require_writable(path)
    journal = _measure(job)
    timings = journal.results["timings"]
    winners = find_winners(job, timings, journal.failed())
    print(_report(winners) if job.trials() else "Each stage has one candidate here.")
    for failure in journal.results["failures"]:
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


def _job(args: argparse.Namespace) -> TuningJob:
    config = capture_config(args)

    from ..bench.trials import TuningJob
    from ..checkpoint import open_checkpoint
    from ..engine.options import (
        check_options_for_device,
        checked_device,
        checked_dtype,
        default_dtype,
        wants_triton,
    )

    device, dtype = checked_device(args.device), checked_dtype(args.dtype or "float32")
    kernels = "triton" if wants_triton(args.kernels, device) else "torch"
    check_options_for_device(kernels, config, device, dtype)
    checkpoint = open_checkpoint(args.model, args.revision, args.subfolder)
    if device.type == "cuda" and not args.dtype:  # only this needs the weights' files
        dtype = default_dtype(checkpoint.dtype, device)
    spec, parts = checkpoint.adapter.spec, checkpoint.adapter.record.parts
    return TuningJob(spec, parts, device, dtype, kernels == "triton", config.budgets(spec)[-1])


def _measure(job: TuningJob) -> Journal:
    from functools import partial

    from tqdm.auto import tqdm

    from ..bench.isolation import Attempt, Journal, run_isolated
    from ..bench.trials import run_trials

    journal = Journal(job.device)
    journal.results["timings"] = {}
    if not job.trials():
        return journal
    with tqdm(desc="tuning", total=len(job.trials()), unit="stage", miniters=0) as bar:

        def show(attempt: Attempt | None = None) -> None:
            bar.set_postfix_str(
                f"{attempt.who}, {attempt.during}" if attempt else "", refresh=False
            )
            bar.update(len(journal.results["timings"]) - bar.n)

        try:
            run_isolated(partial(run_trials, job), journal, show)
        except (RuntimeError, ChildProcessError) as error:  # no memory for a large size, say
            if not (journal.results["timings"] or journal.failed()):
                raise
            journal.record_failure("the remaining trials", "set-up", first_line(error), fatal=True)
        show()
    return journal


def _report(winners: list[Winner]) -> str:
    rows = [
        (
            f"{trial.stage}{', unpadded' if trial.unpadded else ''}",
            str(trial.tokens),
            name,
            default,
            f"{speedup - 1:+.1%}",
        )
        for trial, name, default, speedup in winners
    ]
    return format_table(("stage", "tokens", "winner", "default", "speed of a block"), rows)
