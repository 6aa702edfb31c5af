"""Text files: reading them as people save them, and writing JSON whole or not at all."""

import codecs
import json
import os
import secrets
from pathlib import Path


def read_text(path: str | os.PathLike[str]) -> str:
    """UTF-8 with or without a byte-order mark, or UTF-16 with one; any line ending."""
    data = Path(path).read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_json(path: Path, content: object) -> None:
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
