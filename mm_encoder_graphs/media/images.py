"""Any picture as upright 8-bit RGB."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from ..errors import first_line
from .formats import identify, open_regular_file
from .limits import check_picture_size

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor

_TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(image: ImageInput) -> Tensor:
    """uint8 [height, width, 3] on the host. It may share memory with an array that was given."""
    if isinstance(image, str | os.PathLike):
        try:
            with open_regular_file(image) as file:
                return read_image(file)
        except ValueError as error:
            raise ValueError(f"{os.fspath(image)}: {error}") from None
    if isinstance(image, Image.Image):
        return _from_pillow(image)
    return as_rgb_tensor(image, "height, width, 3")


def read_image(file: BinaryIO) -> Tensor:
    """Decode an open file. Of an animation or a document, this is the first frame."""
    kind, name = identify(file)
    if kind != "image":
        raise ValueError("this is a video, not an image")
    Image.init()
    if name not in Image.OPEN:
        raise ValueError(f"the installed Pillow cannot read {name}; convert it to JPEG or PNG")
    # `Image.open` would apply Pillow's pixel limit, which is below ours and is process-wide.
    with _decoding():
        image = Image.OPEN[name][0](file, "")
    return _from_pillow(image)


def as_rgb_tensor(array: object, axes: str) -> Tensor:
    """Check a caller's uint8 array against the comma-separated `axes`, which end in H, W, 3."""
    if not isinstance(array, np.ndarray | Tensor):
        raise ValueError(f"expected a uint8 array [{axes}], not {type(array).__name__}")
    is_uint8 = array.dtype == (torch.uint8 if isinstance(array, Tensor) else np.uint8)
    if not is_uint8 or array.ndim != axes.count(",") + 1 or array.shape[-1] != 3:
        raise ValueError(f"expected a uint8 array [{axes}], not {array.dtype} {list(array.shape)}")
    check_picture_size(array.shape[-3], array.shape[-2])
    if isinstance(array, Tensor):
        if array.is_meta or array.layout != torch.strided:
            raise ValueError("expected a dense tensor with values, not a sparse or meta one")
        return array.cpu()
    # torch takes neither negative strides nor, without a warning, read-only memory.
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise ValueError(
            "the picture is over Pillow's own limit; raise PIL.Image.MAX_IMAGE_PIXELS"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise a dozen classes for a damaged file
        cause = first_line(error)
        raise ValueError(f"the image is damaged, cut short or unsupported ({cause})") from None


def _from_pillow(image: Image.Image) -> Tensor:
    """The caller's image is loaded, and otherwise left as it is."""
    check_picture_size(image.height, image.width)
    if image.format == "EPS" and getattr(image, "tile", None):
        raise ValueError("decoding EPS runs Ghostscript; call load() first if you trust the file")
    with _decoding():
        image.load()
    turn = None
    with suppress(Exception):  # viewers too show a picture with damaged EXIF as it is stored
        turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = _over_white(image)
    if turn is not None:
        image = image.transpose(turn)
    return _to_tensor(image if image.mode == "RGB" else image.convert("RGB"))


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey pictures, which leaves them almost white."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    low, high = values.min(), values.max()
    if not (low >= 0 and high <= (255 if image.mode == "F" else 65535)):
        raise ValueError(f"pixel values from {low} to {high} have no known scale; save as 8 bits")
    if image.mode == "F":
        grey = np.rint(values * 255 if high <= 1 else values)
    elif image.mode == "I" and high <= 255 and image.format not in ("PNG", "PPM"):
        grey = values  # as `convert("I")` leaves an 8-bit picture
    else:
        # The high byte, which is what Pillow keeps of 16-bit colour.
        grey = values >> (4 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 8)
    grey = grey.astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        grey = ~grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _over_white(image: Image.Image) -> Image.Image:
    if image.mode == "La":
        image = image.convert("LA")  # Pillow has no direct way from here to RGBA
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(image, mask=image)
    return canvas


def _to_tensor(image: Image.Image) -> Tensor:
    # A PPM file ends in the bare pixels. Writing one copies them once; `np.array` does so thrice.
    file = io.BytesIO()
    image.save(file, "PPM")
    pixels = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    return pixels[-3 * image.height * image.width :].view(image.height, image.width, 3)
