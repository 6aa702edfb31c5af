"""A checkpoint's files. One on the hub is read like a local one, from its folder in the cache."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from .hub import HubRepository, NotCached

CONFIG = "config.json"
LORA_CONFIG = "adapter_config.json"
PIPELINE_INDEX = "model_index.json"  # diffusers' list of a pipeline's components


def open_files(
    name: str | os.PathLike[str],
    revision: str | None,
    subfolder: str | None = None,
    *,
    as_recorded: bool = False,
    download: bool = True,
) -> Folder:
    """With `as_recorded`, another library noted name and revision, and a folder may have both."""
    path, parts = Path(name).expanduser(), subfolder_parts(subfolder)
    if path.is_dir():
        if revision is not None and not as_recorded:
            raise CheckpointError(f"{path} is a folder, which has no revisions; drop the revision")
        # Do not use `resolve`: a pipeline's component may be a link to a model stored elsewhere.
        enclosing = Path(os.path.abspath(path)).parent
        is_component = os.path.isfile(enclosing / PIPELINE_INDEX)
        files = Folder(path, parent=Folder(enclosing) if is_component else None)
    elif path.exists():
        raise CheckpointError(f"{path} is a file; pass the folder that holds config.json")
    elif isinstance(name, str) and _is_hub_name(name):
        configs = ["/".join((*parts, each)) for each in (CONFIG, LORA_CONFIG, PIPELINE_INDEX)]
        hub = HubRepository(name, revision, configs, download)
        files = Folder(hub.folder, name, hub=hub)
    else:
        raise CheckpointError(f"{name} is not a folder; pass one with config.json, or a hub name")
    for part in parts:
        if not (files.hub or (files.folder / part).is_dir()):
            raise CheckpointError(f"{files.name} has no subfolder {part!r}; check its name")
        files = Subfolder(files, part)
    return files


class Folder:
    """A checkpoint folder. `parent` is the enclosing one, if that is part of the checkpoint too."""

    def __init__(
        self,
        folder: Path,
        name: str | None = None,
        parent: Folder | None = None,
        hub: HubRepository | None = None,
    ) -> None:
        self.folder, self.parent, self.hub = folder, parent, hub
        self.name = name or str(folder)

    def has(self, filename: str) -> bool:
        """Whether the checkpoint has the file. It is not downloaded."""
        if self.hub and self.hub.listing:
            return self.folder / filename in self.hub.listing
        return self.fetch(filename) is not None

    def fetch(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the checkpoint has no such file."""
        path = self.folder / filename
        if self.hub:
            self.hub.download(path)
        try:
            if path.is_file():
                path.open("rb").close()
                return path
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read ({error.strerror}); repair it") from None
        for link in (path, path.parent):
            if link.is_symlink() and not link.exists():
                raise CheckpointError(f"{link} is a link to nothing; restore what it points to")
        return None

    def raise_if_unreachable(self, filename: str) -> None:
        """Call it before concluding that the checkpoint lacks a file that was not found."""
        if self.hub and not self.hub.listing:
            raise NotCached(f"cannot get {filename} of {self.name}: {self.hub.outage}")

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.fetch(filename)) is None:
            return None
        _refuse_lfs_pointer(path)
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise CheckpointError(
                f"{path} is not valid JSON ({error}); repair it or download it again"
            ) from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} does not hold a JSON object; download it again")
        return content


class Subfolder(Folder):
    def __init__(self, parent: Folder, name: str) -> None:
        super().__init__(parent.folder / name, f"{parent.name}/{name}", parent, parent.hub)


def open_safetensors(path: Path) -> Any:
    _refuse_lfs_pointer(path)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is cut off or damaged ({error}); delete it and download it again"
        ) from None


def subfolder_parts(subfolder: str | os.PathLike[str] | None) -> tuple[str, ...]:
    if not isinstance(subfolder, str | os.PathLike | None):
        raise CheckpointError(f"subfolder must be a string, not {type(subfolder).__name__}")
    path = Path(subfolder or "")
    if path.anchor or ".." in path.parts:
        raise CheckpointError(
            f"the subfolder {str(path)!r} lies outside the checkpoint; "
            "give a path within it, such as text_encoder"
        )
    return path.parts


def _is_hub_name(name: str) -> bool:
    with suppress(HFValidationError):
        validate_repo_id(name)
        return True
    return False


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull` in its clone")
