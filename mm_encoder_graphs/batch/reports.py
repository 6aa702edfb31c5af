"""Report each input's outcome: in failures.jsonl and skipped.jsonl, a progress bar and a summary.

No two processes ever write to one report. Reports need locks, so a URL gets none.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import TextIO

from tqdm.auto import tqdm

from ..errors import reason_of, without_secrets
from ..media.formats import NotMediaError
from .names import printable
from .ranks import Rank

_FAILURES_SHOWN = 20
_RESULTS_TO_ESTIMATE, _SECONDS_TO_ESTIMATE = 16, 2  # whichever comes first


class Reports:
    """This rank's outcomes, in rows: a loose file is one. Only one thread may use it."""

    def __init__(self, root: Path | str, rank: Rank, files: int, shards: int = 0) -> None:
        self._root, self._rank = root, rank
        self.counts = Counter[str]()
        self.last_skip = ""
        self._files: dict[str, TextIO] = {}
        self._prefix = f"rank {rank.number} of {rank.world_size}: " if rank.world_size > 1 else ""
        self._loose, self._shards, self._unit = files, shards, "row" if shards else "file"
        self._began, self._results, self._bytes, self._has_estimated = time.monotonic(), 0, 0, False
        self._bar = tqdm(
            desc=f"{self._prefix}encoding", total=files, unit=self._unit, disable=bool(rank.local)
        )
        self._done, self._total = 0, files  # a disabled bar does not count

    def advance(self, rows: int = 1, result_bytes: int = 0, shards_done: float = 0) -> None:
        """Shards come after the loose files, and those still to come count as average ones."""
        self._done += rows
        if shards_done:
            in_shards = (self._done - self._loose) * self._shards / shards_done
            self._bar.total = self._total = self._loose + round(in_shards)
        if result_bytes:
            self._results, self._bytes = self._results + 1, self._bytes + result_bytes
            self._estimate(self._results + self._total - self._done)
        self._bar.update(rows)

    def _estimate(self, results: int) -> None:
        each = self._bytes / self._results
        self._bar.set_postfix_str(f"about {_size(each * results)} in all", refresh=False)
        is_late = time.monotonic() - self._began > _SECONDS_TO_ESTIMATE
        is_due = is_late or self._results >= min(_RESULTS_TO_ESTIMATE, results)
        if is_due and results > 1 and not self._has_estimated:
            self._has_estimated = True
            text = f"the output will take about {_size(each * results)}"
            text += f", at {_size(each)} for each of {results:,} {self._unit}s"
            if self._prefix:
                text += f", and {_size(each * results * self._rank.world_size)} for all ranks"
            if isinstance(self._root, Path):
                text += f"; {_size(shutil.disk_usage(self._root).free)} are free"
            self._print(text)

    def encoded(self, name: str, replaced: bool, rows: int = 1) -> None:
        if replaced and not self.counts["replaced"]:
            self._print(f"replacing outdated outputs, starting with {name}")
        self.counts.update(encoded=rows, replaced=rows * replaced)

    def reused(self, has_current_rules: bool, rows: int = 1) -> None:
        self.counts.update({"reused": rows, "earlier rules": rows * (not has_current_rules)})

    def left_out(self, path: str, error: Exception, was_expected: bool) -> None:
        """What is not media is only skipped, unless a result was expected of it."""
        if was_expected or not isinstance(error, NotMediaError):
            self.failed(path, error)
            return
        self.counts["skipped"] += 1
        self.last_skip = printable(f"{path}: {error}")
        self._add_line("skipped", path, str(error))

    def failed(self, path: str, error: Exception) -> None:
        self.counts["failed"] += 1
        self.show_failure(path, reason_of(error), always=not isinstance(self._root, Path))
        self._add_line("failures", path, reason_of(error))

    def show_failure(self, what: str, reason: str, always: bool = False) -> None:
        self.counts["shown"] += 1
        if always or self.counts["shown"] <= _FAILURES_SHOWN:
            self._print(f"failed: {what}: {reason}")

    def finish(self) -> None:
        """End the progress bar, and print the summary."""
        counts = self.counts
        see = {kind: f" (see {file.name})" for kind, file in self._files.items()}
        text = f"{self._prefix}{counts['encoded']:,} encoded into {self._root}"
        for key, clause in {
            "replaced": " ({} replaced an outdated output)",
            "reused": ", {} already done",
            "earlier rules": " ({} by an earlier release's rules for decoding and sampling; "
            "--overwrite encodes those again)",
            "skipped": ", {} skipped",
            "failed rows": ", {} failed in shards (see their error column)",
            "failed": ", {} failed",
        }.items():
            if counts[key]:
                text += clause.format(f"{counts[key]:,}")
                text += see.get("failures" if key == "failed" else key, "")
        self._bar.close()
        print(printable(text), flush=True)

    def close(self) -> None:
        self._bar.close()
        with ExitStack() as stack:
            for file in map(stack.enter_context, self._files.values()):
                _stamp(file)

    def _print(self, text: str) -> None:
        self._bar.write(printable(self._prefix + text), sys.stderr)

    def _add_line(self, kind: str, path: str, reason: str) -> None:
        if isinstance(self._root, Path):
            if kind not in self._files:
                self._files[kind] = self._create(self._root, kind)
            line = {"input": without_secrets(path), "reason": without_secrets(reason)}
            print(json.dumps(line, ensure_ascii=False), file=self._files[kind], flush=True)
            _stamp(self._files[kind])

    def _create(self, root: Path, kind: str) -> TextIO:
        stem = f"{kind}.rank-{self._rank.number}" if self._rank.world_size > 1 else kind
        name, numbers = f"{stem}.jsonl", count(2)
        while True:
            with suppress(FileExistsError):
                # A byte that is not UTF-8 becomes a JSON escape, from which Python gets it back.
                return open(root / name, "x", encoding="utf-8", errors="backslashreplace")
            name = f"{stem}.job-{next(numbers)}.jsonl"


def _stamp(report: TextIO) -> None:
    """Tell later jobs when this one was last at work. A file server's own clock may be wrong."""
    with suppress(OSError):
        os.utime(report.fileno(), (time.time(),) * 2)


def _size(nbytes: float) -> str:
    return tqdm.format_sizeof(nbytes, "B")
