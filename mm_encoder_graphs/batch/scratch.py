"""What jobs that share an output folder keep in it while they run: locks and scratch folders.

Each process writes in a scratch folder of its own, whose lock tells the others that it is alive.
A kill releases the locks, and the next job removes what is left.
"""

from __future__ import annotations

import errno
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .names import LOCK, SCRATCH, lock_name, name_hash
from .ranks import Rank

logger = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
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


class ScratchFolder:
    """`job` is a string that all ranks of one job share."""

    def __init__(self, root: Path, rank: Rank, job: str) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._root, self._rank = root, rank
        self._folder = root / f".partial-{rank.number}-{_job_tag(job)}{secrets.token_hex(4)}"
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

    @property
    def is_writable(self) -> bool:
        return not self._write_error

    @contextmanager
    def new_file(self) -> Iterator[Path]:
        """A free path. Whatever is left there is removed."""
        if self._write_error:
            raise OSError(errno.EROFS, self._write_error)
        # On a file system without locks, another job may have removed the folder as a leftover.
        self._folder.mkdir(exist_ok=True)
        path = self._folder / secrets.token_hex(8)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def clear_leftovers(self) -> None:
        """Remove the scratch folders and lock files of dead processes.

        Rank r of n removes only the folders of ranks r, r + n, ..., so the ranks of one job are
        safe from each other even without locks.
        """
        with os.scandir(self._root) as entries:
            paths = [Path(entry) for entry in entries if entry.name.startswith(".partial-")]
        for path in set(paths) - {self._folder, _lock_of(self._folder)}:
            with suppress(Timeout, PermissionError):  # it is in use, or it is another user's
                if LOCK.fullmatch(path.name):
                    with locked(path, timeout=0):
                        pass  # releasing a lock removes its file
                elif (match := SCRATCH.fullmatch(path.name)) and self._rank.owns(int(match[1])):
                    with locked(_lock_of(path), timeout=0):
                        shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        with self._lock:
            shutil.rmtree(self._folder, ignore_errors=True)


def is_of_another_live_job(path: Path, rank: Rank, job: str) -> bool:
    """Whether `path` is a scratch folder that is in use, and not by another rank of this job."""
    match = SCRATCH.fullmatch(path.name)
    if not match or (int(match[1]) != rank.number and match[2] == _job_tag(job)):
        return False
    try:
        with locked(_lock_of(path), _PROBE_SECONDS):
            return False
    except OSError:  # a timeout, or another user's lock, which may well be held
        return True


def _lock_of(scratch_folder: Path) -> Path:
    return scratch_folder.with_name(lock_name(scratch_folder.name))


def _job_tag(job: str) -> str:
    return f"{name_hash(job):016x}"[-8:]
