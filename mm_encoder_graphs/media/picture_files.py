"""Open a picture's file with Pillow, or a PDF with PDFium, and find its pages."""

from __future__ import annotations

import errno
import io
import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, BinaryIO

from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from ..errors import first_line
from .formats import HDR_TRANSFERS, identify
from .limits import MAX_PAGES, check_picture_size

_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_PREVIEW_OR_MASK = 0b101  # bits of a TIFF's NewSubfileType
_PREVIEW = 2  # a value of the older SubfileType
RAW_REFUSAL = "this is a camera's raw file, such as DNG; export it as JPEG or TIFF"
# A PDF has no pixels of its own. A page gets this many, which is A4 at 208 dpi, or 144 dpi if that
# is more, before the model's own range applies.
PAGE_PIXELS = 2048 * 2048
_MIN_PIXELS_PER_POINT = 2

# PDFium is not thread-safe, even with separate documents. A fork waits for this lock.
_lock: Any = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit
    )
# A child would wait for ever for a module that another thread was importing at the fork. So
# Pillow's readers are imported now, and the optional ones under the lock.
Image.init()


def page_positions(file: BinaryIO) -> list[int]:
    """For each page, the number by which `open_page` finds it without reading the others."""
    kind, name = identify(file)
    if kind != "image":
        raise ValueError("this is a video, not an image; encode_videos takes it")
    if name == "TIFF":
        positions: range | list[int] = _tiff_pages(file)
    elif name == "PDF":
        with _opened_pdf(file) as pdf:
            positions = range(len(pdf))
    else:
        positions = range(getattr(open_picture(file), "n_frames", 1) if name == "HEIF" else 1)
    if len(positions) > MAX_PAGES:
        raise ValueError(f"it has more pages than the limit of {MAX_PAGES:,}; split it")
    return list(positions)


def open_page(file: BinaryIO, position: int, pixel_range: tuple[float, float]) -> Image.Image:
    """A page, which may not be decoded yet. `pixel_range` bounds the area of a PDF's."""
    if identify(file).name == "PDF":
        return _render(file, position, *pixel_range)
    image: Any = open_picture(file)
    if is_animated(image):
        raise ValueError("this is an animation, not one picture; encode_videos takes it")
    with decoding():
        if image.format == "HEIF":
            image.seek(position)
        elif image.format == "TIFF" and image.tag_v2.offset != position:
            # `seek` would parse all earlier pages, which makes a long document quadratic.
            image._frame_pos[0] = position
            image._seek(0)
            assert image.tag_v2.offset == position
    if _transfer_function(image, file) in HDR_TRANSFERS:
        raise ValueError("the picture is HDR (PQ or HLG), and would look washed out; export as SDR")
    return image


def is_animation(file: BinaryIO) -> bool:
    return identify(file).name in _ANIMATED_FORMATS and is_animated(open_picture(file))


def is_animated(image: Any) -> bool:
    """Further pictures in other formats are pages, or a phone's depth or gain map, as in MPO."""
    with decoding():
        return image.format in _ANIMATED_FORMATS and image.is_animated


def open_picture(file: BinaryIO) -> Image.Image:
    name = identify(file).name
    if name in Image.OPEN:
        # `Image.open` would apply Pillow's pixel limit, which is below ours and is process-wide.
        reader = Image.OPEN[name][0]
    elif name == "HEIF":
        try:
            with _lock:
                from pillow_heif import HeifImageFile as reader  # type: ignore[no-redef]
        except ImportError:
            raise ValueError("HEIC needs the heic extra: pip install pillow-heif") from None
    else:
        raise ValueError(f"the installed Pillow cannot read {name}; convert it to JPEG or PNG")
    with decoding():
        return reader(_without_large_metadata(file) if name == "PNG" else file, "")


