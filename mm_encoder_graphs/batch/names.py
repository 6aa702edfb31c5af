"""Where an input's result goes, as a function of the input's name alone.

Nothing here depends on the other inputs, on their order or on the number of ranks.
"""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from collections.abc import Sequence

SUFFIX, STALE_SUFFIX = ".safetensors", ".stale"
SCRATCH = re.compile(r"\.partial-(\d+)-([0-9a-f]{8})[0-9a-f]{8}")  # the rank, and the job
REPORT = re.compile(r"(?:failures|skipped)(?:\.rank-(\d+))?(?:\.job-\d+)?\.jsonl")  # the rank
LOCK = re.compile(r"\.partial-[0-9a-f]{16}\.lock")
_NAME_BYTES = 255
_SURROGATE = re.compile("[\ud800-\udfff]")


def output_name(parts: Sequence[str]) -> str:
    """The path under the output folder, for the components of a relative path with no `..`."""
    *folders, file = parts
    safe = [
        _tagged(folder) if _needs_tag(folder, "") or is_reserved_name(folder) else folder
        for folder in folders
    ]
    return os.path.join(*safe, (_tagged(file) if _needs_tag(file, SUFFIX) else file) + SUFFIX)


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
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _needs_tag(name: str, suffix: str) -> bool:
    """Whether a name is too long or is not UTF-8, which safetensors' own reader cannot open."""
    return len(os.fsencode(name + suffix)) > _NAME_BYTES or not is_utf8(as_text(name))


def _tagged(name: str) -> str:
    tag = "~" + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    prefix = _SURROGATE.sub("_", as_text(name)).encode()[: _NAME_BYTES - len(tag + SUFFIX)]
    return as_path(prefix.decode(errors="ignore") + tag)
