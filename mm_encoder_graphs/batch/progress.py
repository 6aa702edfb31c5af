"""Report each input's outcome: the progress bar, the report files and the final summary."""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path

from tqdm.auto import tqdm

from ..errors import first_line
from .inputs import Input
from .names import printable
from .ranks import Rank
from .reports import Reports

_FAILURES_SHOWN = 20


class JobProgress:
    """Counts and reports outcomes. Only the main thread may use it."""

    def __init__(self, root: Path, reports: Reports, rank: Rank, total: int) -> None:
        self._root = root
        self._reports = reports
        self._counts = Counter[str]()
        self._prefix = f"rank {rank.number} of {rank.world_size}: " if rank.world_size > 1 else ""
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
            self._print(f"replacing outdated outputs, starting with {item.name}")

    def reused(self, has_current_rules: bool) -> None:
        self._count("reused")
        self._counts["earlier rules"] += not has_current_rules

    def skipped(self, item: Input, error: Exception) -> None:
        self._count("skipped")
        self._reports.add("skipped", item.path, str(error))

    def failed(self, item: Input, error: Exception) -> None:
        self._count("failed")
        reason = str(error) if isinstance(error, ValueError | OSError) else first_line(error)
        if self["failed"] <= _FAILURES_SHOWN:
            self._print(f"failed: {item.path}: {reason}")
        self._reports.add("failures", item.path, reason)

    def close(self) -> None:
        self._bar.close()

    def summary(self) -> str:
        text = f"{self._prefix}{self['encoded']:,} encoded into {self._root}"
        if self["replaced"]:
            text += f" ({self['replaced']:,} replaced an outdated output)"
        if self["reused"]:
            text += f", {self['reused']:,} already done"
        if self["earlier rules"]:
            text += (
                f" ({self['earlier rules']:,} by an earlier release's rules for decoding and "
                "sampling; --overwrite encodes those again)"
            )
        if self["skipped"]:
            text += f", {self['skipped']:,} skipped (see {self._reports.path('skipped')})"
        if self["failed"]:
            text += f", {self['failed']:,} failed (see {self._reports.path('failures')})"
        return printable(text)

    def _print(self, text: str) -> None:
        self._bar.write(printable(self._prefix + text), sys.stderr)
