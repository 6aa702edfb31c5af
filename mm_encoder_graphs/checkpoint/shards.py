"""Find the tower among a checkpoint's safetensors, and check it before any of it is read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CheckpointError
from .files import Folder, refuse_lfs_pointer
from .tensors import check_tensor, missing_tensors

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_PLAIN = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


class TowerShards:
    """Shards that hold none of the tower are never opened or downloaded."""

    def __init__(self, files: Folder, shapes: Mapping[str, tuple[int, ...]]) -> None:
        shard_of = _shard_of_each_key(files)
        self._prefix = _tower_prefix(files, shard_of, shapes)
        self._names: dict[Path, list[str]] = {}
        paths: dict[str, Path] = {}
        for key, shard in shard_of.items():
            # Some exports also store the rotary frequencies, which the config determines.
            if key.startswith(self._prefix) and not key.endswith("inv_freq"):
                if shard not in paths:
                    paths[shard] = _fetch_shard(files, shard)
                self._names.setdefault(paths[shard], []).append(key.removeprefix(self._prefix))
        self.dtype = self._check(files, shapes)

    def _check(self, files: Folder, shapes: Mapping[str, tuple[int, ...]]) -> torch.dtype:
        """Returns the dtype of most of the weights."""
        elements, found = Counter[torch.dtype](), set()
        for path, names in self._names.items():
            with _open(path) as shard:
                present = set(shard.keys())  # an index can name what its shard lacks
                for name in (name for name in names if self._prefix + name in present):
                    header = shard.get_slice(self._prefix + name)
                    dtype, shape = header.get_dtype(), tuple(header.get_shape())
                    where = f"{self._prefix}{name} in {path}"
                    check_tensor(name, shape, _PLAIN.get(dtype, dtype), shapes, where)
                    elements[_PLAIN[dtype]] += math.prod(shape)
                    found.add(name)
        if absent := [self._prefix + name for name in shapes if name not in found]:
            raise CheckpointError(
                f"{files.name} lacks {missing_tensors(absent)}; download the checkpoint again"
            )
        dtype = elements.most_common(1)[0][0]
        return torch.float32 if dtype == torch.float64 else dtype

    def read(self) -> Iterator[tuple[str, Tensor]]:
        for path, names in self._names.items():
            with _open(path) as shard:
                for name in names:
                    yield name, shard.get_tensor(self._prefix + name)


def _open(path: Path) -> Any:
    refuse_lfs_pointer(path)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is cut off or damaged ({error}); delete it and download it again"
        ) from None


def _fetch_shard(files: Folder, shard: str) -> Path:
    if Path(shard).is_absolute() or ".." in Path(shard).parts:
        raise CheckpointError(
            f"{INDEX} of {files.name} points outside the checkpoint, at {shard}; repair the index"
        )
    path = files.fetch(shard)
    if path is None:
        raise CheckpointError(f"{files.name} lacks the shard {shard}; download it")
    return path


def _shard_of_each_key(files: Folder) -> dict[str, str]:
    # The single file comes first, as in transformers: saving over shards leaves a stale index.
    if (single := files.fetch(SINGLE)) is not None:
        with _open(single) as shard:
            return dict.fromkeys(shard.keys(), SINGLE)
    if (index := files.read_json(INDEX)) is not None:
        shard_of = index.get("weight_map")
        if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
            raise CheckpointError(f"{INDEX} of {files.name} has no weight_map; download it again")
        return shard_of
    for pickled in ("pytorch_model.bin", "pytorch_model.bin.index.json"):
        if files.has(pickled):
            raise CheckpointError(
                f"{files.name} has only pickled weights ({pickled}), which are never loaded; "
                "convert them to safetensors"
            )
    refuse_lora_checkpoint(files)
    raise CheckpointError(f"{files.name} has neither {SINGLE} nor {INDEX}; download the weights")


def refuse_lora_checkpoint(files: Folder) -> None:
    if files.has("adapter_config.json"):
        raise CheckpointError(
            f"{files.name} holds only an adapter (adapter_config.json); "
            "merge it into its base model and pass the result"
        )


def _tower_prefix(files: Folder, keys: Iterable[str], names: Iterable[str]) -> str:
    # Any one of these is enough, so that a tower missing a tensor is still found and reported.
    marks = [name for name in names if name.startswith(("patch_embed.", "blocks.0."))]
    prefixes = {key.removesuffix(mark) for key in keys for mark in marks if key.endswith(mark)}
    prefixes = {
        prefix
        for prefix in prefixes
        if prefix[-1:] in ("", ".") and any(key.startswith(f"{prefix}merger.") for key in keys)
    }
    if len(prefixes) > 1:
        raise CheckpointError(
            f"{files.name} holds several towers ({', '.join(sorted(prefixes))}); keep only one"
        )
    if not prefixes:
        raise CheckpointError(
            f"{files.name} has no tower (keys such as visual.{marks[0]} and visual.merger.*); "
            "use a checkpoint saved with its vision encoder"
        )
    return prefixes.pop()
