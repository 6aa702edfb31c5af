"""Load any picture as upright 8-bit RGB."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, BinaryIO, cast

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from .limits import check_picture_size
from .parallel import reserve_pixels
from .pdf_files import PAGE_PIXELS
from .picture_files import RAW_REFUSAL, Page, decoding, open_page, page_positions
from .sources import FileInput, Warn, file_name, is_file, opened, warn_about

Array = np.ndarray | Tensor
ImageInput = FileInput | Image.Image | Array | Page

_PICTURE_SHAPES = "[height, width, 3], [3, height, width] or [height, width]"
_VIDEO_SHAPES = "[frames, height, width, 3] or [frames, 3, height, width]"
_CHANNELS = (1, 2, 3, 4)  # grey, grey with alpha, RGB, RGBA
_FEW_LEVELS = 16  # the levels in the high byte of 12-bit values stored unscaled in 16 bits
_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?|LA);16[BLN]")  # Pillow keeps only the high byte
_UPRIGHT: dict[object, Image.Transpose] = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PPM_HEADER_BYTES = 64  # at most
_LARGE_PIXELS = 1 << 22  # malloc reuses the memory of smaller pictures
_JPEG_BLOCK_BYTES = 1 << 20  # the decoder waits for Python's lock after each


def load_image(
    image: ImageInput, warn: Warn | None = None, pixel_range: tuple[float, float] = (1, PAGE_PIXELS)
) -> Tensor:
    """The picture as uint8 [height, width, 3] on the host. It may alias an array that was given.

    It is contiguous, or else the first three channels of a contiguous array with four.
    `pixel_range` is the area that the model takes, at which a PDF's page is rendered.
    """
    warn = warn or warn_about(file_name(image))
    if isinstance(image, Image.Image):
        if _is_first_of_several(image):
            warn("a PIL image is its current frame alone; pass the file to pages or encode_videos")
        return _from_pillow(image, warn)
    if isinstance(image, Array):
        return view_as_rgb(channels_last(image, is_video=False), warn)
    if isinstance(image, Page):
        with opened(image.source) as file:
            return read_page(file, image.position, warn, pixel_range, image.long_side)
    if not is_file(image):
        raise ValueError(
            "expected a picture's path, bytes, file object or data URL, a PIL image or a uint8 "
            f"array, not {type(image).__name__}"
        )
    with opened(image) as file:
        first, *others = page_positions(file)
        if others:
            raise ValueError(
                f"it has {1 + len(others)} pages, and an input gives one item; "
                "pass mm_encoder_graphs.pages(file), which lists them"
            )
        return read_page(file, first, warn, pixel_range)


def read_page(
    file: BinaryIO,
    position: int,
    warn: Warn,
    pixel_range: tuple[float, float],
    long_side: int | None = None,
) -> Tensor:
    image = open_page(file, position, pixel_range, long_side)
    is_large = image.height * image.width >= _LARGE_PIXELS
    if not (is_large and image.format in ("JPEG", "MPO") and image.mode == "RGB"):
        return _from_pillow(image, warn)
    # Pillow decodes into our array, with its usual four bytes a pixel. That spares a copy under
    # Python's lock, and page faults that cost half as much as decoding: NumPy asks for huge pages.
    check_picture_size(image.height, image.width)
    pixels, photo = np.zeros((image.height, image.width, 4), np.uint8), cast(Any, image)
    photo.im = Image.core.map_buffer(pixels, image.size, "raw", 0, ("RGB", 0, 1))
    photo.decodermaxblock, memory = _JPEG_BLOCK_BYTES, photo.im
    upright = _upright_rgb(image, warn)
    return torch.from_numpy(pixels)[..., :3] if upright.im is memory else _to_tensor(upright)


def channels_last(array: Array, is_video: bool) -> Array:
    """Check a caller's picture or frames, and view them as [..., height, width, channels]."""
    is_uint8 = array.dtype == (torch.uint8 if isinstance(array, Tensor) else np.uint8)
    if not is_uint8 or array.ndim not in ((4,) if is_video else (2, 3)):
        shapes = _VIDEO_SHAPES if is_video else _PICTURE_SHAPES
        remedy = "" if is_uint8 else "; its scale is not known, so convert it to 0 to 255"
        raise ValueError(
            f"expected a uint8 array {shapes}, not {array.dtype} {list(array.shape)}{remedy}"
        )
    if isinstance(array, Tensor) and (array.is_meta or array.layout != torch.strided):
        raise ValueError("expected a dense tensor with values, not a sparse or meta one")
    if array.ndim == 2:
        array = array[..., None]
    elif _has_channels_first(list(array.shape)):
        array = array.swapaxes(-3, -2).swapaxes(-2, -1)
    check_picture_size(*array.shape[-3:-1])
    return array


def _has_channels_first(shape: list[int]) -> bool:
    first, _, last = shape[-3:]
    if last == 3 or (last in _CHANNELS and first not in _CHANNELS):
        return False
    if last in _CHANNELS:
        raise ValueError(
            f"the shape {shape} is ambiguous: it may have {first} channels first "
            f"or {last} last; pass PIL images, or RGB with its 3 channels last"
        )
    if first not in _CHANNELS:
        raise ValueError(
            f"the shape {shape} has no axis of 1 to 4 channels just before or after "
            "height and width; several grey pictures go in a list"
        )
    return True


def view_as_rgb(view: Array, warn: Warn) -> Tensor:
    """Convert a checked [height, width, channels] view, treating grey and alpha as in a file."""
    if isinstance(view, Tensor):
        pixels = view.cpu().contiguous()
    else:  # torch refuses negative strides, and warns about read-only memory
        pixels = torch.from_numpy(np.require(view, requirements=["C", "W"]))
    if pixels.shape[-1] == 3:
        return pixels
    return _from_pillow(Image.fromarray(pixels.squeeze(-1).numpy()), warn)


