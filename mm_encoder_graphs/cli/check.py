"""Compare with transformers on this checkpoint and device. Exits with 1 on a mismatch."""

import argparse

from .options import add_kernels_argument, add_model_arguments, capture_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_kernels_argument(parser)


def run(args: argparse.Namespace) -> int:
    config = capture_config(args)

    from ..checkpoint import open_checkpoint
    from ..comparison import compare_with_transformers
    from ..encoder import VisionEncoder

    with VisionEncoder.from_pretrained(
        *(args.model, args.device, args.dtype, args.kernels, config),
        revision=args.revision,
        progress=True,
    ) as encoder:
        checkpoint = open_checkpoint(args.model, args.revision)
        results = compare_with_transformers(encoder, checkpoint, progress=True)
        print(f"{'case':<16} {'tokens':>6} {'error':>9} {'allowed':>9}")
        for result in results:
            case, tokens, error, allowed = result
            verdict = "ok" if result.matches else "MISMATCH"
            print(f"{case:<16} {tokens:>6} {error:>9.2e} {allowed:>9.2e}  {verdict}")
        print(encoder.stats())
    return 0 if all(result.matches for result in results) else 1
