"""Where an input's result goes, as a function of the input's name alone.

Nothing here depends on the other inputs, on their order or on the number of ranks.
"""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from collections.abc import Sequence

from ..errors import without_secrets

SUFFIX, STALE_SUFFIX, SHARD_SUFFIX = ".safetensors", ".stale", ".encoded.parquet"
SCRATCH = re.compile(r"\.partial-(\d+)-([0-9a-f]{16})[0-9a-f]*")  # the rank, and a time
REPORT = re.compile(r"(?:failures|skipped)(?:\.rank-(\d+))?(?:\.job-\d+)?\.jsonl")  # the rank
LOCK = re.compile(r"\.partial-[0-9a-f]{16}\.lock")
# macOS stores a file's attributes beside it, under its name with the prefix "._".
_SHARD = re.compile(r"(?!\._).*\.(parquet|(?P<tar>tar(\.gz|\.bz2|\.xz)?|tgz))", re.I | re.S)
_URL = re.compile(r"[a-z][a-z0-9+.-]*(::[a-z0-9]+)*://", re.I)
NEEDS_EXTRA = "Parquet and tar shards need the shards extra: pip install pyarrow"
_NAME_BYTES = 255
_SURROGATE = re.compile("[\ud800-\udfff]")


def output_name(parts: Sequence[str]) -> str:
    """The path under the output folder, for the components of a relative path."""
    *folders, file = parts or ["_"]
    safe = [_safe(folder, "", folder == ".." or is_reserved_name(folder)) for folder in folders]
    if _SHARD.fullmatch(file):  # a tar keeps its suffix: img2dataset writes 0.tar and 0.parquet
        return os.path.join(*safe, _safe(file.removesuffix(".parquet"), SHARD_SUFFIX))
    return os.path.join(*safe, _safe(file, SUFFIX))


def is_tar(path: str) -> bool:
    return bool(
        (shard := _SHARD.fullmatch(without_secrets(path).partition("::")[0])) and shard["tar"]
    )


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def is_reserved_name(name: str) -> bool:
    """Whether the job itself may make a file or folder of this name."""
    name = name.casefold()
    return name.endswith((SUFFIX, STALE_SUFFIX)) or any(
        pattern.fullmatch(name) for pattern in (SCRATCH, REPORT, LOCK)
    )


def name_hash(name: str) -> int:
    """A 63-bit hash that ignores case and Unicode normalisation, as some file systems do."""
    folded = unicodedata.normalize("NFD", as_text(name)).casefold()
    return int.from_bytes(hashlib.sha256(folded.encode(errors="surrogateescape")).digest()[:8]) >> 1


def shard_turn(name: str) -> int:
    """A hash under which numbered shards follow each other, so that ranks get equal shares."""
    total = sum(map(int, re.findall("[0-9]+", name))) % 1009  # a prime, for numbers in big steps
    return name_hash(re.sub("[0-9]+", "", name)) + total


def lock_name(name: str) -> str:
    return f".partial-{name_hash(name):016x}.lock"


def as_text(path: str) -> str:
    """A path's bytes read as UTF-8, whatever the locale. Other bytes become lone surrogates."""
    return os.fsencode(path).decode(errors="surrogateescape")


def as_path(text: str) -> str:
    return os.fsdecode(text.encode(errors="surrogateescape"))


def is_utf8(text: str) -> bool:
    return not _SURROGATE.search(text)


def printable(text: str) -> str:
    """Escape line breaks, terminal escape codes and non-text bytes, which file names can hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in without_secrets(text))


def _safe(name: str, suffix: str, is_taken: bool = False) -> str:
    """Tag a name that is too long, or is not UTF-8, which safetensors' own reader cannot open."""
    if len(os.fsencode(name + suffix)) <= _NAME_BYTES and is_utf8(as_text(name)) and not is_taken:
        return name + suffix
    tag = "~" + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    room = _NAME_BYTES - len(tag + (suffix or SUFFIX))
    prefix = _SURROGATE.sub("_", as_text(name)).encode()[:room]
    return as_path(prefix.decode(errors="ignore") + tag + suffix)
