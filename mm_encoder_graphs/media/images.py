"""Any picture as upright 8-bit RGB."""

from __future__ import annotations

import os

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .limits import check_picture_size

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor


def load_image(image: ImageInput) -> Tensor:
    """uint8 [height, width, 3] on the host. It may share memory with an array that was given."""
    if isinstance(image, str | os.PathLike):
        with Image.open(image) as opened:
            return load_image(opened)
    if isinstance(image, Image.Image):
        check_picture_size(image.height, image.width)
        return torch.from_numpy(np.array(ImageOps.exif_transpose(image).convert("RGB")))
    return as_rgb_tensor(image, "height, width, 3")


def as_rgb_tensor(array: object, axes: str) -> Tensor:
    """Check a caller's uint8 array against the comma-separated `axes`, which end in H, W, 3."""
    if not isinstance(array, np.ndarray | Tensor):
        raise ValueError(f"expected a uint8 array [{axes}], not {type(array).__name__}")
    is_uint8 = array.dtype == (torch.uint8 if isinstance(array, Tensor) else np.uint8)
    if not is_uint8 or array.ndim != axes.count(",") + 1 or array.shape[-1] != 3:
        raise ValueError(f"expected a uint8 array [{axes}], not {array.dtype} {list(array.shape)}")
    check_picture_size(array.shape[-3], array.shape[-2])
    if isinstance(array, Tensor):
        return array.cpu()
    # torch takes neither negative strides nor, without a warning, read-only memory.
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))