def _from_pillow(image: Image.Image, warn: Warn) -> Tensor:
    return _to_tensor(_upright_rgb(image, warn))


def _upright_rgb(image: Image.Image, warn: Warn) -> Image.Image:
    """The caller's image is loaded, but not otherwise changed."""
    check_picture_size(image.height, image.width)
    reserve_pixels(image.height * image.width)
    tiles = getattr(image, "tile", None)  # what is yet to be decoded
    if image.format == "EPS" and tiles:
        raise ValueError("decoding EPS runs Ghostscript; call load() first if you trust the file")
    is_16_bit = bool(tiles and _16_BIT_RAW_MODE.search(str(tiles[0])))
    tiff_tags = getattr(image, "tag_v2", {})
    if ExifTags.Base.DNGVersion in tiff_tags:
        raise ValueError(RAW_REFUSAL)
    # Pillow turns a TIFF upright as it loads it, but does not swap its resolutions.
    is_turned = tiff_tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    with decoding(image):
        image.load()
    orientation = 1
    with suppress(Exception):  # with damaged EXIF, keep the stored orientation, as viewers do
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if image.mode == "1" and tiff_tags and (dpi := image.info.get("dpi")):
        image = _with_square_pixels(image, dpi[::-1] if is_turned else dpi)
    elif image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _to_eight_bits(image, warn)
    elif is_16_bit and np.asarray(image.convert("RGB")).max() < _FEW_LEVELS:
        raise ValueError(
            "it is black, or nearly, in the high 8 of its 16 bits, so its scale is not known; "
            "scale it to 8 bits yourself"
        )
    if image.has_transparency_data:
        image = _over_background(image, warn)
    if orientation in _UPRIGHT:  # `exif_transpose` would raise if any other tag is malformed
        image = image.transpose(_UPRIGHT[orientation])
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_first_of_several(image: Image.Image) -> bool:
    """Whether to warn of more frames. A caller who has moved to another one knows about them."""
    # An MPO's further pictures are a phone's depth or gain map. A loaded GIF's `is_animated`
    # rereads its file, which would undo a caller's edits.
    if image.format == "MPO" or (image.format == "GIF" and not getattr(image, "tile", None)):
        return False
    try:
        return image.tell() == 0 and getattr(image, "is_animated", False)
    except Exception:  # decoding reports the error, if it affects the first frame
        return False


def _with_square_pixels(fax: Image.Image, dpi: tuple[float, float]) -> Image.Image:
    """A fax's standard mode has half as many rows to the inch as columns, and superfine twice."""
    across, down = dpi
    if not 0 < 1.5 * min(dpi) < max(dpi) < 2.5 * min(dpi):
        return fax
    return fax.resize((round(fax.width * max(dpi) / across), round(fax.height * max(dpi) / down)))


def _to_eight_bits(image: Image.Image, warn: Warn) -> Image.Image:
    """Scale deep grey to 8 bits. Pillow's own conversion clips, which leaves it almost white."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    low, high = values.min(), values.max()
    if not (low >= 0 and high <= (255 if image.mode == "F" else 65535)):
        raise ValueError(f"pixel values from {low} to {high} have no known scale; save as 8 bits")
    if image.mode == "F":
        grey = np.rint(values * 255 if high <= 1 else values)
    elif image.mode == "I" and high <= 255 and image.format not in ("PNG", "PPM"):
        grey = values  # probably an 8-bit picture after `convert("I")`
    else:
        # Keep the high 8 bits, as Pillow does for 16-bit colour.
        grey = values >> (4 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 8)
    grey = grey.astype(np.uint8)
    if low < high and np.ptp(grey) < _FEW_LEVELS and not np.array_equal(grey, values):
        text = (
            f"its values, {low} to {high}, become {grey.min()} to {grey.max()} in 8 bits, which "
            "is nearly blank; scale it to 8 bits yourself"
        )
        if grey.min() < 256 - _FEW_LEVELS:  # only white is a likely blank, as of a scanned page
            raise ValueError(text)
        warn(text)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        grey = ~grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _over_background(image: Image.Image, warn: Warn) -> Image.Image:
    """Lay it over white, or over black if all that it shows is white."""
    if image.mode == "La":
        image = image.convert("LA")  # Pillow cannot convert La directly to RGBA
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    canvases = []
    for colour in ("white", "black"):
        canvases.append(canvas := Image.new("RGB", image.size, colour))
        canvas.paste(image, mask=image)
        if not canvas.getcolors(1) or image.getcolors(1):  # None for more than one colour
            return canvas
    warn("it is wholly transparent, and so blank; drop its alpha channel if that is not meant")
    return canvases[0]


def _to_tensor(image: Image.Image) -> Tensor:
    # A PPM file ends with the raw pixels. Writing one takes one copy, and `np.array` takes three.
    size = 3 * image.height * image.width
    file = _ArrayFile(_PPM_HEADER_BYTES + size)
    image.save(cast(BinaryIO, file), "PPM")
    pixels = file.array[file.position - size : file.position]
    return torch.from_numpy(pixels).view(image.height, image.width, 3)


class _ArrayFile:
    """NumPy asks for huge pages. A `BytesIO` spends twice the copy's time on page faults."""

    def __init__(self, size: int) -> None:
        self.array, self.position = np.empty(size, np.uint8), 0

    def write(self, data: bytes) -> None:
        start, self.position = self.position, self.position + len(data)
        self.array.data[start : self.position] = data
