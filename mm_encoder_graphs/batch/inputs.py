"""Find the inputs, and store this rank's list of them on disk, so that memory stays flat."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from tqdm.auto import tqdm

from .lists import read_list
from .names import is_reserved_name, name_hash, output_name
from .ranks import Rank


class Input(NamedTuple):
    path: str  # absolute
    name: str  # of its output, under the output folder
    is_explicit: bool  # named by the user, not just found in a folder
    problem: str = ""  # why a folder could not be listed
    has_rival: bool = False  # whether an earlier input of this job may have the same output


def find_inputs(arguments: Sequence[str], lists: Sequence[str], out: Path) -> Iterator[Input]:
    """Yield every input with the name of its output.

    Arguments are named relative to the deepest folder that holds them all. List entries are named
    as written, so a list can grow, shrink or be split and no output moves.
    """
    out_path = PurePath(os.path.realpath(out))
    if "" in arguments:
        raise ValueError("an INPUT is empty")
    if arguments:
        paths = [os.path.abspath(argument) for argument in arguments]
        root = os.path.commonpath([p if os.path.isdir(p) else os.path.dirname(p) for p in paths])
        for argument, path in zip(arguments, paths, strict=True):
            parts = PurePath(path).relative_to(root).parts
            yield from _expand(str(Path(argument).absolute()), parts, out_path)
    for list_path in lists:
        for written, path in read_list(list_path):
            relative = os.path.normpath(written)
            if relative.partition(os.sep)[0] == os.pardir:
                relative = os.path.normpath(path)
            parts = tuple(part for part in relative.split(os.sep) if part not in ("", os.curdir))
            yield from _expand(path, parts, out_path)


def _expand(path: str, parts: tuple[str, ...], out: PurePath) -> Iterator[Input]:
    if os.path.isdir(path):
        yield from _walk(path, parts, out, ())
    else:
        yield Input(path, output_name(parts or ("_",)), is_explicit=True)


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
        yield Input(folder, output_name(parts or ("_",)), True, problem)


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
            " unique (name_hash, path, name))"
        )
        first_path, any_exists = None, False
        for found in tqdm(inputs, "finding files", unit="file", delay=2, disable=rank.number > 0):
            first_path = first_path or found.path
            any_exists = any_exists or os.path.lexists(found.path)
            key = name_hash(found.name)
            if rank.owns(key):
                path, name = (os.fsencode(PurePath(text)) for text in found[:2])
                self._database.execute(
                    "insert into inputs select :key, :path, :name, :named, :problem, count(*)"
                    " from inputs where name_hash = :key"
                    " on conflict do update set is_explicit = is_explicit or :named",
                    {"key": key, "path": path, "name": name}
                    | {"named": found.is_explicit, "problem": found.problem},
                )
        if first_path is None:
            raise ValueError("there are no files in the given folders and lists")
        if not any_exists:
            raise FileNotFoundError(f"no input exists; the first is {first_path}")

    def __len__(self) -> int:
        return self._database.execute("select count(*) from inputs").fetchone()[0]

    def groups(self) -> Iterator[Iterator[Input]]:
        """Yield groups of inputs, to be run one after another.

        No two inputs of a group can have the same output, so the one found first always gets it.
        """
        query = (
            "select path, name, is_explicit, problem from inputs"
            " where group_number = ? order by name"
        )
        last_group_query = "select coalesce(max(group_number), -1) from inputs"
        (last,) = self._database.execute(last_group_query).fetchone()
        for number in range(last + 1):
            yield (
                Input(os.fsdecode(path), os.fsdecode(name), bool(is_explicit), problem, number > 0)
                for path, name, is_explicit, problem in self._database.execute(query, (number,))
            )

    def close(self) -> None:
        self._database.close()
