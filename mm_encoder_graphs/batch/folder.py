"""The results in the output folder, which other jobs may be writing too.

A free name is claimed with a hard link, which fails if another job claimed it first. Every other
change to a result or to its stale file is checked and made under that name's lock.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from ..atomic_write import write_bytes
from ..output import EncoderOutput, read_metadata, serialized
from .inputs import Input
from .names import STALE_SUFFIX, lock_name
from .provenance import Provenance, other_source
from .scratch import ScratchFolder, locked

REMEDY = "use another --out, or --overwrite to replace it"


class OutputFolder:
    def __init__(
        self, root: Path, scratch: ScratchFolder, provenance: Provenance, overwrite: bool = False
    ) -> None:
        self.root, self._scratch = root, scratch
        self._provenance, self.overwrite = provenance, overwrite
        self._real_root = root.resolve()

    def stored(self, name: str) -> dict[str, str]:
        """The metadata of the result, even if it is set aside. It is empty if there is none."""
        return _stored_file(self._checked_path(name))[1]

    def check_replaceable(self, item: Input, sha256: Callable[[], str]) -> None:
        """Raise ValueError unless this input may write its result. `sha256` is seldom called."""
        path, stored = _stored_file(self._checked_path(item.name))
        if path is None:
            return
        if "format_version" not in stored:
            raise ValueError(f"{path} is in the way, and is not an output of this program")
        if not self.overwrite and (difference := self._provenance.difference(stored)):
            raise ValueError(f"{path} holds the result of {difference}; {REMEDY}")
        other = other_source(stored, item.path)
        # Two inputs of one job would replace each other's result at every run.
        is_rival = item.has_rival and os.path.exists(other or "")
        if other and (is_rival or not self.overwrite) and stored.get("source_sha256") != sha256():
            remedy = "use another --out" if is_rival else REMEDY
            raise ValueError(f"{path} holds the result of another file, {other}; {remedy}")

    def write(self, item: Input, output: EncoderOutput, metadata: dict[str, str]) -> None:
        def check() -> None:
            self.check_replaceable(item, lambda: metadata["source_sha256"])

        name = item.name
        path = self._checked_path(name)
        stale = path.with_suffix(STALE_SUFFIX)
        with self._scratch.new_file() as new:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(new, serialized(output, metadata))
            if not os.path.lexists(stale) and _link(new, path):
                return
            with self._locked(name):
                check()
                if not _link(new, path):
                    # Check again: another job can claim a free name without the lock. It needs the
                    # lock to change a claimed one.
                    check()
                    os.replace(new, path)
                if _is_output(stale):
                    stale.unlink(missing_ok=True)

    def mark_stale(self, name: str, input_path: str) -> bool:
        """Mark the result of a failed input as stale, and return whether there was one.

        The file is renamed, not deleted, because the input may just be on an unmounted disk.
        """
        try:
            if not self.stored(name):
                return False
        except (OSError, ValueError):
            return False  # other readers cannot load a result from there either
        with self._locked(name):
            path, stored = _stored_file(self.root / name)
            if not path or other_source(stored, input_path) or self._provenance.difference(stored):
                return False
            os.replace(path, path.with_suffix(STALE_SUFFIX))
        return True

    def keep(self, name: str, stored: dict[str, str], changes: dict[str, str]) -> bool:
        """Undo `mark_stale` and update the metadata. Returns False if `stored` is gone."""
        path = self.root / name
        if _is_output(stale := path.with_suffix(STALE_SUFFIX)) and not _is_output(path):
            with self._locked(name):
                if _stored_file(path) != (stale, stored):
                    return False
                if _link(stale, path):
                    stale.unlink()
                elif _stored_file(path)[0] == stale:
                    os.replace(stale, path)
                else:
                    return False
        if not changes:
            return True
        # The update is optional: on a read-only or full disk, the next run just hashes again.
        with suppress(OSError), self._scratch.new_file() as new:
            copied = _copy_with_metadata(path, new, changes)
            with self._locked(name):
                if not copied == stored == read_metadata(path):
                    return False
                os.replace(new, path)
                return True
        return _stored_file(path) == (path, stored)

    def _locked(self, name: str) -> AbstractContextManager[None]:
        return locked(self.root / lock_name(name))

    def _checked_path(self, name: str) -> Path:
        path = self.root / name
        if not Path(os.path.realpath(path.parent)).is_relative_to(self._real_root):
            raise ValueError(f"{path.parent} is a link that leads out of {self.root}")
        return path


def _stored_file(path: Path) -> tuple[Path | None, dict[str, str]]:
    """The result at `path`, or else its stale file, and its metadata. Damaged files are ignored."""
    for candidate in (path, path.with_suffix(STALE_SUFFIX)):
        with suppress(FileNotFoundError, ValueError):
            return candidate, read_metadata(candidate)
    return None, {}


def _is_output(path: Path) -> bool:
    try:
        return "format_version" in read_metadata(path)
    except (OSError, ValueError):
        return False


def _link(file: Path, name: Path) -> bool:
    """Make a hard link. Returns False if the name is taken or the file system has no hard links."""
    try:
        os.link(file, name)
    except OSError:
        return False
    return True


def _copy_with_metadata(path: Path, copy: Path, changes: dict[str, str]) -> dict[str, str]:
    """Copy a safetensors file with changes to its metadata, and return the old metadata.

    Tensor offsets count from the end of the header, so the data is copied as it is.
    """
    with open(path, "rb") as old, open(copy, "xb") as new:
        header = json.loads(old.read(int.from_bytes(old.read(8), "little")))
        metadata = header.get("__metadata__", {})
        text = json.dumps(header | {"__metadata__": metadata | changes}).encode()
        text += b" " * (-len(text) % 8)
        new.write(len(text).to_bytes(8, "little") + text)
        shutil.copyfileobj(old, new)
        new.flush()
        os.fsync(new.fileno())
    with suppress(OSError):  # not every file system has modes
        shutil.copymode(path, copy)
    return metadata
