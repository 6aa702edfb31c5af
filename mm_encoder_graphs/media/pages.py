"""The pages of a document, as inputs of `encode_images`."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from .picture_files import page_positions
from .sources import FileInput, is_file, opened, snapshot


@dataclass(frozen=True)
class Page:
    """One page, which is decoded or rendered only when it is encoded, for that model's size."""

    source: Path | bytes = field(repr=False)
    number: int  # from 1
    position: int = field(repr=False)


def pages(file: FileInput) -> list[Page]:
    """The pages of a PDF, TIFF or HEIF file, for `encode_images`. Any other picture has one."""
    if not is_file(file):
        raise ValueError(
            f"expected one file's path, bytes, file object or data URL, not {type(file).__name__}"
        )
    source = snapshot(file)
    with opened(source) as document:
        positions = page_positions(document)
    return [Page(source, number, position) for number, position in enumerate(positions, 1)]
