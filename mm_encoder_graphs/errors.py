"""The warning and errors that several layers share. Importing this does not import torch."""


class FallbackWarning(RuntimeWarning):
    """An `auto` setting stepped down to a slower path. Results are still right."""


class SelfCheckError(RuntimeError):
    """A fast path failed, or disagreed with plain PyTorch, at start-up."""


class CheckpointError(ValueError):
    """A checkpoint cannot be found, read or trusted."""


def first_line(error: BaseException) -> str:
    """Name a foreign error in a form that fits inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
