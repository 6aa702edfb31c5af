"""A process's folder for writes in progress. Its lock tells other jobs the process is alive."""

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

_JOB_FILE = "job"  # in the scratch folder; holds the string that all ranks of one job share


class ScratchFolder:
    def __init__(self, root: Path, rank: Rank, job: str) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._root, self._rank = root, rank
        self._folder = root / f".partial-{rank.number}-{secrets.token_hex(8)}"
        self._locks = ExitStack()
        self._write_error = ""
        try:
            # Under this lock, so that another job cannot remove the folder before we have locked
            # it.
            with locked(root / lock_name("scratch")):
                self._folder.mkdir()
                (self._folder / _JOB_FILE).write_text(job)
                # Take both locks: release 0.1.0 tests the folder's, but over NFS other machines see
                # only a file's.
                self._locks.enter_context(flock(self._folder, os.O_RDONLY))
                self._locks.enter_context(flock(self._folder / _JOB_FILE))
        except OSError as error:
            self.close()
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            self._write_error = os.strerror(error.errno)
            logger.warning(
                "cannot write to %s (%s); results are only checked", root, self._write_error
            )

    @property
    def is_writable(self) -> bool:
        return not self._write_error

    def new_path(self) -> Path:
        if self._write_error:
            raise OSError(errno.EROFS, self._write_error)
        # On a file system without locks, another job may have removed the folder as a leftover.
        self._folder.mkdir(exist_ok=True)
        return self._folder / secrets.token_hex(8)

    def clear_leftovers(self) -> None:
        """Remove the scratch folders and lock files of dead processes.

        Rank r of n removes only the folders of ranks r, r + n, ..., so the ranks of one job are
        safe from each other even without locks.
        """
        with os.scandir(self._root) as entries:
            paths = [Path(entry) for entry in entries if entry.name.startswith(".partial-")]
        for path in paths:
            if LOCK.fullmatch(path.name):
                with suppress(PermissionError), locked(path):
                    pass  # releasing a lock removes its file
            elif (match := SCRATCH.fullmatch(path.name)) and self._rank.owns(int(match[1])):
                with locked(self._root / lock_name("scratch")):
                    if path != self._folder and live_job(path) is None:
                        shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        self._locks.close()  # first, since NFS cannot remove a folder with an open file in it
        shutil.rmtree(self._folder, ignore_errors=True)


def live_job(folder: Path) -> str | None:
    """The job that is using a scratch folder, or None. It is "" if the job file cannot be read."""
    if not (is_held(folder / _JOB_FILE) or is_held(folder)):
        return None
    try:
        return (folder / _JOB_FILE).read_text()
    except OSError:
        return ""
