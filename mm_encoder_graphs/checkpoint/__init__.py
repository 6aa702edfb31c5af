"""Open a checkpoint by folder, hub name or `random:` name. Nothing in it is unpickled or run.

A name leads to `files`, which gets them from the `hub` if need be. config.json then says which
tower to find among the `weights`, and `lora` merges any LoRA into it. `processor_settings` finds
how its pictures are prepared.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..adapters import MODEL_TYPES, adapter_for, adapter_of_config
from ..adapters.base import Adapter
from ..errors import CheckpointError
from ..media.preprocess import Preprocessor
from ..tower.random_weights import random_weight
from .files import CONFIG, PIPELINE_INDEX, Folder, open_files, subfolder_parts
from .geometries import GEOMETRIES
from .lora import Lora, weights_folder
from .processor_settings import find_settings, preprocessor_of
from .weights import TowerWeights

logger = logging.getLogger(__name__)
RANDOM_PREFIX = "random:"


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


class SavedCheckpoint:
    """A checkpoint in a folder or on the hub. Weight files are looked for only when needed."""

    def __init__(self, files: Folder) -> None:
        self._files, self.name = files, files.name
        self._base = weights_folder(files)
        self.adapter = _read_config(self._base)

    @cached_property
    def _stored(self) -> TowerWeights:
        return TowerWeights(self._base, self.adapter)

    @cached_property
    def _lora(self) -> Lora:
        return Lora(self._files, self.adapter, self._stored)

    @property
    def has_lora(self) -> bool:
        return self._lora.touches_tower

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the stored weights. Reading it checks them, and any LoRA."""
        _ = self._lora
        return self._stored.dtype

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The tower's tensors, named without their prefix, with any LoRA merged in."""
        if not self.has_lora or (self._base is self._files and self._lora.is_already_merged()):
            return self._stored.read()
        logger.info("merging the adapter of %s into the tower of %s", self.name, self._base.name)
        return iter(self._lora.merged_into(self._stored.read()).items())

    def preprocessor(
        self,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Preprocessor:
        settings = find_settings(self._files, self._base)
        if settings.where != self.name:
            logger.info("%s gets the preprocessor settings of %s", self.name, settings.where)
        return preprocessor_of(settings, self.adapter, min_pixels, max_pixels, processor_kwargs)


class RandomCheckpoint:
    """A published geometry with seeded random weights."""

    dtype, has_lora = torch.bfloat16, False

    def __init__(self, name: str) -> None:
        geometry = GEOMETRIES.get(name.removeprefix(RANDOM_PREFIX).lower())
        if geometry is None:
            known = ", ".join(RANDOM_PREFIX + known for known in GEOMETRIES)
            raise CheckpointError(f"{name} is not a known geometry; use one of {known}")
        self.name, self.adapter = name, adapter_for(*geometry)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        logger.warning("%s has RANDOM weights: its embeddings mean nothing", self.name)
        yield from random_weights(self.adapter, self.dtype)

    def preprocessor(
        self,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Preprocessor:
        return Preprocessor(self.adapter, None, None, min_pixels, max_pixels, processor_kwargs)


Checkpoint = SavedCheckpoint | RandomCheckpoint


def random_weights(adapter: Adapter, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator("cpu").manual_seed(0)
    for name, shape in sorted(adapter.weight_shapes().items()):
        yield name, random_weight(name, shape, generator).to(dtype)


def _read_config(files: Folder) -> Adapter:
    if (config := files.read_json(CONFIG)) is None:
        if (index := files.read_json(PIPELINE_INDEX)) is not None:
            known = {record.architecture for record in MODEL_TYPES.values()}
            names = [name for name in index if any(cls in str(index[name]) for cls in known)]
            raise CheckpointError(
                f"{files.name} is a diffusers pipeline; name the subfolder that holds the model, "
                f"such as {' or '.join(names) or 'text_encoder'}"
            )
        files.raise_if_unreachable(CONFIG)
        raise CheckpointError(f"{files.name} has no {CONFIG}; pass the folder that holds it")
    try:
        return adapter_of_config(config)
    except Exception as error:  # transformers' validation has error classes of its own
        reason = " ".join(str(error).split())
        raise CheckpointError(f"{CONFIG} of {files.name} is not usable: {reason}") from error
