"""Report each input's outcome: in failures.jsonl and skipped.jsonl, a progress bar and a summary.

No two processes ever write to one report.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import TextIO

from tqdm.auto import tqdm

from ..errors import first_line
from .names import REPORT, lock_name, printable
from .ranks import Rank
from .scratch import is_of_another_live_job, locked

_FAILURES_SHOWN = 20


class EarlierReports:
    """The reports that this rank replaces. List them as the command begins.

    Rank r of n takes those of ranks r, r + n, ... It takes none while another job is running: that
    job may have overlapped any of the reports' writers, and its own ranks end one by one.
    """

    def __init__(self, root: Path, rank: Rank, job: str) -> None:
        self._root = root
        self._versions: dict[Path, tuple[int, ...]] = {}
        began, found = time.time(), {}
        with suppress(FileNotFoundError), os.scandir(root) as entries:
            for entry in entries:
                if entry.name.startswith(".") and is_of_another_live_job(Path(entry), rank, job):
                    return
                if (report := REPORT.fullmatch(entry.name)) and rank.owns(int(report[1] or 0)):
                    with suppress(FileNotFoundError):
                        found[Path(entry)] = entry.stat(follow_symlinks=False)
        # A job may have ended during the listing, which is slow in a large folder.
        if not any(began < stat.st_mtime <= time.time() for stat in found.values()):
            self._versions = {path: _version(stat) for path, stat in found.items()}

    def remove(self) -> None:
        for path, version in self._versions.items():
            # A concurrent job may have put its own report at this path since it was listed.
            with locked(self._root / lock_name("reports")), suppress(FileNotFoundError):
                if _version(path.lstat()) == version:
                    path.unlink()


def _version(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


class Reports:
    """This rank's outcomes. Only one thread may use it."""

    def __init__(self, root: Path, rank: Rank, total: int) -> None:
        self._root, self._rank = root, rank
        self.counts = Counter[str]()
        self._files: dict[str, TextIO] = {}
        self._prefix = f"rank {rank.number} of {rank.world_size}: " if rank.world_size > 1 else ""
        self._bar = tqdm(
            desc=f"{self._prefix}encoding", total=total, unit="file", disable=bool(rank.local)
        )

    def encoded(self, name: str, replaced: bool) -> None:
        self._count("encoded")
        self.counts["replaced"] += replaced
        if replaced and self.counts["replaced"] == 1:
            self._print(f"replacing outdated outputs, starting with {name}")

    def reused(self, has_current_rules: bool) -> None:
        self._count("reused")
        self.counts["earlier rules"] += not has_current_rules

    def skipped(self, path: str, error: Exception) -> None:
        self._count("skipped")
        self._add_line("skipped", path, str(error))

    def failed(self, path: str, error: Exception) -> None:
        self._count("failed")
        reason = str(error) if isinstance(error, ValueError | OSError) else first_line(error)
        if self.counts["failed"] <= _FAILURES_SHOWN:
            self._print(f"failed: {path}: {reason}")
        self._add_line("failures", path, reason)

    def finish(self) -> None:
        """End the progress bar, and print the summary."""
        counts = self.counts
        text = f"{self._prefix}{counts['encoded']:,} encoded into {self._root}"
        if counts["replaced"]:
            text += f" ({counts['replaced']:,} replaced an outdated output)"
        if counts["reused"]:
            text += f", {counts['reused']:,} already done"
        if counts["earlier rules"]:
            text += (
                f" ({counts['earlier rules']:,} by an earlier release's rules for decoding and "
                "sampling; --overwrite encodes those again)"
            )
        if counts["skipped"]:
            text += f", {counts['skipped']:,} skipped (see {self._files['skipped'].name})"
        if counts["failed"]:
            text += f", {counts['failed']:,} failed (see {self._files['failures'].name})"
        self._bar.close()
        print(printable(text), flush=True)

    def close(self) -> None:
        self._bar.close()
        with ExitStack() as stack:
            for file in map(stack.enter_context, self._files.values()):
                with suppress(OSError):
                    os.utime(file.fileno())  # tells `EarlierReports` when this job ended

    def _count(self, outcome: str) -> None:
        self.counts[outcome] += 1
        self._bar.update()

    def _print(self, text: str) -> None:
        self._bar.write(printable(self._prefix + text), sys.stderr)

    def _add_line(self, kind: str, path: str, reason: str) -> None:
        if kind not in self._files:
            self._files[kind] = self._create(kind)
        line = json.dumps({"input": path, "reason": reason}, ensure_ascii=False)
        print(line, file=self._files[kind], flush=True)

    def _create(self, kind: str) -> TextIO:
        stem = f"{kind}.rank-{self._rank.number}" if self._rank.world_size > 1 else kind
        name, numbers = f"{stem}.jsonl", count(2)
        while True:
            with suppress(FileExistsError):
                # A byte that is not UTF-8 becomes a JSON escape, from which Python gets it back.
                return open(self._root / name, "x", encoding="utf-8", errors="backslashreplace")
            name = f"{stem}.job-{next(numbers)}.jsonl"
