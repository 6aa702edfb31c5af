"""Check a caller's array of pixels, and find which of its axes holds the channels."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .limits import check_picture_size

Array = np.ndarray | Tensor
_CHANNELS = (1, 2, 3, 4)  # grey, grey with alpha, RGB, RGBA


def picture_view(array: Array) -> Array:
    """Check a picture, and return a [height, width, channels] view of it."""
    _check(array, (2, 3), "[height, width, 3], [3, height, width] or [height, width]")
    view = array[..., None] if array.ndim == 2 else _channels_last(array)
    check_picture_size(*view.shape[:2])
    return view


def frames_view(array: Array) -> Array:
    """Check a video, and return a [frames, height, width, channels] view of it."""
    _check(array, (4,), "[frames, height, width, 3] or [frames, 3, height, width]")
    view = _channels_last(array)
    check_picture_size(*view.shape[1:3])
    return view


def on_host(view: Array) -> Tensor:
    """A contiguous CPU tensor, which may share memory with the view."""
    if isinstance(view, Tensor):
        return view.cpu().contiguous()
    # torch refuses negative strides, and warns about read-only memory.
    return torch.from_numpy(np.require(view, requirements=["C", "W"]))


def _check(array: Array, axes: tuple[int, ...], shapes: str) -> None:
    is_uint8 = array.dtype == (torch.uint8 if isinstance(array, Tensor) else np.uint8)
    if not is_uint8 or array.ndim not in axes:
        remedy = "" if is_uint8 else "; its scale is not known, so convert it to 0 to 255"
        raise ValueError(
            f"expected a uint8 array {shapes}, not {array.dtype} {list(array.shape)}{remedy}"
        )
    if isinstance(array, Tensor) and (array.is_meta or array.layout != torch.strided):
        raise ValueError("expected a dense tensor with values, not a sparse or meta one")


def _channels_last(array: Array) -> Array:
    first, _, last = array.shape[-3:]
    if last == 3 or (last in _CHANNELS and first not in _CHANNELS):
        return array
    if last in _CHANNELS:
        raise ValueError(
            f"the shape {list(array.shape)} is ambiguous: it may have {first} channels first "
            f"or {last} last; pass PIL images, or RGB with its 3 channels last"
        )
    if first not in _CHANNELS:
        raise ValueError(
            f"the shape {list(array.shape)} has no axis of 1 to 4 channels just before or after "
            "height and width; several grey pictures go in a list"
        )
    return array.swapaxes(-3, -2).swapaxes(-2, -1)
