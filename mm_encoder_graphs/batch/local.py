"""A local output folder, and what the jobs that share it keep there: locks and scratch folders.

Each process writes in a scratch folder of its own, whose lock tells the others that it is alive.
A kill releases the locks, and the next job removes what is left.
"""

from __future__ import annotations

import errno
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from ..errors import JobError
from .names import LOCK, REPORT, SCRATCH, lock_name
from .ranks import Rank

logger = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)  # others concern one name
_PROBE_SECONDS = 0.25  # a process that only tests a lock holds it for far less


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Exclude other threads and processes, with a lock file that is removed on release.

    Some cluster file systems have no locks. The block then runs without one, since the marker
    that filelock would use instead outlives a killed job on another machine.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, timeout, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        # Before the release: filelock tries again if the file that it has locked is gone.
        stack.callback(path.unlink, missing_ok=True)
        yield


class LocalStorage:
    def __init__(self, root: Path, rank: Rank, since: int) -> None:
        """`since` is what `busy_since` gave as the command began."""
        root.mkdir(parents=True, exist_ok=True)
        self.root, self._real_root, self._rank = root, root.resolve(), rank
        self._since = since
        self._folder = root / f".partial-{rank.number}-{since:016x}{secrets.token_hex(4)}"
        self._lock = ExitStack()
        self._write_error = ""
        try:
            self._lock.enter_context(locked(_lock_of(self._folder)))
            self._folder.mkdir()
        except OSError as error:
            self.close()
            if error.errno not in _READ_ONLY:
                raise
            self._write_error = os.strerror(error.errno)
            logger.warning(
                "cannot write to %s (%s); results are only checked", root, self._write_error
            )

    def open(self, name: str) -> BinaryIO:
        path = self.root / name
        if not Path(os.path.realpath(path.parent)).is_relative_to(self._real_root):
            raise PermissionError(f"{path.parent} is a link that leads out of {self.root}")
        return open(path, "rb")

    def locked(self, name: str) -> AbstractContextManager[None]:
        return locked(self.root / lock_name(name))

    def rename(self, old: str, new: str) -> None:
        os.replace(self.root / old, self.root / new)

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    @contextmanager
    def new_file(self, name: str) -> Iterator[tuple[BinaryIO, Callable[[bool], bool]]]:
        """Yield a hidden file and `publish(may_replace)`, which says whether it got the name."""
        hidden = self._folder / secrets.token_hex(8)
        try:
            if self._write_error:
                raise OSError(errno.EROFS, self._write_error)
            # On a file system without locks, another job may have removed the folder as a leftover.
            self._folder.mkdir(exist_ok=True)
            with open(hidden, "xb") as file:
                yield file, partial(_publish, file, self.root / name)
        except OSError as error:
            if error.errno in _DISK_FAULTS:
                raise JobError(
                    f"cannot write to {self.root} ({error.strerror}); "
                    "once that is mended, the same command finishes the rest"
                ) from None
            raise
        finally:
            with suppress(OSError):
                hidden.unlink()

    def clear_leftovers(self) -> None:
        """Remove what dead processes left, and the reports that ended before the folder got busy.

        Rank r of n removes only those of ranks r, r + n, ..., so the ranks of one job are safe from
        each other even without locks.
        """
        if self._write_error:
            return
        with os.scandir(self.root) as entries:
            paths = {Path(e) for e in entries if e.name.startswith(".") or REPORT.fullmatch(e.name)}
        for path in paths - {self._folder, _lock_of(self._folder)}:
            # It may be in use, another user's, or gone by now.
            with suppress(Timeout, PermissionError, FileNotFoundError):
                if LOCK.fullmatch(path.name):
                    with locked(path, timeout=0):
                        pass  # releasing a lock removes its file
                elif (match := SCRATCH.fullmatch(path.name)) and self._rank.owns(int(match[1])):
                    with locked(_lock_of(path), timeout=0):
                        shutil.rmtree(path, ignore_errors=True)
                elif (match := REPORT.fullmatch(path.name)) and self._rank.owns(int(match[1] or 0)):
                    with self.locked("reports"):  # or another job could remove it and start its own
                        if path.lstat().st_mtime_ns < self._since:
                            path.unlink()

    def close(self) -> None:
        with self._lock:
            shutil.rmtree(self._folder, ignore_errors=True)


def _publish(file: BinaryIO, path: Path, may_replace: bool) -> bool:
    file.flush()
    os.fsync(file.fileno())  # or a power cut can leave the name on data that is not on the disk
    path.parent.mkdir(parents=True, exist_ok=True)
    if may_replace:
        with suppress(OSError):  # there may be no old file, and not every file system has modes
            shutil.copymode(path, file.name)
        os.replace(file.name, path)
        return True
    with suppress(OSError):  # the name is taken, or the file system has no hard links
        os.link(file.name, path)
        return True
    return False


def busy_since(root: Path) -> int:
    """Since when jobs have used the folder without a break, or else the time now."""
    since = time.time_ns()
    for path in root.glob(".partial-*"):
        if match := SCRATCH.fullmatch(path.name):
            try:
                with locked(_lock_of(path), _PROBE_SECONDS):
                    pass
            except OSError:  # a timeout, or another user's lock, which may well be held
                since = min(since, int(match[2], 16))
    return since


def _lock_of(scratch_folder: Path) -> Path:
    return scratch_folder.with_name(lock_name(scratch_folder.name))
