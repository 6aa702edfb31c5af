"""A checkpoint's files, in a folder or on the hub. From the hub, only what is asked for comes."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ..errors import CheckpointError, first_line


class Folder:
    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.folder, self.name = folder, name or str(folder)

    def fetch(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the checkpoint has no such file."""
        path = self.folder / filename
        return path if path.is_file() else None

    def has(self, filename: str) -> bool:
        return self.fetch(filename) is not None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.fetch(filename)
        if path is None:
            return None
        refuse_lfs_pointer(path)
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise CheckpointError(
                f"{path} is not valid JSON ({error}); repair it or download it again"
            ) from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} does not hold a JSON object; download it again")
        return content


class HubRepository(Folder):
    """All files come from the commit that the first one came from."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision = name, revision
        config = self._download("config.json")
        if config is None:
            raise CheckpointError(
                f"{name} has no config.json on the hub; name a full transformers checkpoint "
                "(for an adapter, merge it into its base model first)"
            )
        super().__init__(config.parent, name)
        self._revision = config.parent.name

    def fetch(self, filename: str) -> Path | None:
        cached = huggingface_hub.try_to_load_from_cache(
            self.name, filename, revision=self._revision
        )
        if cached is not None:  # a path, or the cache's record that the file does not exist
            return Path(cached) if isinstance(cached, str) else None
        return None if huggingface_hub.is_offline_mode() else self._download(filename)

    def has(self, filename: str) -> bool:
        """Without downloading it."""
        if (self.folder / filename).is_file() or huggingface_hub.is_offline_mode():
            return (self.folder / filename).is_file()
        return huggingface_hub.file_exists(self.name, filename, revision=self._revision)

    def _download(self, filename: str) -> Path | None:
        try:
            return Path(
                huggingface_hub.hf_hub_download(self.name, filename, revision=self._revision)
            )
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except hub_errors.GatedRepoError:
            remedy = "accept its terms on the hub and run `hf auth login`"
        except hub_errors.RevisionNotFoundError:
            remedy = f"it has no revision {self._revision!r}, so name a branch, tag or commit"
        except hub_errors.RepositoryNotFoundError:
            remedy = "no such folder or repository exists, so check the name or run `hf auth login`"
        except Exception as error:  # the HTTP client, and so its errors, vary between releases
            cause = first_line(error.__cause__ or error)
            remedy = f"the hub refused or is unreachable ({cause}), so retry or pass a local folder"
            if huggingface_hub.is_offline_mode():
                remedy = "it is not in the cache, so unset HF_HUB_OFFLINE or pass a local folder"
        raise CheckpointError(f"cannot get {filename} of {self.name}: {remedy}")


def open_files(name: str | os.PathLike[str], revision: str | None) -> Folder:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise CheckpointError(f"{path} is a folder, which has no revisions; drop the revision")
        return Folder(path)
    if path.exists():
        raise CheckpointError(f"{path} is a file; pass the folder that holds config.json")
    if isinstance(name, str):
        try:
            huggingface_hub.utils.validate_repo_id(name)
        except hub_errors.HFValidationError:
            pass
        else:
            return HubRepository(name, revision)
    raise CheckpointError(f"{name} is not a folder; pass one with config.json, or a hub name")


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull` in its clone")
