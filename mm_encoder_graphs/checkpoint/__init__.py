"""Open a checkpoint by folder, hub name or `random:` name. Nothing in it is unpickled or run."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..adapters import adapter_for, adapter_of_config
from ..adapters.base import Adapter
from ..errors import CheckpointError, first_line
from ..media.preprocess import Preprocessor
from ..tower.random_weights import random_weight
from .files import Folder, open_files
from .geometries import GEOMETRIES
from .shards import TowerShards, refuse_lora_checkpoint

logger = logging.getLogger(__name__)
RANDOM_PREFIX = "random:"


class SavedCheckpoint:
    """Weights are looked for only when `dtype` or `weights` is used."""

    def __init__(self, files: Folder) -> None:
        self._files, self.name = files, files.name
        config = files.read_json("config.json")
        if config is None:
            refuse_lora_checkpoint(files)
            raise CheckpointError(f"{self.name} has no config.json; pass the folder that holds it")
        try:
            self.adapter = adapter_of_config(config)
        except Exception as error:  # transformers' validation has error classes of its own
            reason = " ".join(str(error).split())
            raise CheckpointError(f"config.json of {self.name} is not usable: {reason}") from None

    @cached_property
    def _shards(self) -> TowerShards:
        return TowerShards(self._files, self.adapter.weight_shapes())

    @property
    def dtype(self) -> torch.dtype:
        return self._shards.dtype

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The tower's tensors, named without their prefix."""
        return self._shards.read()

    def preprocessor(
        self, min_pixels: int | None = None, max_pixels: int | None = None
    ) -> Preprocessor:
        return read_preprocessor(self._files, self.adapter, min_pixels, max_pixels)


class RandomCheckpoint:
    """A published geometry with seeded random weights."""

    dtype = torch.bfloat16

    def __init__(self, name: str) -> None:
        geometry = GEOMETRIES.get(name.removeprefix(RANDOM_PREFIX).lower())
        if geometry is None:
            known = ", ".join(RANDOM_PREFIX + known for known in GEOMETRIES)
            raise CheckpointError(f"{name} is not a known geometry; use one of {known}")
        self.name, self.adapter = name, adapter_for(*geometry)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        logger.warning("%s has RANDOM weights: its embeddings mean nothing", self.name)
        generator = torch.Generator("cpu").manual_seed(0)
        for name, shape in sorted(self.adapter.weight_shapes().items()):
            yield name, random_weight(name, shape, generator).to(self.dtype)

    def preprocessor(
        self, min_pixels: int | None = None, max_pixels: int | None = None
    ) -> Preprocessor:
        return Preprocessor(self.adapter, min_pixels=min_pixels, max_pixels=max_pixels)


Checkpoint = SavedCheckpoint | RandomCheckpoint


def open_checkpoint(
    name: str | os.PathLike[str], revision: str | None = None, subfolder: str | None = None
) -> Checkpoint:
    if isinstance(name, str) and name.startswith(RANDOM_PREFIX):
        return RandomCheckpoint(name)
    return SavedCheckpoint(
        open_files(os.path.join(name, subfolder) if subfolder else name, revision)
    )


def read_preprocessor(
    files: Folder, adapter: Adapter, min_pixels: int | None = None, max_pixels: int | None = None
) -> Preprocessor:
    """transformers decides which of the files wins; here they are only fetched and checked."""
    combined = files.read_json("processor_config.json") or {}
    shared = files.read_json("preprocessor_config.json") is not None
    own_video = files.read_json("video_preprocessor_config.json") is not None
    has_image = shared or "image_processor" in combined
    has_video = shared or own_video or "video_processor" in combined
    if not (has_image and has_video):
        kinds = [kind for kind, has in (("images", has_image), ("videos", has_video)) if not has]
        logger.warning(
            "%s has no preprocessor settings for %s; using the published values of %s",
            files.name,
            " or ".join(kinds),
            adapter.model_type,
        )
    image_folder, video_folder = (files.folder if has else None for has in (has_image, has_video))
    try:
        return Preprocessor(adapter, image_folder, video_folder, min_pixels, max_pixels)
    except (ValueError, TypeError) as error:
        raise CheckpointError(
            f"the preprocessor_config.json or processor_config.json of {files.name} is not usable "
            f"({first_line(error)}); restore the one that was published with the model"
        ) from None
