"""An open input, and what a result records of it: its path, its stamp and its hash."""

from __future__ import annotations

import hashlib
import io
import os
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote_to_bytes

from ..errors import without_secrets
from ..media.formats import open_regular_file
from .names import as_path, as_text, is_url, is_utf8
from .remote import open_url

IN_MEMORY_BYTES = 32 << 20
# The resolution of file times: the kernel's timer tick, or up to two seconds on file systems that
# store whole seconds.
_TICK, _COARSE_TICK = 0.02, 2.0


class InputFile(ExitStack):
    """A local file or a URL. Its `stamp` changes whenever its content does, or else is empty."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path, self._stat = public_path(path), None
        # Not `cached_property`, which in Python 3.11 lets one thread compute at a time.
        self._content: bytes | BinaryIO | None = None
        self._sha256 = ""
        if is_url(path):
            self.file, self.stamp = open_url(path)
        else:
            self.file = open_regular_file(path)
            # Taken before anything is read, so that a later change always shows.
            self._stat = os.fstat(self.file.fileno())
            self.stamp = _stamp(self._stat)
        self.enter_context(self.file)

    def content(self) -> bytes | BinaryIO:
        """A small file's bytes, so that hashing and decoding see one version; or a file on disk."""
        if self._content is None:
            self._content = self._read(self._stat) if self._stat else self._download()
        return self._content

    def _read(self, stat: os.stat_result) -> bytes | BinaryIO:
        # Wait until the tick of the last write is over: another write in that tick would not change
        # the stamp.
        tick = _TICK if stat.st_ctime_ns % 10**9 else _COARSE_TICK
        if abs(age := time.time() - stat.st_ctime) < tick:
            time.sleep(tick - age)
        if stat.st_size > IN_MEMORY_BYTES:
            return self.file
        with _from_start(self.file) as file:
            return file.read(stat.st_size)

    def _download(self) -> bytes | BinaryIO:
        self.file.seek(0)
        if len(start := self.file.read(IN_MEMORY_BYTES + 1)) <= IN_MEMORY_BYTES:
            return start
        copy = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        copy.write(start)
        shutil.copyfileobj(self.file, copy, 1 << 24)
        copy.flush()
        return copy

    def sha256(self) -> str:
        if not self._sha256:
            data = self.content()
            with io.BytesIO(data) if isinstance(data, bytes) else _from_start(data) as file:
                self._sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        return self._sha256

    def metadata(self) -> dict[str, str]:
        text = as_text(self.path)
        source = text if is_utf8(text) else Path(self.path).as_uri()
        return {"source": source, "source_stamp": self.stamp, "source_sha256": self.sha256()}

    def has_changed(self) -> bool:
        return self._stat is not None and _stamp(os.fstat(self.file.fileno())) != self.stamp


def public_path(path: str) -> str:
    """A URL's secrets become a hash, since a query may be all that tells two files apart."""
    public = without_secrets(path) if is_url(path) else path
    return path if public == path else f"{public}#{short_hash(path)}"


def is_untouched(stored: dict[str, str], path: str, stamp: str) -> bool:
    """Whether a result's source is this file, unchanged, judged without reading it.

    The path is compared too, because files on two disks can have the same stamp.
    """
    return bool(stamp) and stored.get("source_stamp") == stamp and not other_source(stored, path)


def other_source(stored: dict[str, str], path: str) -> str | None:
    """The input of a stored result, if that is a different file from `path`."""
    source = as_path(stored.get("source", ""))
    if source.startswith("file://"):
        source = os.fsdecode(unquote_to_bytes(source.removeprefix("file://")))
    try:
        return None if source == path or os.path.samefile(source, path) else source
    except (OSError, ValueError):
        return source


def short_hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _stamp(stat: os.stat_result) -> str:
    """A file's size, times and inode. It includes ctime, which unlike mtime cannot be set back."""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def _from_start(file: BinaryIO) -> Any:
    """A new reader, since the buffer of `file` may hold bytes from before `content`'s wait."""
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return open(file.fileno(), "rb", closefd=False)
