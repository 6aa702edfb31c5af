"""A process's folder for writes in progress. Its lock tells other jobs that the process lives."""

from __future__ import annotations

import errno
import logging
import os
import secrets
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from .locks import flock, is_held, locked
from .names import LOCK, SCRATCH, lock_name
from .ranks import Rank

logger = logging.getLogger(__name__)

_JOB = "job"  # a file in the folder, which holds what the ranks of one job have in common


class ScratchFolder:
    def __init__(self, root: Path, rank: Rank, job: str) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._root, self._rank = root, rank
        self._folder = root / f".partial-{rank.number}-{secrets.token_hex(8)}"
        self._locks, self._refusal = ExitStack(), ""
        try:
            # Or another job could clear the folder before it is locked.
            with locked(root / lock_name("scratch")):
                self._folder.mkdir()
                (self._folder / _JOB).write_text(job)
                # Release 0.1.0 tests the folder's lock. Over NFS, other machines see only a file's.
                self._locks.enter_context(flock(self._folder, os.O_RDONLY))
                self._locks.enter_context(flock(self._folder / _JOB))
        except OSError as error:
            self.close()
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            self._refusal = os.strerror(error.errno)
            logger.warning("cannot write to %s (%s); results are only checked", root, self._refusal)

    @property
    def is_writable(self) -> bool:
        return not self._refusal

    def new_path(self) -> Path:
        if self._refusal:
            raise OSError(errno.EROFS, self._refusal)
        self._folder.mkdir(exist_ok=True)  # without locks, another job takes it for a leftover
        return self._folder / secrets.token_hex(8)

    def clear_leftovers(self) -> None:
        """Rank r of n clears what ranks r, r + n, ... left, so a job's own ranks need no locks."""
        with os.scandir(self._root) as entries:
            paths = [Path(entry) for entry in entries if entry.name.startswith(".partial-")]
        for path in paths:
            if LOCK.fullmatch(path.name):
                with suppress(PermissionError), locked(path):
                    pass  # letting go of a lock removes its file
            elif (match := SCRATCH.fullmatch(path.name)) and self._rank.owns(int(match[1])):
                with locked(self._root / lock_name("scratch")):
                    if path != self._folder and live_job(path) is None:
                        shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        self._locks.close()  # first, since NFS cannot remove a folder with an open file in it
        shutil.rmtree(self._folder, ignore_errors=True)


def live_job(folder: Path) -> str | None:
    """The job that is using a scratch folder, if any. It is "" if the folder does not say."""
    if not (is_held(folder / _JOB) or is_held(folder)):
        return None
    try:
        return (folder / _JOB).read_text()
    except OSError:
        return ""
