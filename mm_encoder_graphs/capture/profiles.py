"""Capture profiles: TOML files, given by path or by the name of a built-in one."""

from __future__ import annotations

import io
import json
import os
import tomllib
from pathlib import Path
from typing import Any, BinaryIO

# In a checkout this is a symlink to the top-level configs/. A wheel holds the files themselves.
BUILT_IN_FOLDER = Path(__file__).parents[1] / "configs"
MAX_PROFILE_BYTES = 1 << 20


def read_profile(path_or_name: str | os.PathLike[str]) -> dict[str, Any]:
    with _open(path_or_name) as file:
        data = file.read(MAX_PROFILE_BYTES + 1)  # a pipe has no size to check beforehand
    if len(data) > MAX_PROFILE_BYTES:
        raise ValueError(f"a profile's size in bytes is over the limit of {MAX_PROFILE_BYTES:,}")
    try:
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _open(path_or_name: str | os.PathLike[str]) -> BinaryIO:
    """An existing file takes precedence over a built-in profile. A folder does not."""
    try:
        return open(path_or_name, "rb")
    except (FileNotFoundError, IsADirectoryError) as error:
        names = sorted(path.stem for path in BUILT_IN_FOLDER.glob("*.toml"))
        if path_or_name in names:
            return open(BUILT_IN_FOLDER / f"{path_or_name}.toml", "rb")
        if isinstance(error, FileNotFoundError):
            error.strerror = f"No such file or built-in profile ({', '.join(names)})"
        raise
