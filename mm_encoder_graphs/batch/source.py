"""An input file, and what a result records of it: its path, its stamp and its hash."""

from __future__ import annotations

import hashlib
import io
import os
import time
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote_to_bytes

from .names import as_path, as_text, is_utf8

IN_MEMORY_BYTES = 32 << 20
# The resolution of file times: the kernel's timer tick, or up to two seconds on file systems that
# store whole seconds.
_TICK, _COARSE_TICK = 0.02, 2.0


class InputFile:
    def __init__(self, path: str, file: io.BufferedReader) -> None:
        self.path, self.file = path, file
        # Taken before anything is read, so that a later change always shows.
        self._stat = os.fstat(file.fileno())

    @cached_property
    def content(self) -> bytes | None:
        """The bytes of a small file, or None. Hashing and decoding thus see the same version."""
        # Wait until the tick of the last write is over: another write in that tick would not change
        # the stamp.
        tick = _TICK if self._stat.st_ctime_ns % 10**9 else _COARSE_TICK
        if abs(age := time.time() - self._stat.st_ctime) < tick:
            time.sleep(tick - age)
        if self._stat.st_size > IN_MEMORY_BYTES:
            return None
        with self._from_start() as file:
            return file.read(self._stat.st_size)

    @cached_property
    def sha256(self) -> str:
        if self.content is not None:
            return hashlib.sha256(self.content).hexdigest()
        with self._from_start() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def metadata(self) -> dict[str, str]:
        text = as_text(self.path)
        return {
            "source": text if is_utf8(text) else Path(self.path).as_uri(),
            "source_stamp": _stamp(self._stat),
            "source_sha256": self.sha256,
        }

    def has_changed(self) -> bool:
        return _stamp(os.fstat(self.file.fileno())) != _stamp(self._stat)

    def is_untouched_source_of(self, stored: dict[str, str]) -> bool:
        """Whether this is the result's source file, unchanged, judged without reading it.

        The path is compared too, because files on two disks can have the same stamp.
        """
        has_stamp = stored.get("source_stamp") == _stamp(self._stat)
        return has_stamp and _is_same_file(_source_of(stored), self.path)

    def _from_start(self) -> io.BufferedReader:
        """A new reader, since the buffer of `file` may hold bytes from before `content`'s wait."""
        os.lseek(self.file.fileno(), 0, os.SEEK_SET)
        return open(self.file.fileno(), "rb", closefd=False)


def other_source(stored: dict[str, str], path: str) -> str | None:
    """The input of a stored result, if that is a different file from `path`."""
    source = _source_of(stored)
    return None if _is_same_file(source, path) else source


def _stamp(stat: os.stat_result) -> str:
    """A file's size, times and inode. It includes ctime, which unlike mtime cannot be set back."""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def _source_of(stored: dict[str, str]) -> str:
    source = as_path(stored.get("source", ""))
    if source.startswith("file://"):
        return os.fsdecode(unquote_to_bytes(source.removeprefix("file://")))
    return source


def _is_same_file(first: str, second: str) -> bool:
    try:
        return first == second or os.path.samefile(first, second)
    except (OSError, ValueError):
        return False
