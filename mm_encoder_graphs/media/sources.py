"""Open a file given as a path, bytes, a file object or a data URL. No other URL is fetched."""

from __future__ import annotations

import base64
import errno
import inspect
import io
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, cast
from urllib.parse import unquote_to_bytes

from .formats import HEAD_BYTES, identify, open_regular_file, refuse_base64

logger = logging.getLogger(__name__)

FileInput = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO
Warn = Callable[[str], None]  # tells the user that part of an input does not reach the tower

_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{1,20}://|\s*https?:/", re.I)  # `Path` drops one slash
_DATA_URL = re.compile(r"\s*data:([^,]{0,500}),", re.I)
_SPOOL_BYTES = 64 << 20  # a longer stream is spooled to a temporary file


def is_file(item: object) -> bool:
    ispath_or_bytes = isinstance(item, str | os.PathLike | bytes | bytearray | memoryview)
    return ispath_or_bytes or hasattr(item, "read")


def is_stream(item: Any) -> bool:
    """Whether this is a file object that can be read only once."""
    return hasattr(item, "read") and not (hasattr(item, "seekable") and item.seekable())


def is_plain_file(file: object) -> bool:
    """Whether a file object is on disk or in memory itself, unlike a member of an archive."""
    return type(getattr(file, "raw", file)) in (io.FileIO, io.BytesIO)


def file_name(item: object) -> str | None:
    """The name of a path, or of the file behind a file object or a PIL image, if there is one."""
    if not isinstance(item, str | os.PathLike):
        item = getattr(item, "filename", None) or getattr(item, "name", None)
    if isinstance(item, str | os.PathLike) and not _DATA_URL.match(name := os.fsdecode(item)):
        return name
    return None


def warn_about(name: str | None, otherwise: str = "the input") -> Warn:
    # A file's name is quoted, since it can hold line breaks and a terminal's escape codes.
    return partial(logger.warning, "%s: %s", repr(name) if name else otherwise)


def frames_of_url(item: object) -> list[str] | None:
    """A data URL for each frame, if this is a video as vLLM's clients send it: a list of JPEGs."""
    header = _DATA_URL.match(item) if isinstance(item, str) else None
    if not header or header[1].partition(";")[0].lower() != "video/jpeg":
        return None
    return [f"data:;base64,{frame}" for frame in header.string[header.end() :].split(",")]


@contextmanager
def opened(source: Any) -> Iterator[BinaryIO]:
    """Open `source` as a seekable file. The file's name is added to a ValueError from the block."""
    if isinstance(source, str | os.PathLike):
        source = path_or_bytes(source)
    try:
        if isinstance(source, str):
            with open_regular_file(source) as file:
                yield file
        elif isinstance(source, bytes | bytearray | memoryview):
            yield io.BytesIO(bytes(source))
        else:
            with _borrowed(source) as borrowed:
                yield borrowed
    except ValueError as error:
        name = file_name(source)
        raise ValueError(f"{name}: {error}" if name else str(error)) from None


def snapshot(source: Any) -> Path | bytes:
    """The file's absolute path, or a copy of its bytes.

    Later changes to the working folder, a buffer or a file object do not affect the result.
    """
    if isinstance(source, str | os.PathLike):
        source = path_or_bytes(source)
    if isinstance(source, str):
        return Path(source).absolute()
    with opened(source) as file:
        identify(file)  # refuses an unknown format before the whole file is read
        return file.read()


def path_or_bytes(source: str | os.PathLike[str]) -> str | bytes:
    """The path, or the bytes of a data URL. An existing file with exactly that name always wins.

    No error message repeats a URL, which may hold a secret.
    """
    text = os.fsdecode(source)
    try:
        os.lstat(text)
    except (OSError, ValueError) as error:
        if frames_of_url(text):
            raise ValueError("this is a video, not an image; encode_videos takes it") from None
        if header := _DATA_URL.match(text):
            return _data_of(header[1], text[header.end() :])
        if _URL.match(text):
            raise ValueError(
                "this is a URL, and URLs are never fetched; pass the file's bytes or its path"
            ) from None
        refuse_base64(text[:HEAD_BYTES].encode(errors="replace"))
        if not isinstance(error, OSError) or error.errno == errno.ENAMETOOLONG:
            raise ValueError(
                f"{text[:40]!r}... ({len(text):,} characters) is neither a path nor a data URL"
            ) from None
    return text


def _data_of(header: str, payload: str) -> bytes:
    data = unquote_to_bytes(payload)
    if not header.strip().lower().endswith("base64"):
        return data
    try:
        return base64.urlsafe_b64decode(data + b"==")  # either alphabet, padded or not
    except ValueError:
        raise ValueError("the data URL's base64 is damaged or cut short") from None


@contextmanager
def _borrowed(file: Any) -> Iterator[BinaryIO]:
    """Yield a caller's file object, or a seekable copy of it, and leave the original open.

    As in Pillow, a file that can seek is read from its start.
    """
    if getattr(file, "closed", False):
        raise ValueError("the file object is closed")
    if inspect.iscoroutinefunction(file.read):
        raise ValueError("the file object is asynchronous; pass `await file.read()`")
    if isinstance(file, io.IOBase) and not file.readable():
        raise ValueError("the file object cannot be read; open it with 'rb'")
    position = _rewind(file)
    try:
        if position is not None and is_plain_file(file):
            yield file
            return
        # Decoders seek, and some read `fileno()` directly, which is wrong for a gzip stream.
        with SpooledTemporaryFile(_SPOOL_BYTES) as spool:
            copy = cast(BinaryIO, spool)
            while copy.tell() < HEAD_BYTES and copy.write(_first_bytes(file)):
                pass
            identify(copy)  # refuses an unknown format before the whole file is read
            copy.seek(0, os.SEEK_END)
            shutil.copyfileobj(file, copy)
            yield copy
    finally:
        if position is not None:
            file.seek(position)


def _first_bytes(file: Any) -> bytes:
    if isinstance(file, io.TextIOBase) or isinstance(data := file.read(HEAD_BYTES), str):
        raise ValueError("the file object gives text, not bytes; open it with 'rb'")
    return data


def _rewind(file: Any) -> int | None:
    """Seek to the start, and return the previous position, or None if the file cannot seek."""
    try:
        position = file.tell()
        file.seek(0)
    except (AttributeError, OSError):
        return None
    return position
