"""Find the tower among a checkpoint's safetensors, and check it before any of it is read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ..adapters.base import FUSED_LAYER, Adapter
from ..errors import CheckpointError
from .files import Folder
from .tensors import check_tensor, missing_tensors
from .weight_files import WeightFiles, open_shard

_FLOAT_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class TowerShards:
    """The shards that hold the tower. Other shards are never opened or downloaded."""

    def __init__(self, files: Folder, adapter: Adapter) -> None:
        self._shapes = shapes = adapter.weight_shapes()
        self._weight_files = WeightFiles(files, partial(_has_whole_tower, adapter))
        self.keys = shard_of = self._weight_files.shard_of
        try:
            self._prefix = _tower_prefix(files, shard_of, adapter)
        except CheckpointError:
            self._weight_files.refuse_stale_index()
            raise
        # Every key under a tower's own prefix is checked, so that a surplus tensor is noticed.
        # Without a prefix, as in Cosmos 3, or in a holder, the language model's keys lie there too.
        is_shared = not self._prefix or adapter.record.holder
        starts = tuple(self._prefix + start for start in adapter.name_starts)
        names = {
            key: name
            for key in shard_of
            if key.startswith(starts if is_shared else self._prefix)
            and (name := adapter.weight_name(key.removeprefix(self._prefix)))
        }
        if shapes.keys() - names.values():
            self._weight_files.refuse_stale_index()
        self._names: dict[Path, dict[str, str]] = {}  # each shard's keys, with our names for them
        fetch = cache(self._weight_files.fetch)
        for key, name in names.items():
            self._names.setdefault(fetch(shard_of[key]), {})[key] = name
        self.dtype = self._check(files, shapes)

    def _check(self, files: Folder, shapes: Mapping[str, tuple[int, ...]]) -> torch.dtype:
        """Check each tensor's header, and return the dtype of most of the weights."""
        elements = Counter[torch.dtype]()
        found = set()
        for path, names in self._names.items():
            with open_shard(path) as shard:
                present = set(shard.keys())
                for key, name in names.items():
                    if key not in present:
                        fault = f"puts {key} in {path.name}, which does not hold it"
                        raise self._weight_files.stale_index(fault)
                    header = shard.get_slice(key)
                    dtype, shape = header.get_dtype(), tuple(header.get_shape())
                    if FUSED_LAYER in key and name in shapes:
                        width, *kernel = shapes[name]
                        shape = shapes[name] if shape == (width, math.prod(kernel)) else shape
                    where = f"{key} in {path}"
                    check_tensor(name, shape, _FLOAT_DTYPES.get(dtype, dtype), shapes, where)
                    elements[_FLOAT_DTYPES[dtype]] += math.prod(shape)
                    found.add(name)
        if absent := [self._prefix + name for name in shapes if name not in found]:
            raise CheckpointError(
                f"{files.name} lacks {missing_tensors(absent)}; download the checkpoint again"
            )
        dtype = elements.most_common(1)[0][0]
        return torch.float32 if dtype == torch.float64 else dtype

    def read(self) -> Iterator[tuple[str, Tensor]]:
        for path, names in self._names.items():
            with open_shard(path) as shard:
                for key, name in names.items():
                    yield name, shard.get_tensor(key).view(self._shapes[name])


def _names_in(keys: Iterable[str], adapter: Adapter) -> Iterator[tuple[str, str | None]]:
    """Each way to split each key into a prefix and our name for the rest."""
    for key in keys:
        for start in (0, *(dot + 1 for dot, letter in enumerate(key) if letter == ".")):
            yield key[:start], adapter.weight_name(key[start:])


def _has_whole_tower(adapter: Adapter, keys: Collection[str]) -> bool:
    return adapter.weight_shapes().keys() <= {name for _, name in _names_in(keys, adapter)}


def _tower_prefix(files: Folder, keys: Iterable[str], adapter: Adapter) -> str:
    """The prefix under which lie both a tensor of the head and one of the rest.

    One of each is enough, so that a tower with a missing tensor is still found and reported. The
    head tells it from a text or audio tower whose blocks have the same names.
    """
    tower = adapter.skeleton()
    head = set(tower.head_names)
    with_head, with_body = set[str](), set[str]()
    for prefix, name in _names_in(keys, adapter):
        if name in tower.weights:
            (with_head if name in head else with_body).add(prefix)
    prefixes = with_head & with_body
    if len(prefixes) > 1:
        raise CheckpointError(
            f"{files.name} holds several towers ({', '.join(sorted(prefixes))}); keep only one"
        )
    if not prefixes:
        raise CheckpointError(
            f"{files.name} has no tower (keys that end in {next(iter(tower.weights))} and "
            f"{tower.head_names[-1]}); use a checkpoint saved with its vision encoder"
        )
    return prefixes.pop()
