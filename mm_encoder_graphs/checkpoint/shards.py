"""Find the tower among a checkpoint's safetensors, and check it before any of it is read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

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
# These cover every family, so that a tensor which the config does not expect is still noticed.
_TOWER_PARTS = ("patch_embed.", "pos_embed.", "blocks.", "merger", "deepstack_merger_list.")


class TowerShards:
    """The shards that hold the tower. Other shards are never opened or downloaded."""

    def __init__(
        self, files: Folder, shapes: Mapping[str, tuple[int, ...]], weights_file: object = None
    ) -> None:
        self._weight_files = WeightFiles(files, weights_file)
        shard_of = self._weight_files.shard_of
        try:
            self._prefix = _tower_prefix(files, shard_of, shapes)
        except CheckpointError:
            self._weight_files.refuse_stale_index()
            raise
        if any(self._prefix + name not in shard_of for name in shapes):
            self._weight_files.refuse_stale_index()
        self._names: dict[Path, list[str]] = {}
        paths: dict[str, Path] = {}
        for key, shard in shard_of.items():
            # Without a prefix, as in Cosmos 3, the tower's keys mix with the language model's.
            # Some exports also store the rotary frequencies, which the config determines.
            if key.startswith(self._prefix or _TOWER_PARTS) and not key.endswith("inv_freq"):
                if shard not in paths:
                    paths[shard] = self._weight_files.fetch(shard)
                self._names.setdefault(paths[shard], []).append(key.removeprefix(self._prefix))
        self.dtype = self._check(files, shapes)

    def _check(self, files: Folder, shapes: Mapping[str, tuple[int, ...]]) -> torch.dtype:
        """Check each tensor's header, and return the dtype of most of the weights."""
        elements = Counter[torch.dtype]()
        found = set()
        for path, names in self._names.items():
            with open_shard(path) as shard:
                present = set(shard.keys())
                for name in names:
                    if self._prefix + name not in present:
                        fault = f"puts {self._prefix}{name} in {path.name}, which does not hold it"
                        raise self._weight_files.stale_index(fault)
                    header = shard.get_slice(self._prefix + name)
                    dtype, shape = header.get_dtype(), tuple(header.get_shape())
                    where = f"{self._prefix}{name} in {path}"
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
                for name in names:
                    yield name, shard.get_tensor(self._prefix + name)


def _tower_prefix(files: Folder, keys: Iterable[str], names: Iterable[str]) -> str:
    # One marker is enough, so that a tower with a missing tensor is still found and reported.
    markers = [name for name in names if name.startswith(("patch_embed.", "blocks.0."))]
    prefixes = {
        key.removesuffix(marker) for key in keys for marker in markers if key.endswith(marker)
    }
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
            f"{files.name} has no tower (keys such as visual.{markers[0]} and visual.merger.*); "
            "use a checkpoint saved with its vision encoder"
        )
    return prefixes.pop()
