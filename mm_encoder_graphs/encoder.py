"""The encoder that users hold: check a call, run it, hand the result back."""

from __future__ import annotations

import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .adapters.base import Adapter
from .capture.budgets import require_positive
from .capture.config import CaptureConfig
from .capture.engine import Engine, Stats
from .capture.pixel_sources import PackedPatches, Piece, PixelSource, WholeFrames
from .capture.startup import check_choices, return_memory, start_engine
from .capture.transfer import transfer_for
from .checkpoint import open_checkpoint
from .checkpoint.tensors import check_tensor, missing_tensors
from .errors import CheckpointError
from .inputs import GridInput, checked_device, checked_dtype, checked_grids, checked_pixels
from .media.images import ImageInput
from .media.preprocess import Prepared, Preprocessor
from .output import EncoderOutput
from .tower.layers import Tower
from .tower.spec import Grid

logger = logging.getLogger(__name__)


class VisionEncoder:
    """A Qwen vision tower under graphs. It may be called from any thread and CUDA stream.

    `from_pretrained` takes three steps that integrations take singly: the constructor,
    `load_weights` and `capture`.
    """

    def __init__(
        self,
        adapter: Adapter,
        preprocessor: Preprocessor,
        device: torch.device,
        dtype: torch.dtype,
        kernels: str = "auto",
        capture: CaptureConfig | None = None,
    ) -> None:
        self._set_up(adapter, preprocessor, kernels, capture)
        self._allocate(checked_device(device), checked_dtype(dtype))

    def _set_up(
        self,
        adapter: Adapter,
        preprocessor: Preprocessor,
        kernels: str,
        capture: CaptureConfig | None,
    ) -> None:
        self.adapter, self._preprocessor = adapter, preprocessor
        self._kernel_choice, self._config = kernels, capture or CaptureConfig()
        self._lock = threading.RLock()
        self._engine: Engine | None = None
        self._tower: Tower | None = None
        self._weights: dict[str, Tensor] = {}
        self._tables: list[Tensor] = []  # that normalise uint8: for images, then for videos
        self._stats, self._closed = Stats(), False

    def _allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        check_choices(self._kernel_choice, self._config, device, dtype)
        # Inference tensors could not be written by a later caller outside inference mode.
        with torch.inference_mode(False):
            tower = Tower(self.adapter.spec, device, dtype)
            self._weights = self.adapter.weight_views(tower)
            tables = [self._preprocessor.normalisation(is_video) for is_video in (False, True)]
            self._tables = [table.to(device, dtype) for table in tables]
        self._tower, self.device, self.dtype = tower, device, dtype
        self._unloaded = set(self._weights)
        self._transfer = transfer_for(device)
        with self._transfer.turn():
            pass  # later turns, on any stream, now wait for the writes above

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_name: str | os.PathLike[str],
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | str | None = None,
        kernels: str = "auto",
        capture: CaptureConfig | None = None,
        *,
        revision: str | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        progress: bool = False,
    ) -> Self:
        """Load the tower of a checkpoint, or of a name like `random:qwen3-vl-2b`, and capture it.

        The device defaults to CUDA where there is one, and the dtype to the checkpoint's on CUDA
        and to fp32 on a CPU.
        """
        device, dtype = checked_device(device), None if dtype is None else checked_dtype(dtype)
        check_choices(kernels, capture or CaptureConfig(), device, dtype or torch.float32)
        _check_pixel_range(min_pixels, max_pixels)
        checkpoint = open_checkpoint(folder_or_hub_name, revision)
        stored = checkpoint.dtype  # finds and checks every tensor, before memory is taken
        dtype = dtype or (stored if device.type == "cuda" else torch.float32)
        preprocessor = checkpoint.preprocessor(min_pixels, max_pixels)
        encoder = cls(checkpoint.adapter, preprocessor, device, dtype, kernels, capture)
        try:
            encoder.load_weights(checkpoint.weights())
            encoder.capture(progress=progress)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or the error would keep the weights
            encoder.close()
            raise
        return encoder

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Copy tensors, named as in a checkpoint but without the prefix, into the tower.

        Any share of them may come at any time; graphs need no recapture. If one is refused,
        none is copied. Returns the names.
        """
        given = dict(weights)
        with self._turn():
            shapes = {name: tuple(view.shape) for name, view in self._weights.items()}
            for name, tensor in given.items():
                check_tensor(name, tensor.shape, tensor.dtype, shapes, name)
            for name, tensor in given.items():
                self._weights[name].copy_(tensor)
            self._unloaded -= given.keys()
        return set(given)

    def capture(self, *, progress: bool = False) -> None:
        """Check the kernels, then record and check every graph. A second call does nothing."""
        with self._turn() as tower, torch.inference_mode(False), torch.no_grad():
            if self._engine is not None:
                return
            if self._unloaded:
                raise CheckpointError(f"{missing_tensors(sorted(self._unloaded))}: never loaded")
            began = time.perf_counter()
            self._engine = start_engine(
                self.adapter, tower, self._transfer, self._kernel_choice, self._config, progress
            )
            self._engine.stats = self._stats
            logger.info("ready in %.1f s: %s", time.perf_counter() - began, self._describe())

    def __call__(self, pixel_values: Tensor | np.ndarray, grid_thw: GridInput) -> EncoderOutput:
        """Encode patches as a transformers processor returns them; uint8 is not yet normalised."""
        spec = self.adapter.spec
        grids = checked_grids(grid_thw, spec)
        pixels = checked_pixels(pixel_values, grids, spec)
        with self._turn():
            table = self._tables[0] if pixels.dtype == torch.uint8 else None
            return self._encode(PackedPatches(pixels, table, spec.patches_per_token), grids)

    def prepare_images(self, images: Iterable[ImageInput | Prepared]) -> list[Prepared]:
        """Decode and resize paths, PIL images or uint8 [H, W, 3] arrays. It takes no lock."""
        return self._prepare(images, 3, self._preprocessor.prepare_image)

    def encode_images(self, images: Iterable[ImageInput | Prepared]) -> EncoderOutput:
        """Encode what `prepare_images` takes, or what it returns."""
        return self._encode_prepared(self.prepare_images(images))

    def encode_videos(self, videos: Iterable[np.ndarray | Tensor | Prepared]) -> EncoderOutput:
        """Encode uint8 [T, H, W, 3] arrays, keeping every frame."""
        return self._encode_prepared(self._prepare(videos, 4, self._preprocessor.prepare_video))

    @property
    def budgets(self) -> list[int]:
        """The budgets that have a graph, ascending and as they were asked for."""
        graphs = self._engine.graphs if self._engine else []
        return [budget for graph in graphs for budget in graph.plan.budgets]

    def stats(self) -> Stats:
        engine = self._engine
        return replace(engine.stats, graphs=len(engine.graphs)) if engine else self._stats

    def close(self) -> None:
        """Free the graphs, buffers and weights, once calls in progress have finished."""
        with self._lock:
            self._closed = True
            self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _free(self) -> None:
        if self._tower is not None:
            self._transfer.wait()
            self._free_graphs()
            self._tower, self._weights, self._tables = None, {}, []
            return_memory(self.device)

    def _free_graphs(self) -> None:
        if self._engine is not None:
            self._engine.release()
            self._stats, self._engine = self.stats(), None

    def _describe(self) -> str:
        engine = self._engine
        assert engine is not None
        text = f"{self.adapter.model_type} on {self.device}, {self.dtype}, "
        text += f"{engine.kernels.name} kernels, "
        if engine.recorder is None:
            return f"{text}no graphs"
        mebibytes = engine.graphs[-1].buffers.nbytes / 2**20
        return (
            f"{text}{len(engine.graphs)} {engine.recorder.name} graphs "
            f"on {mebibytes:.0f} MiB of buffers, budgets {self.budgets}"
        )

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("the encoder is closed")

    @contextmanager
    def _turn(self) -> Iterator[Tower]:
        """Sole use of the weights and buffers, whatever modes the caller has switched on."""
        with self._lock:
            self._require_open()
            assert self._tower is not None
            with (
                self._transfer.turn(),
                torch.no_grad(),
                torch.autocast(self.device.type, enabled=False),
            ):
                yield self._tower

    def _prepare(
        self, items: Any, item_axes: int, prepare: Callable[[Any], Prepared]
    ) -> list[Prepared]:
        self._require_open()
        is_array = isinstance(items, np.ndarray | Tensor)
        if isinstance(items, str | os.PathLike | Image.Image | Prepared) or (
            is_array and items.ndim <= item_axes
        ):
            items = [items]
        prepared = []
        for index, item in enumerate(items):
            try:
                prepared.append(item if isinstance(item, Prepared) else prepare(item))
            except ValueError as error:
                raise ValueError(f"item {index}: {error}") from None
        return prepared

    def _encode_prepared(self, items: list[Prepared]) -> EncoderOutput:
        spec = self.adapter.spec
        grids = checked_grids([item.grid for item in items], spec)
        for index, (item, (frames, height, width)) in enumerate(zip(items, grids, strict=True)):
            time = spec.temporal_patch if item.is_video else 1
            if item.frames.shape != (frames, time, height * spec.patch, width * spec.patch, 3):
                raise ValueError(f"item {index} was prepared for a model with other patches")
        with self._turn():
            pieces = [Piece(item.frames, self._tables[item.is_video]) for item in items]
            return self._encode(WholeFrames(pieces), grids)

    def _encode(self, source: PixelSource, grids: tuple[Grid, ...]) -> EncoderOutput:
        if self._engine is None:
            raise RuntimeError("the encoder is not ready: call load_weights, then capture")
        embeddings, *deepstack = self._engine.encode(source, grids)
        grid_thw = torch.tensor(grids, dtype=torch.int64, device="cpu").reshape(-1, 3)
        return EncoderOutput(embeddings, tuple(deepstack), grid_thw)


def _check_pixel_range(min_pixels: int | None, max_pixels: int | None) -> None:
    for name, value in (("min_pixels", min_pixels), ("max_pixels", max_pixels)):
        if value is not None:
            require_positive(name, value)
    if min_pixels is not None and max_pixels is not None and min_pixels > max_pixels:
        raise ValueError(f"min_pixels = {min_pixels} is above max_pixels = {max_pixels}")
