"""Capture profiles: TOML files, given by path or by the name of a built-in one."""

from __future__ import annotations

import errno
import io
import json
import os
import tomllib
from pathlib import Path
from typing import Any

# In a checkout this is a symlink to the top-level configs/. A wheel holds the files themselves.
BUILT_IN_FOLDER = Path(__file__).parents[1] / "configs"
MAX_PROFILE_BYTES = 1 << 20


def read_profile(path_or_name: str | os.PathLike[str]) -> dict[str, Any]:
    with open(_resolve(path_or_name), "rb") as file:
        data = file.read(MAX_PROFILE_BYTES + 1)  # a pipe has no size to check beforehand
    if len(data) > MAX_PROFILE_BYTES:
        raise ValueError(f"a profile's size in bytes is over the limit of {MAX_PROFILE_BYTES:,}")
    try:
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _resolve(path_or_name: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """An existing file takes precedence over a built-in profile. A folder does not."""
    built_in = {path.stem: path for path in sorted(BUILT_IN_FOLDER.glob("*.toml"))}
    exists = os.path.lexists(path_or_name)
    if path_or_name in built_in and (not exists or os.path.isdir(path_or_name)):
        return built_in[str(path_or_name)]
    if not exists:
        message = f"No such file or built-in profile ({', '.join(built_in)})"
        raise FileNotFoundError(errno.ENOENT, message, os.fspath(path_or_name))
    return path_or_name
