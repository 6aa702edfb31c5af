"""Load any picture as upright 8-bit RGB."""

from __future__ import annotations

import errno
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from ..errors import first_line
from .arrays import Array, on_host, picture_view
from .content_warnings import Warn, warn_about
from .formats import identify
from .limits import check_picture_size
from .sources import FileInput, file_name, is_file, opened

ImageInput = FileInput | Image.Image | Array

_FEW_LEVELS = 16  # the levels in the high byte of 12-bit values stored unscaled in 16 bits
_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?|LA);16[BLN]")  # Pillow keeps only the high byte


def load_image(image: ImageInput, warn: Warn | None = None) -> Tensor:
    """The picture as uint8 [height, width, 3] on the host. It may alias an array that was given."""
    warn = warn or warn_about(file_name(image))
    if isinstance(image, Image.Image):
        return _from_pillow(image, warn)
    if isinstance(image, Array):
        return view_as_rgb(picture_view(image), warn)
    if not is_file(image):
        raise ValueError(
            "expected a picture's path, bytes, file object or data URL, a PIL image or a uint8 "
            f"array, not {type(image).__name__}"
        )
    with opened(image) as file:
        return read_image(file, warn)


def read_image(file: BinaryIO, warn: Warn) -> Tensor:
    """Decode an open file. An animation or a multi-page document gives its first frame."""
    kind, name = identify(file)
    if kind != "image":
        raise ValueError("this is a video, not an image; encode_videos takes it")
    Image.init()
    if name not in Image.OPEN:
        raise ValueError(f"the installed Pillow cannot read {name}; convert it to JPEG or PNG")
    # `Image.open` would apply Pillow's pixel limit, which is below ours and is process-wide.
    with _decoding():
        image = Image.OPEN[name][0](file, "")
    return _from_pillow(image, warn)


def view_as_rgb(view: Array, warn: Warn) -> Tensor:
    """Convert a checked [height, width, channels] view, treating grey and alpha as in a file."""
    pixels = on_host(view)
    if pixels.shape[-1] == 3:
        return pixels
    return _from_pillow(Image.fromarray(pixels.squeeze(-1).numpy()), warn)


@contextmanager
def _decoding(image: Any = None) -> Iterator[None]:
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


def _was_closed(image: Any, error: Exception) -> bool:
    has_no_file = bool(getattr(image, "tile", None)) and image.fp is None
    return has_no_file or (isinstance(error, ValueError) and "closed" in str(error))


def _from_pillow(image: Image.Image, warn: Warn) -> Tensor:
    """Convert to an upright RGB tensor. The caller's image is loaded, but not otherwise changed."""
    check_picture_size(image.height, image.width)
    tiles = getattr(image, "tile", None)  # what is yet to be decoded
    if image.format == "EPS" and tiles:
        raise ValueError("decoding EPS runs Ghostscript; call load() first if you trust the file")
    is_16_bit = bool(tiles and _16_BIT_RAW_MODE.search(str(tiles[0])))
    has_more_frames = _is_first_of_several(image, is_loaded=not tiles)
    with _decoding(image):
        image.load()
    if has_more_frames:
        warn("it has several pages or frames, and only the first is encoded")
    orientation = 1
    with suppress(Exception):  # with damaged EXIF, keep the stored orientation, as viewers do
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _to_eight_bits(image, warn)
    elif is_16_bit and np.asarray(image.convert("RGB")).max() < _FEW_LEVELS:
        warn("it is black, or nearly, in the high 8 of its 16 bits; scale it to 8 bits yourself")
    if image.has_transparency_data:
        image = _over_white(image, warn)
    if orientation != 1:
        image = _upright(image, orientation)
    return _to_tensor(image if image.mode == "RGB" else image.convert("RGB"))


def _upright(image: Image.Image, orientation: object) -> Image.Image:
    # `exif_transpose` gets a copy with this one tag. Conversions drop the original EXIF, and
    # writing it back, as `exif_transpose` would, raises if any other tag is malformed.
    image = image.copy()
    image.info.clear()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _is_first_of_several(image: Image.Image, is_loaded: bool) -> bool:
    """Whether to warn of more frames. A caller who has moved to another one knows about them."""
    # An MPO's further pictures are a phone's depth or gain map. A GIF's `is_animated` rereads its
    # file, which would undo a caller's edits.
    if image.format == "MPO" or (image.format == "GIF" and is_loaded):
        return False
    try:
        return image.tell() == 0 and getattr(image, "is_animated", False)
    except Exception:  # decoding reports the error, if it affects the first frame
        return False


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
        warn(
            f"its values, {low} to {high}, become {grey.min()} to {grey.max()} in 8 bits, which "
            "is nearly blank; scale it to 8 bits yourself"
        )
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        grey = ~grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _over_white(image: Image.Image, warn: Warn) -> Image.Image:
    if image.mode == "La":
        image = image.convert("LA")  # Pillow cannot convert La directly to RGBA
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(image, mask=image)
    if canvas.getcolors(1) and not image.getcolors(1):  # None for more than one colour
        warn("it is blank once it is laid over white; give it a background yourself")
    return canvas


def _to_tensor(image: Image.Image) -> Tensor:
    # A PPM file ends with the raw pixels. Writing one takes one copy, and `np.array` takes three.
    file = io.BytesIO()
    image.save(file, "PPM")
    pixels = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    return pixels[-3 * image.height * image.width :].view(image.height, image.width, 3)
