"""Stream the rows of a data set's shard: a Parquet file, or a tar in WebDataset's convention."""

from __future__ import annotations

import os
import re
import tarfile
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from pathlib import PureWindowsPath
from typing import Any, BinaryIO, NamedTuple

from .formats import LFS_POINTER, LFS_REFUSAL, NotMediaError, is_named_like_media
from .limits import MAX_CELL_BYTES

_KEY_COLUMNS = ("key", "__key__")  # img2dataset's, and WebDataset's
_NOT_SAMPLES = re.compile(r"(\./)?(__[^/]*__(/.*)?|readme|license)", re.I)
_READ_BYTES = 8 << 20
_BATCH_ROWS = 4  # a cell may be a whole video


class Row(NamedTuple):
    key: str | None
    files: list[Any]  # its pictures, document or video
    problem: str = ""  # why it cannot be encoded
    progress: float = 0  # the part of the shard that has been read


def files_of(cell: Any) -> list[Any]:
    """Unpack a cell that is a list, or is the {bytes, path} structure that `datasets` writes."""
    if isinstance(cell, dict):
        return files_of(cell.get("path") if cell.get("bytes") is None else cell["bytes"])
    if isinstance(cell, list | tuple) or getattr(cell, "dtype", None) == object:  # noqa: E721
        return [file for each in cell for file in files_of(each) or [None]]
    return [] if cell is None else [cell]


def parquet_rows(file: BinaryIO, column: str | None, key_column: str | None) -> Iterator[Row]:
    import pyarrow.parquet as pq

    _refuse_pointer(file)
    # By default a row group is read whole. These options read it a page at a time.
    table = pq.ParquetFile(
        file, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    column, types = column or "image", {field.name: field.type for field in table.schema_arrow}
    if not _holds_files(types.get(column)):
        cause = f"its column {column!r} holds {types[column]}" if column in types else ""
        cause = cause or f"it has no column {column!r}"
        if "binary" not in str(types):  # a table of captions or addresses
            raise NotMediaError(f"{cause}, and no column holds bytes")
        usable = ", ".join(name for name in types if _holds_files(types[name]))
        remedy = f"give --column one of {usable}" if usable else "cells must be bytes"
        raise ValueError(f"{cause}; {remedy}")
    names = [name for name in types if name != column and not types[name].num_fields]
    if key_column not in (None, *names):
        raise ValueError(f"it has no keys in {key_column!r}; try one of {', '.join(names)}")
    key_column = key_column or next((name for name in _KEY_COLUMNS if name in names), None)
    wanted, total = list({column, key_column or column}), table.metadata.num_rows
    batches = table.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False)
    for number, values in enumerate(row for batch in batches for row in batch.to_pylist()):
        cell, key = values[column], values[key_column] if key_column else number
        if not key_column and isinstance(cell, dict) and (name := cell.get("path")):
            path = PureWindowsPath(name.partition("::")[0])  # takes both kinds of slash
            key = path.name if path.root or "://" in name else name
        files = files_of(cell)
        # A downloaded shard must not make the job read this machine's files.
        has_path = any(isinstance(each, str) for each in files)
        problem = "the cell has a path but no bytes; embed the files in the shard" * has_path
        key = key.decode(errors="backslashreplace") if isinstance(key, bytes) else key
        yield Row(None if key is None else str(key), files, problem, (number + 1) / total)


def _holds_files(kind: Any) -> bool:
    while hasattr(kind, "value_type"):  # a list or a dictionary
        kind = kind.value_type
    if str(kind).startswith("struct") and "bytes" in kind.names:
        kind = kind["bytes"].type
    return bool(re.fullmatch(r"null|\w*binary[^<]*", str(kind)))


def tar_rows(file: BinaryIO, column: str | None) -> Iterator[Row]:
    """A row for each key. `column` is the extension to take, if a key has several pictures."""
    _refuse_pointer(file)
    size, wanted, key = file.seek(0, os.SEEK_END), column or "picture or video", None

    def is_wanted(member: _Member) -> bool:
        if column is None:
            return is_named_like_media(member.info.name)
        return member.extension == column.lower().lstrip(".")

    @cache
    def keys_with_a_row() -> set[str]:
        """Only a tar whose members are not sorted, or that lacks a picture, is read twice."""
        position = file.tell()
        keys = {member.key for member in _members(file) if is_wanted(member)}
        file.seek(position)
        if not keys:
            raise NotMediaError(f"the archive has no {wanted} in it")
        return keys

    for key, members in groupby(_members(file), lambda member: member.key):
        found, files, problem = [], list[bytes](), ""
        for member in filter(is_wanted, members):
            found.append(member.extension)
            if not member.info.isreg():
                problem = "the member is a link; make the tar with -h and --hard-dereference"
            elif member.info.size > MAX_CELL_BYTES:
                problem = f"the file is over the limit of {MAX_CELL_BYTES:,} bytes for a row"
            elif not files:
                files.append(member.read())
        if len(found) > 1:
            problem = f"the key has several files; give --column one of {', '.join(found[:10])}"
        elif not found:
            if key in keys_with_a_row() or _NOT_SAMPLES.fullmatch(key):
                continue
            keys_with_a_row().add(key)
            problem = f"the key has no {wanted}"
        yield Row(key, files, problem, file.tell() / size)
    if key is None:
        keys_with_a_row()  # which refuses the archive


def _refuse_pointer(file: BinaryIO) -> None:
    file.seek(0)
    if file.read(len(LFS_POINTER)) == LFS_POINTER:
        raise ValueError(LFS_REFUSAL)


class _Member(NamedTuple):
    key: str  # the name up to the first dot of its last component
    extension: str
    info: tarfile.TarInfo
    read: Callable[[], bytes]


def _members(file: BinaryIO) -> Iterator[_Member]:
    file.seek(0)
    tar: Any = tarfile.open(fileobj=file, errors="backslashreplace")  # noqa: SIM115
    while info := tar.next():
        tar.members.clear()
        folder, slash, name = info.name.lstrip("/").rpartition("/")
        stem, dot, extension = name.partition(".")
        if stem and dot and not info.isdir():
            read = lambda info=info: tar.extractfile(info).read()  # noqa: E731
            yield _Member(folder + slash + stem, extension.lower(), info, read)
    # tarfile takes a cut, a damaged header or a hole for the end. Reading on checks gzip's sum too.
    rest = tar.fileobj.read(_READ_BYTES)
    if len(rest) in (0, _READ_BYTES) or rest.strip(b"\0"):
        raise ValueError("the archive is cut short, damaged, or several joined together")
