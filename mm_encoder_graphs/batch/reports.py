"""failures.jsonl and skipped.jsonl. No two processes ever write to one report."""

from __future__ import annotations

import json
import os
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import TextIO

from .locks import locked
from .names import REPORT, SCRATCH, lock_name
from .ranks import Rank
from .scratch import live_job


class Reports:
    """This rank's reports. They replace only those of jobs that had ended when this was created.

    Create it as the command begins. `job` is a string that all ranks of one job share.
    """

    def __init__(self, root: Path, rank: Rank, job: str) -> None:
        self._root, self._rank = root, rank
        self._earlier = _outdated_reports(root, rank, job)
        self._files: dict[str, TextIO] = {}

    def remove_earlier(self) -> None:
        for path, version in self._earlier.items():
            # A concurrent job may have put its own report at this path since it was listed.
            with locked(self._root / lock_name("reports")), suppress(FileNotFoundError):
                if _version(path.lstat()) == version:
                    path.unlink()

    def add(self, kind: str, input_path: str, reason: str) -> None:
        if kind not in self._files:
            self._files[kind] = self._create(kind)
        line = json.dumps({"input": input_path, "reason": reason}, ensure_ascii=False)
        print(line, file=self._files[kind], flush=True)

    def path(self, kind: str) -> str:
        return self._files[kind].name

    def close(self) -> None:
        with ExitStack() as stack:
            for file in map(stack.enter_context, self._files.values()):
                with suppress(OSError):
                    os.utime(file.fileno())  # tells other jobs when this one ended

    def _create(self, kind: str) -> TextIO:
        stem = f"{kind}.rank-{self._rank.number}" if self._rank.world_size > 1 else kind
        name, numbers = f"{stem}.jsonl", count(2)
        while True:
            with suppress(FileExistsError):
                # A byte that is not UTF-8 becomes a JSON escape, from which Python gets it back.
                return open(self._root / name, "x", encoding="utf-8", errors="backslashreplace")
            name = f"{stem}.job-{next(numbers)}.jsonl"


def _outdated_reports(root: Path, rank: Rank, job: str) -> dict[Path, tuple[int, ...]]:
    """The earlier reports that this rank should remove, each with its `_version`.

    Rank r of n takes those of ranks r, r + n, ... It takes none while another job is running: that
    job may have overlapped any of the reports' writers, and its own ranks end one by one.
    """
    began = time.time()
    found = {}
    with suppress(FileNotFoundError), os.scandir(root) as entries:
        for entry in entries:
            if scratch := SCRATCH.fullmatch(entry.name):
                other_job = live_job(Path(entry))
                if other_job is not None and (other_job != job or int(scratch[1]) == rank.number):
                    return {}
            elif (report := REPORT.fullmatch(entry.name)) and rank.owns(int(report[1] or 0)):
                with suppress(FileNotFoundError):
                    stat = entry.stat(follow_symlinks=False)
                    if began < stat.st_mtime <= time.time():
                        return {}  # a job ended during the listing, which is slow in a large folder
                    found[Path(entry)] = _version(stat)
    return found


def _version(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
