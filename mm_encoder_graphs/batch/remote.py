"""Inputs and output folders that are fsspec URLs."""

from __future__ import annotations

import glob
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import takewhile
from typing import Any, BinaryIO

from ..errors import JobError, first_line, without_secrets
from .names import is_reserved_name, is_tar

_BLOCK_BYTES = 1 << 16  # the least that a read fetches; s3fs would take 50 MiB for a header
_VERSION_KEY = re.compile("etag|mtime|modified|updated|created|blob_id", re.I)


def url_parts(url: str) -> list[str]:
    path = without_secrets(url).split("://", 1)[-1].partition("::")[0]
    return [part for part in path.split("/") if part not in ("", ".")]


def list_url(url: str) -> tuple[list[str], list[tuple[str, list[str], bool]]]:
    """For a file, a folder or a glob: the folder that its names start at, and its files."""
    try:
        fs, path = _file_system(url)
        parts = url_parts(url)
        try:
            if fs.info(path)["type"] == "file":
                return parts[:-1], [(url, parts[-1:], True)]
            folder, found = parts, fs.find(path)
        except FileNotFoundError:
            folder = list(takewhile(lambda part: not glob.has_magic(part), parts))
            matches = fs.glob(path, detail=True).items()
            found = [f for m, i in matches for f in ([m] if i["type"] == "file" else fs.find(m))]
    except Exception as error:  # each back end has error classes of its own
        raise OSError(f"cannot list {url} ({first_line(error)})") from None
    head, _, tail = url.rpartition(path)  # the protocol, and any host or chained URL
    names = ((file, file.rpartition("/")[2]) for file in found)  # a folder's marker has no name
    urls = [
        head + file + tail.lstrip("/")
        for file, name in names
        if name and not is_reserved_name(name)
    ]
    if not urls:
        raise FileNotFoundError(f"there are no files at {url}")
    return folder, [(each, url_parts(each)[len(folder) :], False) for each in urls]


def open_url(url: str) -> tuple[BinaryIO, str]:
    """The file and its stamp, which is empty if the store says nothing that shows a change."""
    fs, path = _file_system(url)
    info = fs.info(path)
    versions = [str(info[key]) for key in sorted(info) if _VERSION_KEY.search(key) and info[key]]
    stamp = " ".join([str(info["size"]), *versions]) if versions else ""
    # A tar is read from end to end, in small pieces.
    return fs.open(path, block_size=8 << 20 if is_tar(url) else _BLOCK_BYTES), stamp


def _file_system(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    try:
        fs, path = url_to_fs(url)
    except ImportError as error:
        need = "S3 needs the s3 extra: pip install s3fs" if "s3fs" in str(error) else error
        raise ValueError(need) from None
    fs.invalidate_cache(path)  # a cached listing would hide what other jobs have written
    return fs, path


class RemoteStorage:
    """A `LocalStorage` with no locks and no scratch files: an upload shows once it is whole."""

    def __init__(self, url: str) -> None:
        self.root, (self._fs, self._path) = url.rstrip("/"), _file_system(url)
        # A store that can refuse to replace a file keeps two jobs from both getting one name.
        for self._creating_mode in ("xb", "wb"):
            try:
                with self.new_file(probe := f".partial-{secrets.token_hex(8)}") as (file, publish):
                    file.write(b"0")
                    publish(True)
                break
            except (JobError, ValueError):
                if self._creating_mode == "wb":
                    raise
        with suppress(OSError):  # a job may be allowed to write, but not to delete
            self.remove(probe)

    def open(self, name: str) -> BinaryIO:
        with self._faults(but=FileNotFoundError):
            return self._fs.open(self._uncached(name), block_size=_BLOCK_BYTES)

    def locked(self, name: str) -> nullcontext[None]:
        return nullcontext()

    def rename(self, old: str, new: str) -> None:
        with self._faults():
            self._fs.cp_file(self._uncached(old), self._uncached(new))  # `mv` expands wildcards
        self.remove(old)

    def remove(self, name: str) -> None:
        with self._faults():
            self._fs.rm_file(self._uncached(name))

    @contextmanager
    def new_file(self, name: str) -> Iterator[tuple[BinaryIO, Callable[[bool], bool]]]:
        outcome, path = "", self._uncached(name)

        def publish(may_replace: bool) -> bool:
            nonlocal outcome
            if not outcome and (may_replace or mode == "xb"):
                file.close()
                try:
                    file.commit()
                    outcome = "published"
                except OSError:
                    if mode == "wb" or not self._fs.exists(self._uncached(name)):
                        raise
                    outcome = "another job was first"
            return outcome == "published"

        with self._faults(but=(ValueError, RuntimeError)):  # an input's, and the device's
            mode = "wb" if self._fs.exists(path) else self._creating_mode
            file = self._create(path, mode)
            try:
                yield file, publish
            finally:
                if outcome != "published":
                    with suppress(Exception):
                        file.closed = True  # or collecting it would upload the rest
                    with suppress(Exception):
                        file.discard()

    @contextmanager
    def _faults(self, but: Any = ()) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, (JobError, but)):
                raise
            raise JobError(f"cannot write to {self.root} ({first_line(error)})") from None

    def _create(self, path: str, mode: str) -> Any:
        try:
            return self._fs.open(path, mode, autocommit=False)
        except FileNotFoundError:
            if not self._fs.exists(path.partition("/")[0] or "/"):  # never create a bucket
                raise
        self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return self._fs.open(path, mode, autocommit=False)

    def _uncached(self, name: str) -> str:
        self._fs.invalidate_cache(path := f"{self._path.rstrip('/')}/{name}")
        return path
