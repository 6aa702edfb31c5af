"""The public encoder: a checkpoint's preprocessor, and a scheduler in front of its engine."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .adapters.base import Adapter
from .checkpoint import open_checkpoint
from .engine.config import CaptureConfig
from .engine.engine import Engine, Stats
from .engine.items import GridInput, items_of_call
from .engine.options import check_options_for_device, checked_device, checked_dtype, default_dtype
from .engine.scheduler import Scheduler
from .media.batches import snapshot_images
from .media.images import ImageInput
from .media.limits import checked_count, checked_pixel_range
from .media.prepared import Prepared
from .media.preprocess import FrameRate, Preprocessor
from .media.sampling import Sampling
from .media.videos import VideoInput
from .output import EncoderOutput
from .tower.layers import Tower


class VisionEncoder:
    """A vision tower run under CUDA graphs. It may be called from any thread and stream.

    `from_pretrained` takes three steps: the constructor, `load_weights` and `capture`.
    """

    def __init__(
        self,
        adapter: Adapter,
        preprocessor: Preprocessor,
        device: torch.device,
        dtype: torch.dtype,
        kernels: str = "auto",
        capture: CaptureConfig | None = None,
        *,
        borrow: Callable[[], Tower] | None = None,
    ) -> None:
        self.adapter, self.preprocessor = adapter, preprocessor
        preprocessor.check_pixel_options(preprocessor.min_pixels, preprocessor.max_pixels)
        if borrow is None:  # borrowed weights supply their own device and dtype at each call
            device, dtype = checked_device(device), checked_dtype(dtype)
        tables = [preprocessor.normalisation(is_video) for is_video in (False, True)]
        self.engine = Engine(adapter, tables, device, dtype, kernels, capture, borrow)
        self._scheduler = Scheduler(self.engine)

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
        subfolder: str | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        cache_bytes: int | None = None,
        progress: bool = False,
    ) -> Self:
        """Load the tower of a checkpoint, or of a name like `random:qwen3-vl-2b`, and capture it.

        The device defaults to CUDA if it is available. The dtype defaults to the checkpoint's on
        CUDA, and to fp32 on a CPU or on a GPU that does not support the checkpoint's dtype.
        `processor_kwargs` are a family's own settings for pictures, such as `do_pan_and_scan`.
        `cache_bytes` of the device's memory keep results for pictures and videos that come again.
        """
        device = checked_device(device)
        dtype = None if dtype is None else checked_dtype(dtype)
        capture = capture or CaptureConfig.from_environment()
        check_options_for_device(kernels, capture, device, dtype or torch.float32)
        min_pixels, max_pixels = checked_pixel_range(min_pixels, max_pixels)
        cache_bytes = 0 if cache_bytes == 0 else checked_count("cache_bytes", cache_bytes)
        checkpoint = open_checkpoint(folder_or_hub_name, revision, subfolder)
        checkpoint.adapter.check_processor_kwargs(
            {} if processor_kwargs is None else processor_kwargs
        )
        stored = checkpoint.dtype  # finds and checks every tensor before memory is allocated
        dtype = dtype or default_dtype(stored, device)
        preprocessor = checkpoint.preprocessor(min_pixels, max_pixels, processor_kwargs)
        encoder = cls(checkpoint.adapter, preprocessor, device, dtype, kernels, capture)
        encoder.engine.checkpoint_name = checkpoint.name
        encoder.engine.has_merged_lora = checkpoint.has_lora
        encoder.engine.cache.max_bytes = cache_bytes or 0
        try:
            encoder.load_weights(checkpoint.weights())
            encoder.capture(progress=progress)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # so that it does not keep weights alive
            encoder.close()
            raise
        return encoder

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Copy tensors, named as in a checkpoint but without the prefix, into the tower.

        Any subset may be loaded at any time, and the graphs need no recapture. If one tensor is
        refused, none is copied. Returns the names that were loaded.
        """
        return self.engine.load_weights(weights)

    def capture(self, *, progress: bool = False) -> None:
        """Check the kernels, then record and check every graph. A second call does nothing."""
        self.engine.capture(progress=progress)
        if not self.engine.borrows_weights:  # borrowed ones are fingerprinted for each result
            self.engine.identity()  # now, so that the first call does not wait for the device

    def __call__(
        self, pixel_values: Tensor | np.ndarray, grid_thw: GridInput | None = None
    ) -> EncoderOutput:
        """Encode pixels as a transformers processor returns them. uint8 is normalised here.

        Patches need their `grid_thw`, and Mistral's pictures their `image_sizes` in its place.
        Tiles need neither.
        """
        items = items_of_call(pixel_values, grid_thw, self.adapter.spec)
        with self.engine.lock:
            return replace(self.engine.encode(items), identity=self.engine.identity())

    def prepare_images(
        self,
        images: Iterable[ImageInput | Prepared] | ImageInput,
        *,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
    ) -> list[Prepared]:
        """Decode and resize the inputs of `encode_images`, without taking the encoder's lock."""
        self.engine.require_open()
        return self.preprocessor.prepare_images(
            images, min_pixels=min_pixels, max_pixels=max_pixels
        )

    def encode_images(
        self,
        images: Iterable[ImageInput | Prepared] | ImageInput,
        *,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
    ) -> EncoderOutput:
        """Encode paths, bytes, file objects, data URLs, PIL images, arrays or prepared images."""
        prepare = partial(
            self.preprocessor.each_image, min_pixels=min_pixels, max_pixels=max_pixels
        )
        return self._scheduler.encode(images, prepare)

    def encode_videos(
        self,
        videos: Iterable[VideoInput | Prepared] | VideoInput,
        *,
        frame_rate: FrameRate = None,
        fps: float | None = None,
        max_frames: int | None = None,
        start: float | None = None,
        end: float | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
    ) -> EncoderOutput:
        """Encode video files, lists of pictures, or uint8 [T, H, W, C] or [T, C, H, W] arrays.

        Unless `fps` or `max_frames` is set, a file is sampled with the checkpoint's settings, and
        frames that are already decoded are all kept. `frame_rate` is the rate of decoded frames:
        one number, or one for each video. With it, the result has the timestamps that Qwen2.5-VL's
        and Qwen3-VL's prompts need. `start` and `end` select a window, in seconds; its timestamps
        stay those of the whole video.
        """
        prepare = partial(
            self.preprocessor.each_video,
            frame_rate=frame_rate,
            sampling=Sampling(fps, max_frames, start, end),
            min_pixels=min_pixels,
            max_pixels=max_pixels,
        )
        return self._scheduler.encode(videos, prepare)

    def submit(
        self,
        items: Iterable[ImageInput | Prepared] | ImageInput,
        *,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
    ) -> Future[EncoderOutput]:
        """Encode the inputs of `encode_images`, or prepared images and videos, in the background.

        Requests that wait together share replays. A bad item fails its own future, with a
        ValueError. Raises `queue.Full` when too many requests or pixels are waiting.
        """
        sizes: dict[str, Any] = {"min_pixels": min_pixels, "max_pixels": max_pixels}
        prepare = partial(self.preprocessor.each_image, **sizes)
        return self._scheduler.submit(partial(snapshot_images, items, **sizes), prepare)

    @property
    def device(self) -> torch.device:
        return self.engine.device

    @property
    def dtype(self) -> torch.dtype:
        return self.engine.dtype

    @property
    def budgets(self) -> list[int]:
        """The token budgets that have a graph, ascending, as requested (before rounding up)."""
        return self.engine.budgets

    def stats(self) -> Stats:
        return self.engine.stats()

    def info(self) -> dict[str, Any]:
        """The device, the tuning table and each graph's kernels, as a JSON-serialisable dict."""
        return self.engine.info()

    def close(self) -> None:
        """Free the graphs, buffers and weights, once calls and submitted requests have finished."""
        self._scheduler.close()
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
