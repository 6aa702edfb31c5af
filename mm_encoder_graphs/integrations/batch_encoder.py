"""The encoder as a function of batches of rows, for `datasets.map`, Dask, Ray Data and Daft."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..batch.provenance import Provenance
from ..batch.rows import RowEncoder
from ..checkpoint import model_name
from ..encoder import VisionEncoder
from ..engine.config import CaptureConfig
from ..engine.options import check_options, checked_dtype
from ..engine.transfer import release_cached_memory
from ..media.limits import checked_pixel_range
from ..media.prepared import Prepared
from ..media.sampling import Sampling
from ..media.shards import Row, files_of
from ..media.sources import is_file, opened
from ..media.whole_files import decode


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    loaded: RowEncoder | None = None
    file_times: object = None


# Engines unpickle a new copy of the callable for each task, so encoders belong to the process.
_slots: dict[tuple[int, str], _Slot] = {}


class BatchEncoder:
    """A picklable callable that loads its encoder once in each process, on first use.

    The options are those of `from_pretrained` and of the `encode` command.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        column: str = "image",
        device: torch.device | str | int | None = None,
        *,
        dtype: torch.dtype | str | None = None,
        storage_dtype: torch.dtype | str | None = None,
        kernels: str = "auto",
        capture: CaptureConfig | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        fps: float | None = None,
        max_frames: int | None = None,
    ) -> None:
        # Refuse here what would otherwise fail in every worker. Only they know their devices.
        check_options(kernels, capture or CaptureConfig())
        checked_pixel_range(min_pixels, max_pixels)
        self.model, self.column, self.device = os.fspath(model), column, device
        self._sampling = Sampling(fps, max_frames)
        self._storage_dtype = None if storage_dtype is None else checked_dtype(storage_dtype)
        self._options: dict[str, Any] = {
            "dtype": None if dtype is None else checked_dtype(dtype),
            "kernels": kernels,
            "capture": capture,
            "revision": revision,
            "subfolder": subfolder,
            "min_pixels": min_pixels,
            "max_pixels": max_pixels,
            "processor_kwargs": processor_kwargs,
        }
        # Training may rewrite a folder. Neither a worker nor `datasets`, which caches results by
        # this object's pickle, must then serve the old weights.
        self._file_times = None
        if os.path.isdir(model):
            self.model = os.path.abspath(model)
            files = filter(Path.is_file, Path(model, subfolder or "").glob("*"))
            self._file_times = sorted((file.name, file.stat().st_ctime_ns) for file in files)

    def __call__(self, batch: Any, rank: int | None = None) -> dict[str, list[Any]]:
        """Return `result` and `error` for each row of a dict of columns, or of a table.

        `rank`, which `datasets.map` passes if asked, picks a GPU unless `device` names one.
        """
        try:
            cells = batch[self.column]
        except KeyError:
            names = ", ".join(map(str, getattr(batch, "column_names", batch)))
            raise ValueError(f"the batch has no column {self.column!r}, only {names}") from None
        if is_file(cells) or isinstance(cells, dict) or not hasattr(cells, "__len__"):
            raise ValueError("expected a batch of rows, not one row; pass batched=True to map")
        device = self.device
        if rank is not None and device in (None, "cuda") and torch.cuda.is_available():
            device = rank % torch.cuda.device_count()
        encoder = self._load(device)
        values = cells.to_pylist() if hasattr(cells, "to_pylist") else cells
        rows = (Row(f"row {number}", files_of(cell)) for number, cell in enumerate(values))
        done = list(encoder.encode(rows, partial(self._decode, encoder.encoder)))
        return {
            "result": _Results(result for _, result, _, _ in done),
            "error": _Errors(error for _, _, error, _ in done),
        }

    def close(self) -> None:
        """Free this process's encoder. A later call loads it again."""
        for (process, key), slot in list(_slots.items()):
            if process == os.getpid() and key.startswith(self._key("")):
                with slot.lock:
                    loaded, slot.loaded = slot.loaded, None
                if loaded:
                    loaded.encoder.close()

    def _key(self, device: object) -> str:
        return f"{(self.model, self._options, self._sampling, self._storage_dtype)!r} {device}"

    def _load(self, device: torch.device | str | int | None) -> RowEncoder:
        slot = _slots.setdefault((os.getpid(), self._key(device)), _Slot())
        with slot.lock:
            if slot.loaded and slot.file_times != self._file_times:
                # It is not closed, since another thread may still be using it.
                old_device, slot.loaded = slot.loaded.encoder.device, None
                release_cached_memory(old_device)
            if slot.loaded is None:
                encoder = VisionEncoder.from_pretrained(self.model, device, **self._options)
                name = model_name(self.model, self._options["subfolder"])
                provenance = Provenance(encoder, name, self._sampling, self._storage_dtype)
                slot.loaded, slot.file_times = RowEncoder(encoder, provenance), self._file_times
            return slot.loaded

    def _decode(
        self, encoder: VisionEncoder, name: str, item: Any, stop: threading.Event
    ) -> Iterator[Prepared]:
        if is_file(item):
            with opened(item) as file:
                spec = encoder.adapter.spec
                yield from decode(encoder.preprocessor, spec, self._sampling, name, file, stop)
        else:
            yield encoder.preprocessor.prepare_image(item)


class _Results(list[Any]):
    """A list that keeps its Arrow type when it has only None, as `datasets` needs."""

    arrow_type = "large_binary"

    def __arrow_array__(self, type: Any = None) -> Any:
        import pyarrow as pa

        return pa.array(list(self), type or self.arrow_type)


class _Errors(_Results):
    arrow_type = "string"
