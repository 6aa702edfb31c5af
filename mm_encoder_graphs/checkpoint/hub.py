"""A repository on the hub. huggingface_hub resolves the revision, downloads and keeps the cache."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
)
from tqdm import tqdm

from ..errors import CheckpointError, first_line

logger = logging.getLogger(__name__)
_NO_PROGRESS_BAR: Any = partial(tqdm, disable=True)


class NotCached(CheckpointError):
    """The hub is out of reach, and the cache lacks a file that exists or may exist there."""


class HubRepository:
    """One commit of a repository. `folder` is its place in the cache, which is filled on demand.

    Only `listing` says which files exist, since a mirror may answer for an absent file just as it
    does for a refused one. It is empty if the hub is out of reach and the cache has no copy of it.
    """

    def __init__(self, name: str, revision: str | None, configs: list[str], download: bool) -> None:
        """`configs` are the files by which a checkpoint is known, with config.json first."""
        self.name = name
        self.outage = ""  # advice for the user, if only the cache can be read
        self.listing: set[Path] = set()
        snapshot = partial(snapshot_download, name, revision=revision, tqdm_class=_NO_PROGRESS_BAR)
        try:
            if not download:
                raise errors.OfflineModeIsEnabled
            # `snapshot_download` would wait for ever on a silent hub, and not say why it failed.
            info = HfApi().model_info(
                name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
            self.folder = Path(snapshot(allow_patterns=configs))
            self.listing = {self.folder / file.rfilename for file in info.siblings or ()}
        except Exception as error:  # the HTTP client, and so its errors, vary between releases
            self.outage = _advice(error, revision)
            try:
                self.folder = Path(snapshot(allow_patterns=[], local_files_only=True))
            except errors.LocalEntryNotFoundError:
                raise NotCached(f"cannot get {configs[0]} of {name}: {self.outage}") from None
            with suppress(errors.CachedRepoTreeNotFoundError):  # transformers caches no listing
                self.listing = self._cached_listing()
            if not isinstance(error, errors.OfflineModeIsEnabled):
                logger.warning("using only the cached files of %s (%s)", name, first_line(error))
        if self.listing and not any(self.folder / config in self.listing for config in configs):
            raise CheckpointError(
                f"{name} has no {configs[0]} on the hub; name a transformers checkpoint or a peft "
                "adapter, and its subfolder if it has one"
            )

    @property
    def commit(self) -> str:
        return self.folder.name

    def download(self, path: Path) -> None:
        """Put the file at `path` into the cache, if the commit has one."""
        if path not in self.listing or path.exists():
            return
        filename = path.relative_to(self.folder).as_posix()
        if self.outage:
            raise NotCached(f"cannot get {filename} of {self.name}: {self.outage}")
        try:
            hf_hub_download(self.name, filename, revision=self.commit)
        except Exception as error:
            advice = _advice(error, self.commit)
            raise CheckpointError(f"cannot get {filename} of {self.name}: {advice}") from None

    def keys_in(self, path: Path) -> set[str] | None:
        """A safetensors file's keys, without downloading it. None if the hub does not give them."""
        filename = path.relative_to(self.folder).as_posix()
        with suppress(Exception):
            read_header = HfApi().parse_safetensors_file_metadata
            return set(read_header(self.name, filename, revision=self.commit).tensors)
        return None

    def _cached_listing(self) -> set[Path]:
        files = get_cached_repo_tree(self.name, revision=self.commit)
        return {self.folder / file.path for file in files}


def _advice(error: BaseException, revision: str | None) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    match error:
        case errors.OfflineModeIsEnabled():
            return "the cache has no copy, so unset HF_HUB_OFFLINE or pass a local folder"
        case errors.GatedRepoError():
            return "accept its terms on the hub and run `hf auth login`"
        case errors.RevisionNotFoundError():
            return f"it has no revision {revision!r}, so name a branch, tag or commit"
        case errors.RepositoryNotFoundError():
            return "no such folder or repository exists, so check the name or run `hf auth login`"
        # Mirrors leave out the header that tells the cases above apart.
        case errors.HfHubHTTPError() if error.response.status_code == 404:
            return f"the hub does not have it at {revision or 'main'!r}, so check name and revision"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return "the hub refuses access, so check the name, your token and any mirror's rules"
    cause = first_line(error)
    return f"the hub is unreachable or a transfer failed ({cause}), so retry or pass a local folder"
