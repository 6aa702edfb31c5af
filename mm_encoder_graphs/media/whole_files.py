"""Prepare a file of any kind, as a data set holds it: its video, or every one of its pages."""

from __future__ import annotations

from collections.abc import Iterator
from threading import Event
from typing import BinaryIO

from ..tower.spec import TowerSpec
from .formats import identify
from .images import read_page
from .limits import check_document_tokens
from .picture_files import is_animation, page_positions
from .prepared import Prepared
from .preprocess import Preprocessor
from .sampling import Sampling
from .sources import warn_about
from .videos import read_clip

_PAGES_TO_ESTIMATE = 16  # a cover or a fold-out may be much larger than the other pages


def decode(
    preprocessor: Preprocessor,
    spec: TowerSpec,
    sampling: Sampling,
    name: str,
    file: BinaryIO,
    stop: Event,
) -> Iterator[Prepared]:
    """A document that is too large is refused well before all its pages are in memory."""
    warn = warn_about(name)
    if identify(file).kind == "video" or is_animation(file):
        yield read_clip(file, preprocessor.resizer("video"), sampling, warn, stop)
        return
    sizer, positions, tokens = preprocessor.image_sizer(), page_positions(file), 0
    for number, position in enumerate(positions, 1):
        try:
            page = sizer.image(read_page(file, position, warn, sizer.pixel_range))
        except ValueError as error:
            raise ValueError(f"page {number}: {error}" if len(positions) > 1 else error) from None
        tokens += spec.tokens(page.grid)
        if number >= min(_PAGES_TO_ESTIMATE, len(positions)):
            check_document_tokens(tokens * len(positions) // number, len(positions))
        yield page
