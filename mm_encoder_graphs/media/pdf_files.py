"""Count and render a PDF's pages with PDFium."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, BinaryIO

from PIL import Image

from .limits import check_picture_size

# A PDF has no pixels of its own. A page gets this many, which is A4 at 208 dpi, or 144 dpi if that
# is more, before the model's own range applies.
PAGE_PIXELS = 2048 * 2048
_MIN_PIXELS_PER_POINT = 2

# PDFium is not thread-safe, even with separate documents. A fork waits for this lock.
fork_lock: Any = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=fork_lock.acquire,
        after_in_parent=fork_lock.release,
        after_in_child=fork_lock._at_fork_reinit,
    )


def count_pages(file: BinaryIO) -> int:
    with _opened_pdf(file) as pdf:
        return len(pdf)


@contextmanager
def _opened_pdf(file: BinaryIO) -> Iterator[Any]:
    """Open it anew for each page, since PDFium keeps all that it has read until it is closed."""
    try:
        with fork_lock:
            import pypdfium2 as pdfium
    except ImportError:
        raise ValueError("PDF needs the pdf extra: pip install pypdfium2") from None
    try:
        with fork_lock, closing(pdfium.PdfDocument(file)) as pdf:
            if pdf.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
                raise ValueError(
                    "the PDF is an XFA form, with no pages of its own; print it to PDF"
                )
            pdf.init_forms()  # or filled-in fields are not drawn
            yield pdf
    except pdfium.PdfiumError as error:
        is_locked = "password" in str(error).lower() or "security" in str(error).lower()
        cause = "is encrypted; decrypt it first" if is_locked else f"is damaged ({error})"
        raise ValueError(f"the PDF {cause}") from None


def render_page(
    file: BinaryIO, index: int, low: float, high: float, long_side: int | None
) -> Image.Image:
    """Render a page with an area of `low` to `high` pixels, unless `long_side` is given."""
    with _opened_pdf(file) as pdf, closing(pdf[index]) as page:
        width, height = page.get_size()
        pixels = max(PAGE_PIXELS, width * height * _MIN_PIXELS_PER_POINT**2)
        scale = math.sqrt(max(low, min(pixels, high)) / (width * height))
        if long_side is not None:
            scale = long_side / max(width, height)
        check_picture_size(math.ceil(height * scale), math.ceil(width * scale))
        with closing(page.render(scale=scale)) as bitmap:
            image = bitmap.to_pil().convert("RGB")
        if image.getcolors(1) and page.get_textpage().get_text_bounded().strip():
            raise ValueError(
                "the page has text but comes out blank; install the fonts that it uses"
            )
        return image
