"""Results of pictures and videos that may come again, found by their content.

A file's key is its bytes with the call's settings, so a hit needs no decoding. Any other input is
prepared first, and its key is the resized pixels, which every setting has already shaped.
"""

from __future__ import annotations

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..media.formats import identify
from ..media.prepared import Prepared
from ..media.sources import frames_of_url, is_file, is_stream, opened, path_or_bytes
from ..output import Origin
from ..tower.spec import Grid
from .threads import told_of_forks
from .transfer import StreamMark


class Hit(NamedTuple):
    result: Tensor  # [outputs, tokens, out width]; never written, and never given to a caller
    written: StreamMark
    loads: int  # the count of weight loads when the result was made
    grid: Grid
    origin: Origin


class Miss(NamedTuple):
    prepared: Prepared
    key: bytes | None  # None if the result must not be kept


class ResultCache:
    """Keeps the most recently used results, on the device. Any thread may use it."""

    def __init__(self) -> None:
        self.max_bytes = 0
        self._lock = threading.Lock()  # guards the rest
        self._entries: OrderedDict[bytes, Hit] = OrderedDict()
        self.loads = 0  # of weights, so far
        self.nbytes = self.hits = self.misses = 0
        told_of_forks.add(self)

    def look_up(
        self, item: Any, prepare: Callable[[Any], Prepared], settings: object
    ) -> Hit | Miss:
        """Stands in for `prepare(item)` in the preprocessor."""
        if not is_file(item) or is_stream(item) or frames_of_url(item):
            prepared = prepare(item)
            hit = self._get(key := _key_of_pixels(prepared))
            return hit._replace(origin=prepared.origin) if hit else Miss(prepared, key)
        if isinstance(item, str | os.PathLike):
            item = path_or_bytes(item)
        if hit := self._get(key := _key_of_file(item, settings)):
            return hit._replace(origin=_copied(hit.origin))
        prepared = prepare(item)
        with suppress(OSError, ValueError):  # the file may have changed while it was decoded
            if isinstance(item, bytes) or _key_of_file(item, settings) == key:
                return Miss(prepared, key)
        return Miss(prepared, None)

    def _get(self, key: bytes) -> Hit | None:
        with self._lock:
            if hit := self._entries.get(key):
                self._entries.move_to_end(key)
            self.hits, self.misses = self.hits + bool(hit), self.misses + (not hit)
            return hit

    def keep(self, key: bytes, result: Tensor, loads: int, grid: Grid, origin: Origin) -> None:
        """Copy a result that is ready on the current stream, if it fits and is not out of date."""
        with self._lock, suppress(torch.OutOfMemoryError):
            if loads != self.loads or result.nbytes > self.max_bytes or key in self._entries:
                return
            while self._entries and self.nbytes + result.nbytes > self.max_bytes:
                self.nbytes -= self._entries.popitem(last=False)[1].result.nbytes
            copy = result.clone(memory_format=torch.contiguous_format)
            hit = Hit(copy, StreamMark(copy.device), loads, grid, _copied(origin))
            self.nbytes += copy.nbytes  # first, so that Ctrl-C cannot leave an entry uncounted
            self._entries[key] = hit

    def count_load(self) -> None:
        """Drop all, and refuse what is still to come from the old weights.

        Call it before the weights change, since Ctrl-C may leave them half written.
        """
        with self._lock:
            self._entries.clear()
            self.nbytes, self.loads = 0, self.loads + 1

    def after_fork(self) -> None:
        self._lock = threading.Lock()


def _key_of_file(source: Any, settings: object) -> bytes:
    with opened(source) as file:
        identify(file)  # refuses an unknown format before the whole file is read
        digest = hashlib.sha256(f"file {settings!r}\0".encode())
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.digest()


def _key_of_pixels(prepared: Prepared) -> bytes:
    frames = prepared.frames
    # Tiles have their channels first in memory, and reordering them takes longer than the digest.
    order = sorted(range(frames.ndim), key=frames.stride, reverse=True)
    form = prepared.is_video, prepared.grid, frames.shape, order
    digest = hashlib.sha256(f"pixels {form!r}\0".encode())
    digest.update(frames.permute(order).contiguous().numpy().data)
    return digest.digest()


def _copied(origin: Origin) -> Origin:
    times = origin.timestamps
    return origin if times is None else origin._replace(timestamps=times.clone())
