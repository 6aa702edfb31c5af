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
from .lora import Lora, base_of, weights_folder
from .processor_settings import find_settings, preprocessor_of
from .shards import TowerShards

logger = logging.getLogger(__name__)
RANDOM_PREFIX = "random:"


class SavedCheckpoint:
    """A checkpoint in a folder or on the hub. Only `dtype` and `weights` look for weight files."""

    def __init__(self, files: Folder) -> None:
        self._files, self.name = files, files.name
        self._base = base = weights_folder(files)
        config = base.read_json("config.json")
        if config is None:
            _refuse_pipeline(base)
            base.raise_if_unreachable("config.json")
            raise CheckpointError(f"{base.name} has no config.json; pass the folder that holds it")
        try:
            self.adapter = adapter_of_config(config)
        except Exception as error:  # transformers' validation has error classes of its own
            reason = " ".join(str(error).split())
            raise CheckpointError(f"config.json of {base.name} is not usable: {reason}") from None

    @cached_property
    def _shards(self) -> TowerShards:
        return TowerShards(self._base, self.adapter)

    @cached_property
    def _lora(self) -> Lora:
        return Lora(self._files, self.adapter, self._shards.keys)

    @property
    def has_adapter(self) -> bool:
        return self._lora.touches_tower

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the stored weights. Reading it checks them, and any adapter."""
        _ = self._lora
        return self._shards.dtype

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The tower's tensors, named without their prefix, with any adapter merged in."""
        if not self._lora.touches_tower or (self._base is self._files and self._is_merged()):
            return self._shards.read()
        logger.info("merging the adapter of %s into the tower of %s", self.name, self._base.name)
        return iter(self._lora.merged_into(self._shards.read()).items())

    def _is_merged(self) -> bool:
        """Whether the weights beside the adapter already hold it, which only its base can tell."""
        files, base = self._files, None
        try:
            base = base_of(files, download=files.is_on_hub)
            if base.folder.resolve() == files.folder.resolve():
                return False
            before = dict(TowerShards(base, self.adapter).read())
        except CheckpointError as error:
            if base is None or not files.is_on_hub:
                return False
            raise CheckpointError(
                f"only its base tells whether the weights of {self.name} hold its adapter: {error}"
            ) from None
        after = self._lora.merged_into(before.items())
        to_before = to_after = 0.0
        for name, weight in self._shards.read():
            to_before += float(weight.float().dist(before[name].to(weight.dtype).float())) ** 2
            to_after += float(weight.float().dist(after[name].to(weight.dtype).float())) ** 2
        return to_after < to_before / 2

    def preprocessor(
        self, min_pixels: int | None = None, max_pixels: int | None = None
    ) -> Preprocessor:
        settings = find_settings(self._files, self._base)
        if settings.where != self.name:
            logger.info("%s gets the preprocessor settings of %s", self.name, settings.where)
        return preprocessor_of(settings, self.adapter, min_pixels, max_pixels)


class RandomCheckpoint:
    """A published geometry with seeded random weights."""

    dtype, has_adapter = torch.bfloat16, False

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
