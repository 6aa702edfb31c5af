"""What the encoder returns, and its safetensors file, which is either whole or absent."""

from __future__ import annotations

import io
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from .atomic_write import write_bytes
from .identity import Identity

FORMAT_VERSION = "1"
_RESERVED_KEYS = ("format_version", "model_type", "kind", "video_duration", "weights_fingerprint")
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

OutputFile = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO


class Origin(NamedTuple):
    """What a prompt needs to know about an item besides its grid. Unknown for raw patches."""

    kind: str | None = None  # "image" or "video"
    timestamps: Tensor | None = None  # float64 [sampled frames], in seconds after the first frame
    duration: float | None = None  # of the video, or of its window, in seconds
    tiles: tuple[int, int] | None = None  # a tiled picture's rows and columns; zeros if it is uncut


@dataclass(frozen=True, eq=False)
class EncoderOutput:
    """The result of encoding a list of images or videos (items).

    `embeddings` holds the tokens of all items, concatenated in the caller's order; `split()`
    separates them. `deepstack` holds the same tokens' features from intermediate blocks, in models
    such as Qwen3-VL. `grid_thw` gives each item's (frames, height, width) in patches; each tile of
    a picture is a frame.

    The tensors belong to the caller: no later call changes them.
    """

    embeddings: Tensor  # [tokens, width]
    deepstack: tuple[Tensor, ...]  # each [tokens, width]; empty where the model has none
    grid_thw: Tensor  # int64 [items, 3], on the host
    _: KW_ONLY
    model_type: str | None = None
    identity: Identity | None = None  # of the weights that made it
    origins: tuple[Origin, ...] = ()  # one for each item, or none at all

    @property
    def timestamps(self) -> Tensor | None:
        """Each sampled frame's time in seconds, video by video. None unless all items have them."""
        times = [origin.timestamps for origin in self.origins if origin.timestamps is not None]
        return torch.cat(times) if times and len(times) == len(self.origins) else None

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Return the result with `Tensor.to` applied to the embeddings and the deepstack.

        Grids and timestamps stay on the host. Raises ValueError if a value overflows the new dtype.
        """
        levels = [level.to(*args, **kwargs) for level in (self.embeddings, *self.deepstack)]
        for old, new in zip((self.embeddings, *self.deepstack), levels, strict=True):
            _check_conversion(old, new)
        return replace(self, embeddings=levels[0], deepstack=tuple(levels[1:]))

    def split(self) -> list[EncoderOutput]:
        """Return one result for each item. Each is a copy, and holds nothing of the others."""
        return [replace(item, **_copied_tensors(item)) for item in views_of(self)]

    def __getstate__(self) -> dict[str, Any]:
        # The levels are views of one tensor, which pickle would write whole for each of them.
        return vars(self) | _copied_tensors(self)


def _copied_tensors(output: EncoderOutput) -> dict[str, Any]:
    return {
        "embeddings": output.embeddings.clone(),
        "deepstack": tuple(level.clone() for level in output.deepstack),
        "grid_thw": output.grid_thw.clone(),
    }


def views_of(output: EncoderOutput) -> list[EncoderOutput]:
    """Cut a result into single items that share its memory."""
    patches = [0, *output.grid_thw.prod(1).cumsum(0).tolist()]
    items = len(patches) - 1
    # `dataclasses.replace` may have changed the items without updating `origins`.
    origins = output.origins if len(output.origins) == items else (Origin(),) * items
    views = []
    for start, end in pairwise(range(items + 1)):
        per_token = patches[-1] // len(output.embeddings)
        rows = slice(patches[start] // per_token, patches[end] // per_token)
        views.append(
            EncoderOutput(
                output.embeddings[rows],
                tuple(level[rows] for level in output.deepstack),
                output.grid_thw[start:end],
                model_type=output.model_type,
                identity=output.identity,
                origins=origins[start:end],
            )
        )
    return views


def _check_conversion(old: Tensor, new: Tensor) -> None:
    if new.dtype == old.dtype:
        return
    if not new.is_floating_point():
        raise ValueError(f"embeddings need a floating-point dtype, not {new.dtype}")
    # Trained towers give values too large for float16 and float8. This check waits for the device.
    limit = torch.finfo(new.dtype).max
    if limit < 1e38 and old.numel() and not old.is_meta:
        # torch has no reductions for float8, so widen first, in blocks to keep the copies small.
        wide = torch.float64 if old.dtype == torch.float64 else torch.float32
        blocks = (block.to(wide).nan_to_num(0, 0, 0) for block in old.detach().split(4096))
        largest = torch.stack([block.abs().max() for block in blocks]).max().item()
        if largest > limit:
            raise ValueError(f"a value of {largest:g} overflows {new.dtype}; use torch.bfloat16")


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


def load_output(path: OutputFile) -> StoredOutput:
    """Read a result of `encode` or `save_output`, onto the CPU and in its stored dtype.

    It takes a path, a binary file object, or the bytes of a shard's `result` cell.
    """
    with _opened(path) as (name, file):
        metadata = _header(name, file).get("__metadata__") or {}
        version = metadata.get("format_version")
        if version is None:
            raise ValueError(f"{name} is not an output of mm-encoder-graphs: no format_version")
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{name} has format version {version}, but this release reads version "
                f"{FORMAT_VERSION}; upgrade mm-encoder-graphs"
            )
        file.seek(0)
        try:
            tensors = load(file.read())
        except SafetensorError as error:
            raise ValueError(f"{name} is damaged ({error})") from None
    if missing := {"embeddings", "grid_thw"} - tensors.keys():
        raise ValueError(f"{name} has no {' or '.join(sorted(missing))}; encode its input again")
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


def read_metadata(path: OutputFile) -> dict[str, str]:
    """Read only the header. Raises ValueError if the file's size does not match it."""
    with _opened(path) as (name, file):
        return _header(name, file).get("__metadata__") or {}


def copy_with_metadata(old: BinaryIO, new: BinaryIO, metadata: Mapping[str, str]) -> None:
    """Tensor offsets count from the end of the header, so the data is copied as it is."""
    text = json.dumps(_header("the result", old) | {"__metadata__": metadata}).encode()
    text += b" " * (-len(text) % 8)
    new.write(len(text).to_bytes(8, "little") + text)
    shutil.copyfileobj(old, new, 1 << 24)


def _header(name: str, file: BinaryIO) -> dict[str, Any]:
    """safetensors gives a header's metadata only for a local path. The file is left at the data."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length < min(size, _MAX_HEADER_BYTES):
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            header = json.loads(file.read(length))
            ends = (value["data_offsets"][1] for k, value in header.items() if k != "__metadata__")
            if 8 + length + max(ends, default=0) == size:
                return header
    raise ValueError(f"{name} is cut short or is not safetensors")


@contextmanager
def _opened(source: Any) -> Iterator[tuple[str, BinaryIO]]:
    """Yields a name for messages, and a file that can seek."""
    source = source.as_py() if hasattr(source, "as_py") else source  # a cell of an Arrow table
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            yield os.fspath(source), file
    elif isinstance(source, bytes | bytearray | memoryview):
        yield "the data", io.BytesIO(source)
    elif hasattr(source, "seekable") and not isinstance(source, io.TextIOBase):
        yield "the file", source if source.seekable() else io.BytesIO(source.read())
    else:
        hint = "; a row that failed has a reason in `error` instead" if source is None else ""
        raise ValueError(
            f"expected a path, bytes or a binary file object, not {type(source).__name__}{hint}"
        )
