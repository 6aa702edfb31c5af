"""The command line. A command imports torch only inside `run`, which keeps `--help` quick."""

import argparse
import logging
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import SelfCheckError, without_secrets
from . import bench, check, encode, plan, tune

COMMANDS = {"encode": encode, "check": check, "plan": plan, "tune": tune, "bench": bench}
UNUSABLE, INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mm-encoder-graphs", description="Vision encoders under CUDA graphs."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        command.add_arguments(
            commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        )
    args = parser.parse_args(argv)

    logger, handler = logging.getLogger("mm_encoder_graphs"), logging.StreamHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        return COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if not _is_user_error(error):
            raise
        print(without_secrets(f"error: {error}"), file=sys.stderr)
        return UNUSABLE
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _is_user_error(error: Exception) -> bool:
    """Whether the user can fix this. Anything else is our bug, and keeps its traceback."""
    torch = sys.modules.get("torch")
    return isinstance(error, ValueError | OSError | SelfCheckError) or (
        torch is not None and isinstance(error, torch.OutOfMemoryError)
    )
