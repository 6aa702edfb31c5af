"""A checkpoint's files, in a folder or on the hub. Hub files are downloaded only on demand."""

from __future__ import annotations

import json
import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
)
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm, validate_repo_id

from ..errors import CheckpointError, first_line

logger = logging.getLogger(__name__)

PIPELINE_INDEX = "model_index.json"  # diffusers' list of a pipeline's components
LORA_CONFIG = "adapter_config.json"


class NotCached(CheckpointError):
    """The hub is out of reach, and the cache lacks a file that exists or may exist there."""


class Folder:
    """A checkpoint folder. `parent` is the enclosing one, if that is part of the checkpoint too."""

    is_on_hub = False
    # Advice for the user, if files that seem absent may only be out of reach.
    outage: str | None = None

    def __init__(self, folder: Path, name: str | None = None, parent: Folder | None = None) -> None:
        self.folder = folder
        self.name = name or str(folder)
        self.parent = parent

    def fetch(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the checkpoint has no such file."""
        path = self.folder / filename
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

    def remote_keys(self, filename: str) -> set[str] | None:
        """The keys of a safetensors file that is not on this machine, without downloading it."""
        return None

    def has(self, filename: str) -> bool:
        return self.fetch(filename) is not None

    def raise_if_unreachable(self, filename: str) -> None:
        """Call it before blaming the checkpoint for a file that was not found."""
        if self.outage:
            raise NotCached(f"cannot get {filename} of {self.name}: {self.outage}")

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
        self.is_on_hub, self.outage = parent.is_on_hub, parent.outage

    def fetch(self, filename: str) -> Path | None:
        return self._outer.fetch(self._prefix + filename)

    def has(self, filename: str) -> bool:
        return self._outer.has(self._prefix + filename)

    def remote_keys(self, filename: str) -> set[str] | None:
        return self._outer.remote_keys(self._prefix + filename)


class HubRepository(Folder):
    """One commit of a repository. `folder` is its snapshot in the cache, named after the commit.

    Only the commit's listing says which files exist, since a mirror may answer for an absent file
    just as it does for a refused one. In an outage the cache's copy of the listing is used, and
    without one the snapshot is read like any other folder.
    """

    is_on_hub = True

    def __init__(
        self, name: str, revision: str | None, config: PurePosixPath, download: bool
    ) -> None:
        """`config` is the path of the model's config.json in the repository."""
        self.name, self._offline = name, ""
        try:
            if not download:
                raise hub_errors.OfflineModeIsEnabled
            info = HfApi().model_info(
                name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        except Exception as error:  # the HTTP client, and so its errors, vary between releases
            self._offline = _advice(error, revision)
            super().__init__(self._cached_snapshot(revision, config), name)
            self._listing = self._cached_listing()
            self.outage = None if self._listing else self._offline
            if not isinstance(error, hub_errors.OfflineModeIsEnabled):
                logger.warning("using only the cached files of %s (%s)", name, first_line(error))
            return
        self._listing = {PurePosixPath(file.rfilename) for file in info.siblings or ()}
        entries = map(config.with_name, (config.name, LORA_CONFIG, PIPELINE_INDEX))
        if (entry := next((each for each in entries if each in self._listing), None)) is None:
            raise CheckpointError(
                f"{name} has no {config} on the hub; name a transformers checkpoint or a peft "
                "adapter, and its subfolder if it has one"
            )
        # A download by branch or tag makes the cache record its commit, which offline loads need.
        snapshot = self._download(str(entry), revision).parents[len(entry.parts) - 1]
        super().__init__(snapshot.with_name(str(info.sha)), name)  # the branch may have moved since
        if not self._cached_listing():
            with suppress(Exception):  # this caches the listing alone, which a mirror may not serve
                silent: Any = partial(tqdm, disable=True)
                snapshot_download(name, revision=info.sha, allow_patterns=[], tqdm_class=silent)

    def has(self, filename: str) -> bool:
        return PurePosixPath(filename) in self._listing if self._listing else super().has(filename)

    def fetch(self, filename: str) -> Path | None:
        if not self._offline:
            return self._download(filename, self.folder.name) if self.has(filename) else None
        if (path := super().fetch(filename)) is None and PurePosixPath(filename) in self._listing:
            raise NotCached(f"cannot get {filename} of {self.name}: {self._offline}")
        return path

    def remote_keys(self, filename: str) -> set[str] | None:
        if (self.folder / filename).exists():
            return None
        if self._offline:
            return set()
        with suppress(Exception):  # the download then says what is wrong
            read = HfApi().parse_safetensors_file_metadata
            return set(read(self.name, filename, revision=self.folder.name).tensors)
        return None

    def _cached_listing(self) -> set[PurePosixPath]:
        with suppress(hub_errors.CachedRepoTreeNotFoundError):
            files = get_cached_repo_tree(self.name, revision=self.folder.name)
            return {PurePosixPath(file.path) for file in files}
        return set()

    def _download(self, filename: str, revision: str | None) -> Path:
        try:
            return Path(hf_hub_download(self.name, filename, revision=revision))
        except Exception as error:
            advice = _advice(error, revision)
        raise CheckpointError(f"cannot get {filename} of {self.name}: {advice}")

    def _cached_snapshot(self, revision: str | None, config: PurePosixPath) -> Path:
        with suppress(hub_errors.LocalEntryNotFoundError):
            # With no file asked for, a snapshot that lacks the language model is accepted.
            return Path(
                snapshot_download(
                    self.name, revision=revision, allow_patterns=[], local_files_only=True
                )
            )
        raise CheckpointError(f"cannot get {config} of {self.name}: {self._offline}")


def _advice(error: BaseException, revision: str | None) -> str:
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    match error:
        case hub_errors.OfflineModeIsEnabled():
            return "the cache has no copy, so unset HF_HUB_OFFLINE or pass a local folder"
        case hub_errors.GatedRepoError():
            return "accept its terms on the hub and run `hf auth login`"
        case hub_errors.RevisionNotFoundError():
            return f"it has no revision {revision!r}, so name a branch, tag or commit"
        case hub_errors.RepositoryNotFoundError():
            return "no such folder or repository exists, so check the name or run `hf auth login`"
        # Mirrors leave out the header that tells the cases above apart.
        case hub_errors.HfHubHTTPError() if error.response.status_code == 404:
            return f"the hub does not have it at {revision or 'main'!r}, so check name and revision"
        case hub_errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return "the hub refuses access, so check the name, your token and any mirror's rules"
    cause = first_line(error)
    return f"the hub is unreachable or a transfer failed ({cause}), so retry or pass a local folder"


def open_files(
    name: str | os.PathLike[str],
    revision: str | None,
    subfolder: str | None = None,
    *,
    as_recorded: bool = False,
    download: bool = True,
) -> Folder:
    """With `as_recorded`, another library noted name and revision, and a folder may have both."""
    parts = subfolder_parts(subfolder)
    if as_recorded and os.path.isdir(os.path.expanduser(name)):
        revision = None
    files = _open_root(name, revision, PurePosixPath(*parts, "config.json"), download)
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


def _open_root(
    name: str | os.PathLike[str], revision: str | None, config: PurePosixPath, download: bool
) -> Folder:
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
        with suppress(hub_errors.HFValidationError):
            validate_repo_id(name)
            return HubRepository(name, revision, config, download)
    raise CheckpointError(f"{name} is not a folder; pass one with config.json, or a hub name")


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull` in its clone")
