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
SCRATCH = re.compile(r"\.partial-(\d+)-[0-9a-f]{16}")  # each pattern captures a rank
REPORT = re.compile(r"(?:failures|skipped)(?:\.rank-(\d+))?\.jsonl")
_NAME_BYTES = 255


def output_name(parts: Sequence[str]) -> str:
    """The path under the output folder, for the components of a relative path with no `..`."""
    *folders, file = parts
    kept = [
        _tagged(folder) if _needs_tag(folder, "") or is_ours(folder) else folder
        for folder in folders
    ]
    return os.path.join(*kept, (_tagged(file) if _needs_tag(file, SUFFIX) else file) + SUFFIX)


def is_ours(name: str) -> bool:
    """Whether the job itself may make a file or folder of this name."""
    name = name.casefold()
    return name.endswith((SUFFIX, STALE_SUFFIX)) or any(
        pattern.fullmatch(name) for pattern in (SCRATCH, REPORT)
    )


def identity(name: str) -> int:
    """A 63-bit hash, equal for names that some file system would take for the same one."""
    folded = unicodedata.normalize("NFD", name).casefold()
    return int.from_bytes(hashlib.sha256(os.fsencode(folded)).digest()[:8]) >> 1


def _needs_tag(name: str, suffix: str) -> bool:
    """Too long, or not UTF-8, which safetensors' own reader cannot open."""
    encoded = name.encode(errors="replace")
    return len(encoded) + len(suffix) > _NAME_BYTES or encoded.decode() != name


def _tagged(name: str) -> str:
    tag = "~" + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    start = re.sub("[\ud800-\udfff]", "_", name).encode()[: _NAME_BYTES - len(tag + SUFFIX)]
    return start.decode(errors="ignore") + tag
