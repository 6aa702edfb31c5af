"""Write a file atomically: readers see the old content or the new, never a part."""

import json
import os
import secrets
from pathlib import Path


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    partial = Path(path).parent / f".{secrets.token_hex(8)}.partial"
    try:
        with open(partial, "xb") as file:
            file.write(data)
            file.flush()
            # Without fsync, a power cut can leave the new name on data that never reached the disk.
            os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_json(path: Path, content: object) -> None:
    write_bytes(path, f"{json.dumps(content, indent=1)}\n".encode())
