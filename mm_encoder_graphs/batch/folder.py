"""The results in the output folder, which other jobs may be writing too.

A free name is claimed in one step, which fails if another job claimed it first. Every other change
to a result or to its stale file is checked and made under that name's lock.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

from ..output import copy_with_metadata, read_metadata
from .inputs import Input
from .local import LocalStorage
from .names import SHARD_SUFFIX, STALE_SUFFIX
from .provenance import Provenance, has_current_rules
from .remote import RemoteStorage
from .rows import read_footer
from .sources import other_source

REMEDY = "use another --out, or --overwrite to replace it"


class Stored(NamedTuple):
    name: str  # of the result, or of its stale file; empty if there is neither
    metadata: dict[str, str]


class OutputFolder:
    def __init__(
        self, storage: LocalStorage | RemoteStorage, provenance: Provenance, overwrite: bool = False
    ) -> None:
        self._storage, self._provenance, self._overwrite = storage, provenance, overwrite

    def find(self, name: str) -> Stored:
        """The result, even if it is set aside. A damaged file counts as none."""
        read = read_footer if name.endswith(SHARD_SUFFIX) else read_metadata
        for candidate in (name, _stale(name)):
            with suppress(FileNotFoundError, ValueError), self._storage.open(candidate) as file:
                return Stored(candidate, read(file))
        return Stored("", {})

    def is_wanted(self, stored: dict[str, str]) -> bool:
        """Whether this result is to be reused, provided that its input is the same."""
        if self._provenance.difference(stored):
            return False
        return has_current_rules(stored) or not self._overwrite

    def check_replaceable(
        self, item: Input, found: Stored, source: str, sha256: Callable[[], str]
    ) -> None:
        """Raise ValueError unless this input may write its result. `sha256` is seldom called."""
        path, stored = f"{self._storage.root}/{found.name}", found.metadata
        if not found.name:
            return
        if "format_version" not in stored:
            raise ValueError(f"{path} is in the way, and is not an output of this program")
        if not self._overwrite and (difference := self._provenance.difference(stored)):
            raise ValueError(f"{path} holds the result of {difference}; {REMEDY}")
        other = other_source(stored, source) or ""
        # Two inputs of one job would replace each other's result at every run.
        is_rival = item.has_rival and (os.path.exists(other) or not os.path.isabs(other))
        if other and (is_rival or not self._overwrite) and stored.get("source_sha256") != sha256():
            what = "file or column" if item.is_shard else "file"
            remedy = "use another --out" if is_rival else REMEDY
            raise ValueError(f"{path} holds the result of another {what}, {other}; {remedy}")

    @contextmanager
    def writing(
        self, name: str, found: Stored, check: Callable[[Stored], object]
    ) -> Iterator[BinaryIO]:
        """Write in place of what was `found`. `check` raises if what is there by then must stay."""
        with self._storage.new_file(name) as (file, publish):
            yield file
            if not found.name and publish(False):
                return
            with self._storage.locked(name):
                check(found := self.find(name))
                if not publish(False):
                    check(self.find(name))  # another job can claim a free name without the lock
                    publish(True)
                if found.name == _stale(name):
                    self._storage.remove(found.name)

    def mark_stale(self, name: str, source: str) -> bool:
        """Mark the result of a failed input as stale, and return whether there was one.

        The file is renamed, not deleted, because the input may just be on an unmounted disk.
        """
        try:
            if not self.find(name).metadata:
                return False
        except OSError:
            return False  # other readers cannot load a result from there either
        with self._storage.locked(name):
            found, stored = self.find(name)
            if other_source(stored, source) or self._provenance.difference(stored):
                return False
            if found == name:
                self._storage.rename(name, _stale(name))
        return True

    def keep(self, name: str, found: Stored, changes: dict[str, str]) -> bool:
        """Undo `mark_stale` and update the metadata. Returns False if what was `found` is gone."""

        def check(now: Stored) -> None:
            if now != found:
                raise ValueError("another job has replaced the result")

        if found.name != name:
            with self._storage.locked(name):
                if self.find(name) != found:
                    return False
                self._storage.rename(found.name, name)
            found = Stored(name, found.metadata)
        if changes.items() <= found.metadata.items():
            return True
        # The update is optional: on a read-only or full disk, the next run just hashes again.
        with suppress(OSError, ValueError):
            with self.writing(name, found, check) as new, self._storage.open(name) as old:
                copy_with_metadata(old, new, found.metadata | changes)
            return True
        return self.find(name) == found


def _stale(name: str) -> str:
    return name.rpartition(".")[0] + STALE_SUFFIX
