"""The small interface behind which real CUDA graphs and the tape are interchangeable."""

from collections.abc import Callable
from typing import Protocol

Run = Callable[[], None]


class Recorder(Protocol):
    name: str

    def record(self, run: Run) -> Run:
        """Freeze what `run` does to existing tensors, and return the function that replays it.

        The contents of those tensors are unspecified until the first replay.
        """
        ...

    def release(self) -> None:
        """Free every recording. None may be replayed afterwards."""
        ...
