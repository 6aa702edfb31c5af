"""Compare with transformers on this checkpoint and device. Exits with 1 on a mismatch."""

import argparse
import math
from pathlib import Path

from ..atomic_write import write_json
from .options import add_kernels_argument, add_model_arguments, capture_config, require_writable

_VERDICTS = {True: "ok", False: "MISMATCH"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_kernels_argument(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write what ran, and the errors")


def run(args: argparse.Namespace) -> int:
    config = capture_config(args)
    if args.json:
        require_writable(args.json)

    from ..bench.comparison import compare_with_transformers
    from ..bench.report import format_table
    from ..checkpoint import open_checkpoint
    from ..encoder import VisionEncoder

    with VisionEncoder.from_pretrained(
        args.model,
        args.device,
        args.dtype,
        args.kernels,
        config,
        revision=args.revision,
        subfolder=args.subfolder,
        progress=True,
    ) as encoder:
        checkpoint = open_checkpoint(args.model, args.revision, args.subfolder)
        results = compare_with_transformers(encoder, checkpoint, progress=True)
        rows = [
            (x.case, str(x.tokens), f"{x.error:.2e}", f"{x.allowed:.2e}", _VERDICTS[x.matches])
            for x in results
        ]
        print(format_table(("case", "tokens", "error", "allowed", ""), rows))
        print(encoder.stats())
        if args.json:
            errors = [
                {key: _finite_or_none(value) for key, value in result._asdict().items()}
                | {"matches": result.matches}
                for result in results
            ]
            write_json(args.json, encoder.info() | {"errors": errors})
    return 0 if all(result.matches for result in results) else 1


def _finite_or_none(value: object) -> object:
    """Replace NaN and infinity with None, since JSON has neither."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
