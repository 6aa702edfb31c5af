"""Find the inputs in folders, globs and lists. This rank's stay on disk, so memory is flat."""

from __future__ import annotations

import glob
import io
import json
import os
import re
import sqlite3
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile
from pathlib import Path, PurePath
from typing import NamedTuple

from tqdm.auto import tqdm

from .names import (
    SHARD_SUFFIX,
    as_path,
    is_reserved_name,
    is_url,
    is_utf8,
    name_hash,
    output_name,
    shard_turn,
)
from .ranks import Rank
from .remote import list_url, url_parts

_MAX_LINE_LENGTH = 1 << 16
_COMMENT = re.compile(r"\s*#+(\s|$)")  # "#1.png" is a name, and is reported if it is missing


class Input(NamedTuple):
    path: str  # absolute, or a URL
    name: str  # of its output, under the output folder
    is_explicit: bool  # named by the user, not just found in a folder
    problem: str = ""  # why a folder could not be listed
    has_rival: bool = False  # whether an earlier input of this job may have the same output

    @property
    def is_shard(self) -> bool:
        return self.name.endswith(SHARD_SUFFIX)


# A path, its components below some folder, and whether the user named it.
Entry = tuple[str, Sequence[str], bool]


def find_inputs(arguments: Sequence[str], lists: Sequence[str], out: str) -> Iterator[Input]:
    """Yield every input with the name of its output.

    Arguments are named relative to the deepest folder that holds them all. List entries are named
    as written, so a list can grow, shrink or be split and no output moves.
    """
    if "" in arguments:
        raise ValueError("an INPUT is empty")
    paths = (argument.removeprefix("file://") for argument in arguments)
    located = [list_url(path) if is_url(path) else _locate(path) for path in paths]
    levels = zip(*(folder for folder, _ in located), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    given = (
        (path, (*folder[shared:], *parts), is_explicit)
        for folder, entries in located
        for path, parts, is_explicit in entries
    )
    real_out = PurePath(os.path.realpath(out))
    for path, parts, is_explicit in chain(given, *map(_listed, lists)):
        if os.path.isdir(path):
            yield from _walk(path, tuple(parts), real_out, ())
        else:
            yield Input(path, output_name(parts), is_explicit)


def _locate(argument: str) -> tuple[Sequence[str], Iterable[Entry]]:
    """The components of the folder that the argument's names start at, and what it stands for."""
    path, normal = Path(argument).absolute(), PurePath(os.path.abspath(argument))
    if os.path.isdir(normal):
        return normal.parts[1:], [(str(path), (), True)]
    # An existing name is never a pattern, even if it has brackets.
    folder = next(parent for parent in normal.parents if os.path.isdir(parent))
    if not os.path.lexists(path):
        found = glob.iglob(str(normal.relative_to(folder)), root_dir=folder, recursive=True)
        found = (match for match in found if not is_reserved_name(os.path.basename(match)))
        if first := next(found, None):
            matches = chain([first], found)
            return folder.parts[1:], ((str(folder / m), PurePath(m).parts, False) for m in matches)
    return normal.parts[1:-1], [(str(path), [normal.name], True)]


def _listed(list_path: str) -> Iterator[Entry]:
    for written, path in read_list(list_path):
        relative = PurePath(os.path.normpath(written))
        if relative.parts[:1] == (os.pardir,):
            relative = PurePath(os.path.normpath(path))
        parts = url_parts(path) if is_url(path) else relative.relative_to(relative.anchor).parts
        yield path, parts, True


def _walk(
    folder: str, parts: tuple[str, ...], out: PurePath, ancestors: tuple[PurePath, ...]
) -> Iterator[Input]:
    real = PurePath(os.path.realpath(folder))
    if any(visited.is_relative_to(real) for visited in ancestors):
        # A link to an ancestor is not followed. The job reports it as not a regular file.
        yield Input(folder, output_name(parts), is_explicit=False)
        return
    holds_outputs = real.is_relative_to(out)
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if holds_outputs and is_reserved_name(entry.name):
                    continue
                entry_parts = (*parts, entry.name)
                # Unlike `entry.is_dir`, `os.path.isdir` does not raise for a link to itself.
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    yield from _walk(entry.path, entry_parts, out, (*ancestors, real))
                else:
                    yield Input(entry.path, output_name(entry_parts), is_explicit=False)
    except OSError as error:
        problem = f"the folder cannot be listed ({error.strerror})"
        yield Input(folder, output_name(parts), True, problem)


def read_list(list_path: str) -> Iterator[tuple[str, str]]:
    """Stream a list of paths, one a line. Yield each as it is written, and as an absolute path.

    Relative paths start at the working folder or at the list's folder. The first that exists in
    either decides for the rest, so a list never mixes them.
    """
    bases = [os.getcwd(), os.path.dirname(os.path.abspath(list_path))]
    for line in _lines(list_path):
        line = line.removeprefix("file://")
        if is_url(url := _tidy(line)):
            yield url, url
            continue
        found = next(
            (
                (spelling, base)
                for spelling in map(as_path, _spellings(line))
                for base in bases
                if os.path.lexists(os.path.join(base, spelling))
            ),
            None,
        )
        if found is None and _COMMENT.match(line):
            continue
        written, base = found or (as_path(_tidy(line)), bases[0])
        if found and not os.path.isabs(written):
            bases = [base]
        yield written, os.path.join(base, written)


def _lines(path: str) -> Iterator[str]:
    with open(path, "rb") as file:
        encoding = json.detect_encoding(file.peek(4))
        # Bytes that are not UTF-8 are kept, since a file's name may contain them too.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        with io.TextIOWrapper(file, encoding, errors) as text:
            for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE_LENGTH), ""), 1):
                if "\0" in line or len(line) == _MAX_LINE_LENGTH:
                    raise ValueError(
                        f"{path}: line {number} is not a path; a list is text, with one path a line"
                    )
                # Concatenated lists have byte-order marks in the middle too.
                line = line.removesuffix("\n").removeprefix("\ufeff")
                if _tidy(line):
                    yield line


