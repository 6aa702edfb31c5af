"""A checkpoint's files, in a folder or on the hub. Hub files are downloaded only on demand."""

from __future__ import annotations

import json
import logging
import os
import time
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ..errors import CheckpointError, first_line

logger = logging.getLogger(__name__)

BUSY_HUB_WAITS = (1, 2, 4)  # seconds
PIPELINE_INDEX = "model_index.json"  # diffusers' list of a pipeline's components


class Folder:
    """A checkpoint folder. `parent` is the enclosing one, if that is part of the checkpoint too."""

    def __init__(self, folder: Path, name: str | None = None, parent: Folder | None = None) -> None:
        self.folder = folder
        self.name = name or str(folder)
        self.parent = parent

    @property
    def is_on_hub(self) -> bool:
        return False

    @property
    def outage(self) -> str | None:
        """Advice for the user if files that seem absent may only be unreachable, or else None."""
        return None

    def fetch(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the checkpoint has no such file."""
        path = self.folder / filename
        return path if path.is_file() else None

    def has(self, filename: str) -> bool:
        return self.fetch(filename) is not None

    def raise_if_unreachable(self, filename: str) -> None:
        """Call it before blaming the checkpoint for a file that was not found."""
        if self.outage:
            raise CheckpointError(f"cannot get {filename} of {self.name}: {self.outage}")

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


class Subfolder(Folder):
    def __init__(self, parent: Folder, name: str) -> None:
        super().__init__(parent.folder / name, f"{parent.name}/{name}", parent)
        self._outer, self._prefix = parent, f"{name}/"

    @property
    def is_on_hub(self) -> bool:
        return self._outer.is_on_hub

    @property
    def outage(self) -> str | None:
        return self._outer.outage

    def fetch(self, filename: str) -> Path | None:
        return self._outer.fetch(self._prefix + filename)

    def has(self, filename: str) -> bool:
        return self._outer.has(self._prefix + filename)


class HubRepository(Folder):
    """A repository on the hub. The first download pins the commit for all later files."""

    def __init__(self, name: str, revision: str | None, config: PurePosixPath) -> None:
        """`config` is the path of the model's config.json in the repository."""
        self.name, self._revision = name, revision
        self._first_filename, path = self._download_first(config)
        super().__init__(path.parents[self._first_filename.count("/")], name)
        self._revision = self.folder.name

    @property
    def is_on_hub(self) -> bool:
        return True

    @cached_property
    def outage(self) -> str | None:
        if huggingface_hub.is_offline_mode():
            return self._remedy(None)
        # A cache with weights may be complete, but `hf download` leaves no record of the files that
        # do not exist. Test the hub here, since asking an unreachable hub for each of them would
        # mean half a minute of retries.
        if not any(self.folder.rglob("*.safetensors")):
            return None
        error = self._request_error(self._first_filename)
        for seconds in BUSY_HUB_WAITS:
            status = getattr(getattr(error, "response", None), "status_code", 0)
            if status == 429 or status >= 500:
                time.sleep(seconds)
                error = self._request_error(self._first_filename)
        if error is None:
            return None
        logger.warning(
            "cannot ask the hub about %s (%s); files that are not in the cache, preprocessor "
            "settings among them, are taken not to exist",
            self.name,
            first_line(error),
        )
        return self._remedy(error)

    def fetch(self, filename: str) -> Path | None:
        cached = huggingface_hub.try_to_load_from_cache(
            self.name, filename, revision=self._revision
        )
        if cached is not None:  # a path, or the cache's record that the file does not exist
            return Path(cached) if isinstance(cached, str) else None
        return None if self.outage else self._download(filename)

    def has(self, filename: str) -> bool:
        """Whether the file exists, without downloading it."""
        if (self.folder / filename).is_file() or self.outage:
            return (self.folder / filename).is_file()
        return self._request_error(filename) is None

    def _request_error(self, filename: str) -> Exception | None:
        """The error of one request for the file's metadata, or None. The request is not retried."""
        url = huggingface_hub.hf_hub_url(self.name, filename, revision=self._revision)
        try:
            huggingface_hub.get_hf_file_metadata(url)
        except Exception as error:
            return error
        return None

    def _download_first(self, config: PurePosixPath) -> tuple[str, Path]:
        index = str(config.with_name(PIPELINE_INDEX))
        # Try a cached pipeline index first: a pipeline has no config.json, and an unreachable hub
        # could not tell us so.
        cached = huggingface_hub.try_to_load_from_cache(self.name, index, revision=self._revision)
        for filename in (index, str(config)) if isinstance(cached, str) else (str(config), index):
            if (path := self._download(filename)) is not None:
                return filename, path
        raise CheckpointError(
            f"{self.name} has no {config} on the hub; name a full transformers checkpoint and its "
            "subfolder, if any (for an adapter, merge it into its base model first)"
        )

    def _download(self, filename: str) -> Path | None:
        try:
            return Path(
                huggingface_hub.hf_hub_download(self.name, filename, revision=self._revision)
            )
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the HTTP client, and so its errors, vary between releases
            remedy = self._remedy(error)
        raise CheckpointError(f"cannot get {filename} of {self.name}: {remedy}")

    def _remedy(self, error: Exception | None) -> str:
        if error is None or huggingface_hub.is_offline_mode():
            return "it is not in the cache, so unset HF_HUB_OFFLINE or pass a local folder"
        if isinstance(error, hub_errors.GatedRepoError):
            return "accept its terms on the hub and run `hf auth login`"
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return f"it has no revision {self._revision!r}, so name a branch, tag or commit"
        if isinstance(error, hub_errors.RepositoryNotFoundError):
            return "no such folder or repository exists, so check the name or run `hf auth login`"
        cause = first_line(error.__cause__ or error)
        return f"the hub refused or is unreachable ({cause}), so retry or pass a local folder"


def open_files(
    name: str | os.PathLike[str], revision: str | None, subfolder: str | None = None
) -> Folder:
    parts = subfolder_parts(subfolder)
    files = _open_root(name, revision, PurePosixPath(*parts, "config.json"))
    for part in parts:
        if not (files.is_on_hub or (files.folder / part).is_dir()):
            raise CheckpointError(f"{files.name} has no subfolder {part!r}; check its name")
        files = Subfolder(files, part)
    return files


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


def _open_root(name: str | os.PathLike[str], revision: str | None, config: PurePosixPath) -> Folder:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise CheckpointError(f"{path} is a folder, which has no revisions; drop the revision")
        # Do not use `resolve`: a pipeline's component may be a link to a model stored elsewhere.
        enclosing = Folder(Path(os.path.abspath(path)).parent)
        is_component = os.path.isfile(enclosing.folder / PIPELINE_INDEX)
        return Folder(path, parent=enclosing if is_component else None)
    if path.exists():
        raise CheckpointError(f"{path} is a file; pass the folder that holds config.json")
    if isinstance(name, str):
        try:
            huggingface_hub.utils.validate_repo_id(name)
        except hub_errors.HFValidationError:
            pass
        else:
            return HubRepository(name, revision, config)
    raise CheckpointError(f"{name} is not a folder; pass one with config.json, or a hub name")


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull` in its clone")
