"""What became of each input: the progress bar, the reports and the closing line."""

from __future__ import annotations

import sys
from collections import Counter

from tqdm.auto import tqdm

from ..errors import first_line
from .folder import OutputFolder
from .inputs import Input
from .ranks import Rank

_FAILURES_SHOWN = 20


class Tally:
    """For the main thread only."""

    def __init__(self, folder: OutputFolder, rank: Rank, total: int) -> None:
        self._folder, self._counts = folder, Counter[str]()
        self._prefix = f"rank {rank.number} of {rank.ranks}: " if rank.ranks > 1 else ""
        self._bar = tqdm(
            desc=f"{self._prefix}encoding", total=total, unit="file", disable=bool(rank.local)
        )

    def __getitem__(self, outcome: str) -> int:
        return self._counts[outcome]

    def _count(self, outcome: str) -> None:
        self._counts[outcome] += 1
        self._bar.update()

    def encoded(self, item: Input, replaced: bool) -> None:
        self._count("encoded")
        self._counts["replaced"] += replaced
        if replaced and self["replaced"] == 1:
            self._say(
                f"replacing outputs of another model, other settings or a changed input, "
                f"starting with {item.name}"
            )

    def reused(self) -> None:
        self._count("reused")

    def skipped(self, item: Input, error: Exception) -> None:
        self._count("skipped")
        self._folder.report("skipped", item.path, str(error))

    def failed(self, item: Input, error: Exception) -> None:
        self._count("failed")
        reason = str(error) if isinstance(error, ValueError | OSError) else first_line(error)
        if self["failed"] <= _FAILURES_SHOWN:
            self._say(f"failed: {item.path}: {reason}")
        self._folder.report("failures", item.path, reason)

    def close(self) -> None:
        self._bar.close()

    def summary(self) -> str:
        text = f"{self._prefix}{self['encoded']:,} encoded into {self._folder.root}"
        if self["replaced"]:
            text += f" ({self['replaced']:,} replaced an outdated output)"
        if self["reused"]:
            text += f", {self['reused']:,} already done"
        if self["skipped"]:
            text += f", {self['skipped']:,} skipped (see {self._folder.report_path('skipped')})"
        if self["failed"]:
            text += f", {self['failed']:,} failed (see {self._folder.report_path('failures')})"
        return _printable(text)

    def _say(self, text: str) -> None:
        self._bar.write(_printable(self._prefix + text), sys.stderr)


def _printable(text: str) -> str:
    """A file's name can hold line breaks, a terminal's escape codes and bytes that are no text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