def _spellings(line: str) -> Iterator[str]:
    """The paths that a line may mean. The literal line comes first, so an exact match wins."""
    yield line
    tidy = _tidy(line)
    if not is_utf8(tidy):
        yield tidy
        tidy = tidy.encode(errors="surrogateescape").decode("cp1252", "replace")  # Windows' "ANSI"
    for text in dict.fromkeys([tidy, tidy.replace("\\", "/")]):
        yield from dict.fromkeys(
            [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
        )


def _tidy(line: str) -> str:
    line = line.strip()
    if len(line) > 1 and line[0] == line[-1] and line[0] in "\"'":
        line = line[1:-1]
    return os.path.expanduser(line) if line.startswith("~/") else line


class RankInputs:
    """One rank's inputs, without duplicates. Inputs whose outputs may collide go to one rank."""

    def __init__(self, inputs: Iterable[Input], rank: Rank) -> None:
        # With no name, SQLite uses a temporary file that goes away even after a kill.
        self._database = sqlite3.connect("")
        try:
            self._fill(inputs, rank)
        except BaseException as error:
            self.close()
            if isinstance(error, sqlite3.OperationalError):
                raise OSError(f"cannot keep the list of inputs ({error}); set TMPDIR") from None
            raise

    def _fill(self, inputs: Iterable[Input], rank: Rank) -> None:
        self._database.execute(
            "create table inputs (name_hash, path, name, is_explicit, problem, group_number,"
            " is_shard, unique (name_hash, path, name))"
        )
        first_path, any_exists = None, False
        for found in tqdm(inputs, "finding files", unit="file", delay=2, disable=rank.number > 0):
            if found.path.endswith(SHARD_SUFFIX):  # a result, which a glob of shards matches too
                continue
            first_path = first_path or found.path
            any_exists = any_exists or is_url(found.path) or os.path.lexists(found.path)
            key = name_hash(found.name)
            if rank.owns(shard_turn(found.name) if found.is_shard else key):
                path = found.path if is_url(found.path) else PurePath(found.path)
                self._database.execute(
                    "insert into inputs select :key, :path, :name, :is_explicit, :problem,"
                    " count(*), :is_shard from inputs where name_hash = :key"
                    " on conflict do update set is_explicit = is_explicit or :is_explicit",
                    found._asdict()
                    | {"key": key, "path": os.fsencode(path), "name": os.fsencode(found.name)}
                    | {"is_shard": found.is_shard},
                )
        if first_path is None:
            raise ValueError("there are no files in the given folders and lists")
        if not any_exists:
            raise FileNotFoundError(f"no input exists; the first is {first_path}")

    def count(self, shards: bool) -> int:
        query = "select count(*) from inputs where is_shard = ?"
        return self._database.execute(query, [shards]).fetchone()[0]

    def groups(self, shards: bool) -> Iterator[Iterator[Input]]:
        """Yield groups of shards, or of other files, to be run one after another.

        No two inputs of a group can have the same output, so the one found first always gets it.
        """
        query = (
            "select path, name, is_explicit, problem from inputs"
            " where group_number = ? and is_shard = ? order by name"
        )
        numbers = "select distinct group_number from inputs where is_shard = ? order by 1"
        for (number,) in self._database.execute(numbers, [shards]).fetchall():
            rows = self._database.execute(query, [number, shards])
            yield (
                Input(os.fsdecode(path), os.fsdecode(name), bool(is_explicit), problem, number > 0)
                for path, name, is_explicit, problem in rows
            )

    def close(self) -> None:
        self._database.close()
