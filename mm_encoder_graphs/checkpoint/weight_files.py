"""Find the file that holds each of a checkpoint's tensors, and explain why one is missing."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from .files import Folder, refuse_lfs_pointer

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_REMAKE_INDEX = "restore the index that belongs to the weights, or save the model again"


class WeightFiles:
    """Maps tensors to shards. `is_enough` says whether some keys include the whole tower."""

    def __init__(self, files: Folder, is_enough: Callable[[Collection[str]], bool]) -> None:
        self._files = files
        named = _named_weights(files)
        if not named and files.has(SINGLE) and files.has(INDEX) and self._is_shard(is_enough):
            named = INDEX
        self._entry, path = self._find_entry(named)
        self.shard_of: dict[str, str]
        if self._entry.endswith(".json"):
            self.shard_of = self._read_index(self._entry)
        else:
            with open_shard(path) as shard:
                self.shard_of = dict.fromkeys(shard.keys(), self._entry)

    def fetch(self, shard: str) -> Path:
        files = self._files
        if (path := self._fetch_inside(shard, self._entry)) is not None:
            return path
        files.raise_if_unreachable(shard)
        if files.is_on_hub:
            raise self.stale_index(f"names {shard}, which the repository does not have")
        listed = set(self.shard_of.values())
        others = [name for name in _glob(self._files, "*.safetensors") if name not in listed]
        # If some shards exist, only a file named like a shard can be this one's replacement.
        if any(map(files.has, listed)):
            others = [name for name in others if name.startswith(shard.partition("-")[0])]
        else:
            self._refuse_pickles()
        if others:
            raise self.stale_index(f"names {shard}, but the folder has {_abridged(others)} instead")
        self.refuse_stale_index()
        raise CheckpointError(f"{files.name} lacks the shard {shard}; download it")

    def refuse_stale_index(self) -> None:
        """Call it before blaming the weights for a tensor that was not found."""
        for name in sorted(set(_glob(self._files, "*.safetensors")) & set(self.shard_of.values())):
            with open_shard(self._files.folder / name) as shard:
                for key in shard.keys():  # noqa: SIM118 (a shard is not iterable)
                    if (listed := self.shard_of.get(key)) != name:
                        fault = f"puts {key} in {listed}" if listed else f"leaves out {key}"
                        raise self.stale_index(f"{fault}, which is in {name}")

    def stale_index(self, fault: str) -> CheckpointError:
        return CheckpointError(
            f"{self._entry} of {self._files.name} is stale: it {fault}; {_REMAKE_INDEX}"
        )

    def _is_shard(self, is_enough: Callable[[Collection[str]], bool]) -> bool:
        """Whether the single file is only a part of what the index describes.

        Saving over shards leaves a stale index, which puts that file's tensors elsewhere.
        """
        if (keys := self._files.remote_keys(SINGLE)) is None:
            with open_shard(self._find_entry(SINGLE)[1]) as shard:
                keys = shard.keys()
        if is_enough(keys):
            return False
        shard_of = self._read_index(INDEX)
        if not keys:  # it is out of reach
            return SINGLE in shard_of.values()
        return all(shard_of.get(key, SINGLE) == SINGLE for key in keys)

    def _find_entry(self, named: object) -> tuple[str, Path]:
        files = self._files
        candidates = (str(named),) if named else (SINGLE, INDEX)
        for name in candidates:
            if (path := self._fetch_inside(name, "config.json")) is not None:
                return name, path
        if not named:
            self._refuse_pickles()
        files.raise_if_unreachable(" or ".join(candidates))
        if named:
            raise CheckpointError(f"{files.name} lacks {named}, which its config.json names")
        # A variant, such as model.fp16.safetensors, is accepted if it is the only one.
        others = _glob(self._files, "*.safetensors.index*.json") or _glob(
            self._files, "*.safetensors"
        )
        if len(others) == 1:
            return others[0], files.folder / others[0]
        remedy = (
            f"nothing says which of {_abridged(others)} to read"
            if others
            else "download the weights"
        )
        raise CheckpointError(f"{files.name} has neither {SINGLE} nor {INDEX}; {remedy}")

    def _read_index(self, index: str) -> dict[str, str]:
        shard_of = (self._files.read_json(index) or {}).get("weight_map")
        if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
            raise CheckpointError(
                f"{index} of {self._files.name} has no weight_map; download it again"
            )
        return shard_of

    def _fetch_inside(self, name: str, named_by: str) -> Path | None:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(
                f"{named_by} of {self._files.name} points outside the checkpoint, at {name}; "
                "repair it"
            )
        return self._files.fetch(name)

    def _refuse_pickles(self) -> None:
        for pickled in _PICKLES:
            if self._files.has(pickled):
                raise CheckpointError(
                    f"{self._files.name} has only pickled weights ({pickled}), which are never "
                    "loaded; convert them to safetensors"
                )


def open_shard(path: Path) -> Any:
    refuse_lfs_pointer(path)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is cut off or damaged ({error}); delete it and download it again"
        ) from None


def has_weights(files: Folder) -> bool:
    """Whether a whole model lies here, in any format. Trainers save a config.json without one."""
    return files.has("config.json") and bool(
        any(map(files.has, (SINGLE, INDEX, *_PICKLES)))
        or _named_weights(files)
        or _glob(files, "*.safetensors")
    )


def _named_weights(files: Folder) -> object:
    return (files.read_json("config.json") or {}).get("transformers_weights")


def _glob(files: Folder, pattern: str) -> list[str]:
    """The names of matching files. Empty for the hub, whose cache may be incomplete."""
    paths = () if files.is_on_hub else files.folder.glob(pattern)
    return sorted(p.name for p in paths if not p.name.startswith((".", "adapter_")))


def _abridged(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
