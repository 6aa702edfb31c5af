"""Locks between jobs. A kill releases them. Some cluster file systems have none."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def flock(path: Path, flags: int = os.O_RDWR | os.O_CREAT) -> Iterator[int]:
    """Wait for the lock on a file, which NFS gives only to a process that may write to it."""
    descriptor = os.open(path, flags, 0o666)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Exclude other threads and processes, by a file that is there only meanwhile."""
    while True:
        with flock(path) as descriptor:
            if _is_at(descriptor, path):  # the last holder removes the file that we waited for
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


def is_held(path: Path) -> bool:
    """False also where the file system cannot tell."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise
