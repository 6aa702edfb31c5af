"""Find the tower among a checkpoint's safetensors, and check it before any of it is read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from ..adapters.base import FUSED_LAYER, Adapter
from ..errors import CheckpointError
from .files import CONFIG, Folder, open_safetensors
from .tensors import check_tensor, missing_tensors

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_FLOAT_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_RESTORE_INDEX = "restore the index that belongs to these weights"


class TowerWeights:
    """The tower's stored tensors. Shards that hold none of them are never opened or downloaded.

    A *key* is what the checkpoint calls a tensor, and a *name* is what the tower calls it.
    """

    def __init__(self, files: Folder, adapter: Adapter) -> None:
        entry = _entry_file(files)
        self._where, self._shapes = f"{entry} of {files.name}", adapter.weight_shapes()
        self.shard_of = _shard_of_each_key(files, entry)
        prefix = _tower_prefix(self.shard_of, adapter, self._where)
        names = _tower_names(self.shard_of, adapter, prefix)
        self._shards = {
            _fetch(files, shard, entry): {k: names[k] for k in names if self.shard_of[k] == shard}
            for shard in sorted({self.shard_of[key] for key in names})
        }
        self.dtype = self._check_headers()
        # This comes last, since a quantised tower lacks tensors too.
        if absent := [prefix + name for name in self._shapes if name not in names.values()]:
            remedy = _RESTORE_INDEX if entry.endswith(".json") else "download the checkpoint again"
            raise CheckpointError(f"{self._where} lacks {missing_tensors(absent)}; {remedy}")

    def read(self) -> Iterator[tuple[str, Tensor]]:
        for path, names in self._shards.items():
            with open_safetensors(path) as shard:
                for key, name in names.items():
                    yield name, shard.get_tensor(key).view(self._shapes[name])

    def _check_headers(self) -> torch.dtype:
        """Check each tensor's shape and dtype, and return the dtype of most of the values."""
        values, shapes = Counter[torch.dtype](), self._shapes
        for path, names in self._shards.items():
            with open_safetensors(path) as shard:
                if misplaced := names.keys() - shard.keys():
                    raise CheckpointError(
                        f"{self._where} is stale: it puts {min(misplaced)} in {path.name}, which "
                        f"does not hold it; {_RESTORE_INDEX}"
                    )
                for key, name in names.items():
                    header = shard.get_slice(key)
                    dtype, shape = header.get_dtype(), tuple(header.get_shape())
                    if FUSED_LAYER in key and name in shapes:  # the convolution, flattened
                        width, *kernel = shapes[name]
                        shape = shapes[name] if shape == (width, math.prod(kernel)) else shape
                    where = f"{key} in {path}"
                    check_tensor(name, shape, _FLOAT_DTYPES.get(dtype, dtype), shapes, where)
                    values[_FLOAT_DTYPES[dtype]] += math.prod(shape)
        dtype = values.most_common(1)[0][0]
        return torch.float32 if dtype == torch.float64 else dtype


def has_weights(files: Folder) -> bool:
    """Whether a whole model lies here, in any format. Trainers save a config.json without one."""
    return files.has(CONFIG) and bool(
        any(map(files.has, (_SINGLE, _INDEX, *_PICKLES))) or _named_entry(files) or _variants(files)
    )


def _entry_file(files: Folder) -> str:
    """The safetensors file with all of the weights, or else the index of their shards."""
    if named := _named_entry(files):
        return named
    if files.has(_SINGLE):
        return _INDEX if files.has(_INDEX) and _single_is_one_of_the_shards(files) else _SINGLE
    if files.has(_INDEX):
        return _INDEX
    for pickled in filter(files.has, _PICKLES):
        raise CheckpointError(
            f"{files.name} has only pickled weights ({pickled}), which are never loaded; "
            "convert them to safetensors"
        )
    files.raise_if_unreachable(f"{_SINGLE} or {_INDEX}")
    if len(variants := _variants(files)) == 1:
        return variants[0]
    remedy = "download the weights"
    if variants:
        remedy = f"nothing says which of {len(variants)} files, such as {variants[0]}, to read"
    raise CheckpointError(f"{files.name} has neither {_SINGLE} nor {_INDEX}; {remedy}")


def _named_entry(files: Folder) -> str:
    return str((files.read_json(CONFIG) or {}).get("transformers_weights") or "")


def _variants(files: Folder) -> list[str]:
    """Files such as model.fp16.safetensors. None on the hub, whose cache may be incomplete."""
    for pattern in () if files.hub else ("*.safetensors.index*.json", "*.safetensors"):
        names = (path.name for path in files.folder.glob(pattern))
        if found := sorted(name for name in names if not name.startswith((".", "adapter_"))):
            return found
    return []


def _single_is_one_of_the_shards(files: Folder) -> bool:
    """Whether the index describes the single file. If not, it is left from an earlier save."""
    try:
        shard_of = _shard_of_each_key(files, _INDEX)
    except CheckpointError:  # transformers never reads this index, so it may be uncached or damaged
        return False
    if _SINGLE not in shard_of.values():
        return False
    if files.hub and not (path := files.folder / _SINGLE).exists():
        if files.hub.outage:  # a cache holds only the files that its last load needed
            return True
        if (keys := files.hub.keys_in(path)) is not None:
            return all(shard_of.get(key, _SINGLE) == _SINGLE for key in keys)
    return all(shard_of.get(key, _SINGLE) == _SINGLE for key in _shard_of_each_key(files, _SINGLE))


def _shard_of_each_key(files: Folder, entry: str) -> dict[str, str]:
    path = _fetch(files, entry, CONFIG)
    if not entry.endswith(".json"):
        with open_safetensors(path) as single:
            return dict.fromkeys(single.keys(), entry)
    shard_of = (files.read_json(entry) or {}).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise CheckpointError(f"{entry} of {files.name} has no weight_map; download it again")
    return shard_of


def _fetch(files: Folder, filename: str, named_by: str) -> Path:
    if Path(filename).is_absolute() or ".." in Path(filename).parts:
        raise CheckpointError(
            f"{named_by} of {files.name} points outside the checkpoint, at {filename}; repair it"
        )
    if (path := files.fetch(filename)) is None:
        files.raise_if_unreachable(filename)
        raise CheckpointError(
            f"{files.name} lacks {filename}, which its {named_by} names; "
            f"download it, or replace {named_by} if that is stale"
        )
    return path


def _tower_prefix(keys: Iterable[str], adapter: Adapter, where: str) -> str:
    """The prefix under which lie both a tensor of the head and one of the rest.

    One of each is enough, so that a tower with a missing tensor is still found and reported. The
    head tells it from a text or audio tower whose blocks have the same names.
    """
    tower = adapter.skeleton()
    with_head, with_body = set[str](), set[str]()
    for key in keys:
        for start in (0, *(dot + 1 for dot, letter in enumerate(key) if letter == ".")):
            if (name := adapter.weight_name(key[start:])) in tower.weights:
                (with_head if name in tower.head_names else with_body).add(key[:start])
    prefixes = with_head & with_body
    if len(prefixes) > 1:
        raise CheckpointError(
            f"{where} holds several towers ({', '.join(sorted(prefixes))}); keep only one"
        )
    if not prefixes:
        raise CheckpointError(
            f"{where} has no tower (keys that end in {next(iter(tower.weights))} and "
            f"{tower.head_names[-1]}); use a checkpoint saved with its vision encoder"
        )
    return prefixes.pop()


def _tower_names(keys: Iterable[str], adapter: Adapter, prefix: str) -> dict[str, str]:
    """The name for each of the tower's keys, including any that the config has no place for."""
    # Without a prefix, as in Cosmos 3, or in a holder, the language model's keys lie there too.
    is_shared = not prefix or adapter.record.holder
    starts = tuple(prefix + start for start in adapter.name_starts) if is_shared else prefix
    return {
        key: name
        for key in keys
        if key.startswith(starts) and (name := adapter.weight_name(key.removeprefix(prefix)))
    }