@contextmanager
def decoding(image: Any = None) -> Iterator[None]:
    """Turn Pillow's errors into a ValueError that names the cause."""
    try:
        yield
    except Image.DecompressionBombError:
        raise ValueError(
            "the picture is over Pillow's own limit; raise PIL.Image.MAX_IMAGE_PIXELS"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise a dozen classes for a damaged file
        # An I/O error is not damage to the picture, except EINVAL, which a wrong offset in the file
        # causes.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        if _was_closed(image, error):
            raise ValueError(
                "the PIL image or its file is closed; call its load() while the file is open"
            ) from None
        cause = first_line(error)
        raise ValueError(f"the image is damaged, cut short or unsupported ({cause})") from None


def _transfer_function(image: Image.Image, file: BinaryIO) -> int | None:
    if image.format != "AVIF":
        return image.info.get("nclx_profile", {}).get("transfer_characteristics")
    # Pillow does not report an AVIF's. Beside a gain map (tmap), the picture itself is SDR.
    file.seek(0)
    head = file.read(4096)
    box = re.search(rb"colrnclx..(..)", head, re.S)
    return int.from_bytes(box[1]) if box and b"tmap" not in head else None


def _was_closed(image: Any, error: Exception) -> bool:
    has_no_file = bool(getattr(image, "tile", None)) and image.fp is None
    return has_no_file or (isinstance(error, ValueError) and "closed" in str(error))


def _without_large_metadata(file: BinaryIO) -> BinaryIO:
    """Drop the colour profile or text that would inflate past Pillow's process-wide limit."""
    chunks, dropped = PngImagePlugin.PngStream(file), []
    file.seek(8)
    with suppress(Exception):  # the file has ended, or has damage that Pillow will report
        while True:
            kind, start, length = chunks.read()
            if kind in (b"iCCP", b"zTXt", b"iTXt"):
                try:
                    chunks.call(kind, start, length)
                except ValueError:
                    dropped.append(slice(start - 8, start + length + 4))
            file.seek(start + length + 4)
    file.seek(0)
    if not dropped:
        return file
    data = bytearray(file.read())
    for chunk in reversed(dropped):
        del data[chunk]
    return io.BytesIO(data)


def _tiff_pages(file: BinaryIO) -> list[int]:
    """The offsets of the directories that hold a page, and not a thumbnail, overview or mask."""
    header, tag = file.read(16), ExifTags.Base
    is_page = dict[int, bool]()
    with decoding():
        tags = TiffImagePlugin.ImageFileDirectory_v2(header[: 16 if header[2] == 43 else 8])
        while (offset := tags.next) and offset not in is_page and len(is_page) < 4 * MAX_PAGES:
            file.seek(offset)
            tags.load(file)
            if tags.next == offset and not tags:
                raise EOFError(f"page {sum(is_page.values()) + 1} is missing")
            is_page[offset] = (
                not tags.get(tag.NewSubfileType, 0) & _PREVIEW_OR_MASK
                and tags.get(tag.SubfileType) != _PREVIEW
                and (tag.StripOffsets in tags or tag.TileOffsets in tags or offset == tags.next)
            )
    if not any(is_page.values()):
        raise ValueError(f"only a preview can be read in it, so it is damaged, or {RAW_REFUSAL}")
    stack = re.match(r"ImageJ=.*\nimages=(\d+)", str(tags.get(tag.ImageDescription)))
    if stack and len(is_page) == 1 < int(stack[1]):
        raise ValueError("this ImageJ stack lists only its first picture; save it as a BigTIFF")
    return [offset for offset in is_page if is_page[offset]]


@contextmanager
def _opened_pdf(file: BinaryIO) -> Iterator[Any]:
    """Open it anew for each page, since PDFium keeps all that it has read until it is closed."""
    try:
        with _lock:
            import pypdfium2 as pdfium
    except ImportError:
        raise ValueError("PDF needs the pdf extra: pip install pypdfium2") from None
    try:
        with _lock, closing(pdfium.PdfDocument(file)) as pdf:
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


def _render(file: BinaryIO, index: int, low: float, high: float) -> Image.Image:
    with _opened_pdf(file) as pdf, closing(pdf[index]) as page:
        width, height = page.get_size()
        pixels = max(PAGE_PIXELS, width * height * _MIN_PIXELS_PER_POINT**2)
        scale = math.sqrt(max(low, min(pixels, high)) / (width * height))
        check_picture_size(math.ceil(height * scale), math.ceil(width * scale))
        with closing(page.render(scale=scale)) as bitmap:
            image = bitmap.to_pil().convert("RGB")
        if image.getcolors(1) and page.get_textpage().get_text_bounded().strip():
            raise ValueError(
                "the page has text but comes out blank; install the fonts that it uses"
            )
        return image
