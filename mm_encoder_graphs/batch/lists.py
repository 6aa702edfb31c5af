"""Read lists of inputs, one path a line, in the common encodings. A list is streamed once."""

from __future__ import annotations

import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from .names import as_path, is_utf8

_MAX_LINE_LENGTH = 1 << 16
_COMMENT = re.compile(r"\s*#+(\s|$)")  # "#1.png" is a name, and is reported if it is missing


class ListEntry(NamedTuple):
    written: str  # as in the list, once tidied
    path: str  # absolute


def read_list(list_path: str) -> Iterator[ListEntry]:
    """Yield a list's entries. Relative paths start at the working folder or at the list's folder.

    The first relative path that exists in either decides for the rest, so a list never mixes them.
    """
    bases = [os.getcwd(), os.path.dirname(os.path.abspath(list_path))]
    for line in _lines(list_path):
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
        yield ListEntry(written, os.path.join(base, written))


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
