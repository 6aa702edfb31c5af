"""The output files: one safetensors file for each input, which is either whole or absent."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from .atomic_write import write_bytes
from .identity import Identity
from .output import EncoderOutput, Origin

FORMAT_VERSION = "1"
_RESERVED_KEYS = ("format_version", "model_type", "kind", "video_duration", "weights_fingerprint")


@dataclass(frozen=True, eq=False)
class StoredOutput(EncoderOutput):
    """A result that was read from a file."""

    metadata: Mapping[str, str]


def save_output(
    path: str | os.PathLike[str] | BinaryIO,
    output: EncoderOutput,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a result for `load_output`: to a path atomically, or to a binary file object.

    `metadata` adds the caller's own strings.
    """
    if not isinstance(output, EncoderOutput):
        raise ValueError(
            f"expected a path and then an encoder's result, not {type(output).__name__}"
        )
    ours = _metadata_of(output) | {"format_version": FORMAT_VERSION}
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise ValueError(f"metadata holds strings only, and {key!r} is {value!r:.80}")
        if key in _RESERVED_KEYS and value != ours.get(key):
            raise ValueError(f"the metadata key {key!r} describes the result; use another name")
    if not isinstance(path, str | os.PathLike):
        path.write(serialized(output, metadata))
        return
    if os.path.exists(path) and not os.path.isfile(path):  # renaming would replace a device file
        raise ValueError(f"{path} is not a regular file; name a file to write")
    try:
        write_bytes(path, serialized(output, metadata))
    except OSError as error:  # report the caller's path, not the temporary file's
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def serialized(output: EncoderOutput, metadata: Mapping[str, str] | None = None) -> bytes:
    """A result's file, without `save_output`'s checks, so the batch job can set reserved keys."""
    if len(output.origins) > 1 and any(o.timestamps is not None for o in output.origins):
        raise ValueError("a file holds one video's timestamps; save each result of split()")
    tensors = {"embeddings": output.embeddings, "grid_thw": output.grid_thw}
    if output.deepstack:
        tensors["deepstack"] = torch.stack(output.deepstack)
    if (timestamps := output.timestamps) is not None:
        tensors["timestamps"] = timestamps.double()
    layouts = [origin.tiles for origin in output.origins]
    if layouts and None not in layouts and len(layouts) == len(output.grid_thw):
        tensors["tiles"] = torch.tensor(layouts, device="cpu")
    return save(
        {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()},
        {**_metadata_of(output), **(metadata or {}), "format_version": FORMAT_VERSION},
    )


def _metadata_of(output: EncoderOutput) -> dict[str, str]:
    kinds = {origin.kind for origin in output.origins}
    known = {
        "model_type": output.model_type,
        "kind": kinds.pop() if len(kinds) == 1 else None,
        "video_duration": output.origins[0].duration if output.origins else None,
    }
    if identity := output.identity:
        known["model"] = identity.name.encode(errors="replace").decode() or None
        known["weights_fingerprint"] = json.dumps({"dtype": identity.dtype, **identity.digests})
    return {key: str(value) for key, value in known.items() if value is not None}


def load_output(path: str | os.PathLike[str]) -> StoredOutput:
    """Read a file written by `encode` or `save_output`, onto the CPU and in its stored dtype."""
    with _opened(path) as file:
        metadata = file.metadata() or {}
        version = metadata.get("format_version")
        if version is None:
            raise ValueError(f"{path} is not an output of mm-encoder-graphs: no format_version")
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this release reads version "
                f"{FORMAT_VERSION}; upgrade mm-encoder-graphs"
            )
        # The tensors are cloned, since a mapped file stays open while any of its tensors lives.
        names = file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}
    if missing := {"embeddings", "grid_thw"} - tensors.keys():
        raise ValueError(f"{path} has no {' or '.join(sorted(missing))}; encode its input again")
    timestamps, duration = tensors.get("timestamps"), metadata.get("video_duration")
    kind = metadata.get("kind") if timestamps is None else "video"
    origin = Origin(kind, timestamps, None if duration is None else float(duration))
    origins = [origin] * len(tensors["grid_thw"])
    if "tiles" in tensors:
        origins = [origin._replace(tiles=tuple(layout)) for layout in tensors["tiles"].tolist()]
    return StoredOutput(
        tensors["embeddings"],
        tuple(tensors.get("deepstack", ())),
        tensors["grid_thw"],
        metadata,
        model_type=metadata.get("model_type"),
        identity=_stored_identity(metadata),
        origins=tuple(origins),
    )


def _stored_identity(metadata: Mapping[str, str]) -> Identity | None:
    # Except for the fingerprint, these keys may hold a `save_output` caller's own strings.
    with suppress(KeyError, TypeError, ValueError):
        if "weights_fingerprint" in metadata:
            digests = json.loads(metadata["weights_fingerprint"])
            return Identity(metadata.get("model", ""), digests.pop("dtype"), digests)
        dtype = json.loads(metadata["settings"])["dtype"]
        return Identity(metadata["model"], dtype, {"sha256": metadata["model_sha256"]})
    return None


def read_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """Read only the header. Raises ValueError if the file's size does not match it."""
    with _opened(path) as file:
        return file.metadata() or {}


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    # Python opens the file first: unlike safetensors' errors, its errors name the file and cause.
    with open(path, "rb") as handle:
        name = os.fspath(path)
        if name != name.encode(errors="replace").decode():
            name = f"/dev/fd/{handle.fileno()}"  # safetensors opens UTF-8 paths only
        try:
            with safe_open(name, "pt") as file:
                yield file
        except SafetensorError as error:
            raise ValueError(f"{path} is cut short or is not safetensors ({error})") from None
