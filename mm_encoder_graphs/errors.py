"""The warning and errors that several layers share. Importing this does not import torch."""

import re
import traceback
import warnings
from typing import TypeVar

E = TypeVar("E", bound=BaseException)

_URL_USER = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")


class FallbackWarning(RuntimeWarning):
    """An `auto` setting fell back to a slower path. The results are still correct."""


class SelfCheckError(RuntimeError):
    """Kernels or graphs failed to run at start-up, or their results differed from plain PyTorch.

    It is raised when `kernels` or `recorder` asked for that path by name, or when no fallback is
    left. With `auto`, the encoder otherwise falls back and issues a `FallbackWarning`.
    """


class CheckpointError(ValueError):
    """A checkpoint cannot be found, read or trusted."""


class JobError(OSError):
    """It is no input's fault, and would fail every later input too, so the batch job stops."""


def warn_of_fallback(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    """The error's type and the first line of its message, for quoting in our own messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def reason_of(error: BaseException) -> str:
    """Why an input failed. Only errors that are meant for users are quoted whole."""
    return str(error) if isinstance(error, ValueError | OSError) else first_line(error)


def without_secrets(text: str) -> str:
    """Drop the password and the query, which may be a signature, of each URL in the text."""
    return _URL_QUERY.sub(r"\1", _URL_USER.sub("", text))


def without_frames(error: E) -> E:
    """A traceback's frames would keep a whole round's tensors, or a whole file, alive."""
    if not isinstance(error, ValueError):
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error
