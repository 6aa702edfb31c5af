"""Open a picture's or a document's file, and find its pages."""

from __future__ import annotations

import errno
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from ..errors import first_line
from .formats import HDR_TRANSFERS, identify
from .limits import MAX_PAGES, checked_count
from .pdf_files import count_pages, fork_lock, render_page
from .sources import FileInput, is_file, opened, snapshot

_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_PREVIEW_OR_MASK = 0b101  # bits of a TIFF's NewSubfileType
_PREVIEW = 2  # a value of the older SubfileType
RAW_REFUSAL = "this is a camera's raw file, such as DNG; export it as JPEG or TIFF"

# A child would wait for ever for a module that another thread was importing at the fork. So
# Pillow's readers are imported now, and the optional ones under `fork_lock`.
Image.init()


@dataclass(frozen=True)
class Page:
    """One page, which is decoded or rendered only when it is encoded, for that model's size."""

    source: Path | bytes = field(repr=False)
    number: int  # from 1
    position: int = field(repr=False)
    long_side: int | None = field(default=None, repr=False)


def pages(file: FileInput, *, long_side: int | None = None) -> list[Page]:
    """The pages of a PDF, TIFF or HEIF file, for `encode_images`. Any other picture has one.

    A PDF is rendered at the model's size, or else with `long_side` pixels on a page's longer side.
    """
    long_side = checked_count("long_side", long_side)
    if not is_file(file):
        raise ValueError(
            f"expected one file's path, bytes, file object or data URL, not {type(file).__name__}"
        )
    source = snapshot(file)
    with opened(source) as document:
        positions = page_positions(document)
    return [Page(source, number, at, long_side) for number, at in enumerate(positions, 1)]


def page_positions(file: BinaryIO) -> list[int]:
    """For each page, the number by which `open_page` finds it without reading the others."""
    kind, name = identify(file)
    if kind != "image":
        raise ValueError("this is a video, not an image; encode_videos takes it")
    if name == "TIFF":
        positions: range | list[int] = _tiff_pages(file)
    elif name == "PDF":
        positions = range(count_pages(file))
    else:
        positions = range(getattr(open_picture(file), "n_frames", 1) if name == "HEIF" else 1)
    if len(positions) > MAX_PAGES:
        raise ValueError(f"it has more pages than the limit of {MAX_PAGES:,}; split it")
    return list(positions)


def open_page(
    file: BinaryIO, position: int, pixel_range: tuple[float, float], long_side: int | None = None
) -> Image.Image:
    """A page, which may not be decoded yet. The last two arguments size a PDF's."""
    if identify(file).name == "PDF":
        return render_page(file, position, *pixel_range, long_side)
    image: Any = open_picture(file)
    if _is_animated(image):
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
    return identify(file).name in _ANIMATED_FORMATS and _is_animated(open_picture(file))


def _is_animated(image: Any) -> bool:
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
            with fork_lock:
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
