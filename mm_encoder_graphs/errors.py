"""The warning and errors that several layers share. Importing this does not import torch."""

import warnings


class FallbackWarning(RuntimeWarning):
    """An `auto` setting fell back to a slower path. The results are still correct."""


class SelfCheckError(RuntimeError):
    """Kernels or graphs failed to run at start-up, or their results differed from plain PyTorch.

    It is raised when `kernels` or `recorder` asked for that path by name, or when no fallback is
    left. With `auto`, the encoder otherwise falls back and issues a `FallbackWarning`.
    """


class CheckpointError(ValueError):
    """A checkpoint cannot be found, read or trusted."""


def warn_of_fallback(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    """The error's type and the first line of its message, for quoting in our own messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
