"""Open a checkpoint by folder, hub name or `random:` name. Nothing in it is unpickled or run."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..adapters import adapter_for, adapter_of_config
from ..adapters.model_types import MODEL_TYPES
from ..errors import CheckpointError
from ..media.preprocess import Preprocessor
from ..tower.random_weights import random_weight
from .files import PIPELINE_INDEX, Folder, open_files, subfolder_parts
from .geometries import GEOMETRIES
from .processor_settings import read_preprocessor
from .shards import TowerShards
from .weight_files import refuse_lora_checkpoint

logger = logging.getLogger(__name__)
RANDOM_PREFIX = "random:"


class SavedCheckpoint:
    """A checkpoint in a folder or on the hub. Only `dtype` and `weights` look for weight files."""

    def __init__(self, files: Folder) -> None:
        self._files, self.name = files, files.name
        config = files.read_json("config.json")
        if config is None:
            _refuse_pipeline(files)
            refuse_lora_checkpoint(files)
            files.raise_if_unreachable("config.json")
            raise CheckpointError(f"{self.name} has no config.json; pass the folder that holds it")
        self._weights_file = config.get("transformers_weights")
        try:
            self.adapter = adapter_of_config(config)
        except Exception as error:  # transformers' validation has error classes of its own
            reason = " ".join(str(error).split())
            raise CheckpointError(f"config.json of {self.name} is not usable: {reason}") from None

    @cached_property
    def _shards(self) -> TowerShards:
        return TowerShards(self._files, self.adapter, self._weights_file)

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
        if subfolder_parts(subfolder):
            raise CheckpointError(f"{name} has no files, and so no subfolder; drop the subfolder")
        return RandomCheckpoint(name)
    return SavedCheckpoint(open_files(name, revision, subfolder))


def model_name(name: str, subfolder: str | None) -> str:
    """The model as results and reports record it."""
    parts = subfolder_parts(subfolder)
    return "/".join((name.rstrip("/"), *parts)) if parts else name


def _refuse_pipeline(files: Folder) -> None:
    if (index := files.read_json(PIPELINE_INDEX)) is not None:
        known = {record.architecture for record in MODEL_TYPES.values()}
        names = [name for name, entry in index.items() if any(cls in str(entry) for cls in known)]
        raise CheckpointError(
            f"{files.name} is a diffusers pipeline; name the subfolder that holds the model, "
            f"such as {' or '.join(names) or 'text_encoder'}"
        )
