"""Decide which of a caller's inputs another thread may read, and read the others at once.

An iterator may reuse an array, move a PIL image to its next frame or overwrite a file as soon as it
is asked for more. A file object or a PIL image may have only one reader, and the members of an
archive share one file. A tensor on a GPU must be read on the caller's stream.
"""

from __future__ import annotations

import io
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from .parallel import Done, Job
from .picture_files import Page
from .sources import file_name, is_plain_file

T = TypeVar("T")

_MAX_COPIED_BYTES = 16 << 20
_QUICK_BYTES = 1 << 18  # a smaller array is resized in less time than it takes to hand it over
_UNCHANGED_BY_READING = str, os.PathLike, bytes, bytearray, memoryview, Page


def jobs_for(items: Iterable[Any], run: Callable[[int, Any], T], threads: int) -> Iterator[Job[T]]:
    """A job of `run(index, item)` for each item, for `in_parallel` with this many threads."""
    if threads < 2:
        return (partial(run, *numbered) for numbered in enumerate(items))
    if isinstance(items, list | tuple | np.ndarray | Tensor):
        return _jobs_of_list(list(items), run)
    return _jobs_of_iterator(items, run)


def _jobs_of_list(items: list[Any], run: Callable[[int, Any], T]) -> Iterator[Job[T]]:
    # Counted first, since a PIL image forgets its file once it is loaded.
    states = [_state_of(item) for item in items]
    readers = Counter(id(part) for state in states for part in state or ())
    for index, (item, state) in enumerate(zip(items, states, strict=True)):
        is_private = state is not None and all(readers[id(part)] == 1 for part in state)
        yield partial(run, index, item) if is_private else Done(run(index, item))


def _state_of(item: Any) -> list[object] | None:
    """The objects that reading an item changes, or None if the calling thread is to read it."""
    if isinstance(item, np.ndarray | Tensor):
        return (
            [] if math.prod(item.shape) > _QUICK_BYTES and getattr(item, "is_cpu", True) else None
        )
    if isinstance(item, Image.Image):
        file = getattr(item, "fp", None)
        return [item] if file is None else [item, file] if is_plain_file(file) else None
    if is_plain_file(item):
        return [item]
    return [] if isinstance(item, _UNCHANGED_BY_READING) else None


def _jobs_of_iterator(items: Iterable[Any], run: Callable[[int, Any], T]) -> Iterator[Job[T]]:
    for index, item in enumerate(items):
        if isinstance(item, str | os.PathLike) and _is_small_file(item):
            copy: Any = io.BytesIO(Path(item).read_bytes())
            copy.name = os.fsdecode(item)
            yield partial(run, index, copy)
        elif isinstance(item, bytes) or (isinstance(item, str) and file_name(item) is None):
            yield partial(run, index, item)
        else:
            yield Done(run(index, item))


def _is_small_file(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(path) and 0 < os.path.getsize(path) <= _MAX_COPIED_BYTES
