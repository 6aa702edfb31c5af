"""What a result was made from: a model, its settings and an input file.

A result's metadata records them, and it is reused only while all of them are unchanged.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import time
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from .. import __version__
from ..encoder import VisionEncoder
from ..identity import model_sha256
from ..media.sampling import Sampling
from ..output import FORMAT_VERSION
from .names import as_path, as_text, is_utf8

_RESIZING = ("do_resize", "resample", "cap_pixels_per_frame", "max_video_tokens")
_TILING = ("do_image_splitting", "max_image_size", "do_center_crop", "crop_size")
_SAMPLING = ("do_sample_frames", "fps", "num_frames", "min_frames", "max_frames")
# Raised whenever the same file and settings come to give other pixels.
_RULES = {"image": {"image_rules": "2"}, "video": {"video_rules": "3"}}

IN_MEMORY_BYTES = 32 << 20
# The resolution of file times: the kernel's timer tick, or up to two seconds on file systems that
# store whole seconds.
_TICK, _COARSE_TICK = 0.02, 2.0


class Provenance:
    """The model and settings, but not device, kernels or budgets, which only change rounding."""

    def __init__(self, encoder: VisionEncoder, model: str, sampling: Sampling) -> None:
        geometry = encoder.adapter.spec.identity()
        self._shared = {
            "model": model.encode(errors="replace").decode(),
            "model_type": encoder.adapter.model_type,
            # A name is not enough, since training may rewrite a folder.
            "model_sha256": model_sha256(geometry, encoder.engine.weights, encoder.dtype),
            "library_version": __version__,
        }
        kinds = filter(encoder.preprocessor.supports, ("image", "video"))
        self._settings = {kind: _settings(encoder, kind, sampling) for kind in kinds}

    def metadata(self, kind: str) -> dict[str, str]:
        return self._shared | _RULES[kind] | {"kind": kind, "settings": self._settings[kind]}

    def difference(self, stored: dict[str, str]) -> str | None:
        """How the model and settings of a result with this metadata differ from ours, if at all."""
        if stored.get("format_version") != FORMAT_VERSION:
            return f"format version {stored.get('format_version')}"
        if "source_sha256" not in stored:
            return "another program, which used save_output"
        theirs = _flattened(stored.get("settings", "{}"))
        ours = _flattened(self._settings.get(stored.get("kind", ""), "{}"))
        # The digest is of the weights in their dtype, so it says nothing once that differs.
        keys = ["model_type", *(["model_sha256"] * (theirs.get("dtype") == ours.get("dtype")))]
        if any(stored.get(key) != self._shared[key] for key in keys):
            return f"another model: {_model(stored)}, not {_model(self._shared)}"
        changes = [
            f"{name} {theirs.get(name, 'unset')}, not {ours.get(name, 'unset')}"
            for name in sorted(theirs.keys() | ours.keys())
            if theirs.get(name) != ours.get(name)
        ]
        return f"other settings: {'; '.join(changes)}" if changes else None


def has_current_rules(stored: dict[str, str]) -> bool:
    return any(rules.items() <= stored.items() for rules in _RULES.values())


def _model(metadata: dict[str, str]) -> str:
    return f"{metadata.get('model')} (weights {metadata.get('model_sha256', '')[:8]})"


def _flattened(settings: str) -> dict[str, Any]:
    values = json.loads(settings)
    values |= {f"the processor's {k}": v for k, v in values.pop("processor", {}).items()}
    return {name: value for name, value in values.items() if value is not None}


def _settings(encoder: VisionEncoder, kind: str, sampling: Sampling) -> str:
    preprocessor = encoder.preprocessor
    is_video = kind == "video"
    processor = preprocessor.processor(kind)
    names = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", *_RESIZING)
    checkpoint = {
        name: getattr(processor, name, None) for name in names + (_SAMPLING if is_video else ())
    }
    checkpoint["size"] = processor.size.shortest_edge, processor.size.longest_edge
    if encoder.adapter.spec.tile:
        described = processor.to_dict()
        checkpoint |= {name: described.get(name) for name in ("size", *_TILING)}
    settings: dict[str, Any] = {
        "dtype": str(encoder.dtype).removeprefix("torch."),
        "min_pixels": preprocessor.min_pixels,
        "max_pixels": preprocessor.max_pixels,
        "processor": {name: value for name, value in checkpoint.items() if value is not None},
    }
    return json.dumps(settings | (asdict(sampling) if is_video else {}), sort_keys=True)


class InputFile:
    """An open input, and what a result records of it: its path, its stamp and its hash."""

    def __init__(self, path: str, file: io.BufferedReader) -> None:
        self.path, self.file = path, file
        # Taken before anything is read, so that a later change always shows.
        self._stat = os.fstat(file.fileno())

    @cached_property
    def content(self) -> bytes | None:
        """The bytes of a small file, or None. Hashing and decoding thus see the same version."""
        # Wait until the tick of the last write is over: another write in that tick would not change
        # the stamp.
        tick = _TICK if self._stat.st_ctime_ns % 10**9 else _COARSE_TICK
        if abs(age := time.time() - self._stat.st_ctime) < tick:
            time.sleep(tick - age)
        if self._stat.st_size > IN_MEMORY_BYTES:
            return None
        with self._from_start() as file:
            return file.read(self._stat.st_size)

    @cached_property
    def sha256(self) -> str:
        if self.content is not None:
            return hashlib.sha256(self.content).hexdigest()
        with self._from_start() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def metadata(self) -> dict[str, str]:
        text = as_text(self.path)
        return {
            "source": text if is_utf8(text) else Path(self.path).as_uri(),
            "source_stamp": _stamp(self._stat),
            "source_sha256": self.sha256,
        }

    def has_changed(self) -> bool:
        return _stamp(os.fstat(self.file.fileno())) != _stamp(self._stat)

    def is_untouched_source_of(self, stored: dict[str, str]) -> bool:
        """Whether this is the result's source file, unchanged, judged without reading it.

        The path is compared too, because files on two disks can have the same stamp.
        """
        has_stamp = stored.get("source_stamp") == _stamp(self._stat)
        return has_stamp and _is_same_file(_source_of(stored), self.path)

    def _from_start(self) -> io.BufferedReader:
        """A new reader, since the buffer of `file` may hold bytes from before `content`'s wait."""
        os.lseek(self.file.fileno(), 0, os.SEEK_SET)
        return open(self.file.fileno(), "rb", closefd=False)


def other_source(stored: dict[str, str], path: str) -> str | None:
    """The input of a stored result, if that is a different file from `path`."""
    source = _source_of(stored)
    return None if _is_same_file(source, path) else source


def _stamp(stat: os.stat_result) -> str:
    """A file's size, times and inode. It includes ctime, which unlike mtime cannot be set back."""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def _source_of(stored: dict[str, str]) -> str:
    source = as_path(stored.get("source", ""))
    if source.startswith("file://"):
        return os.fsdecode(unquote_to_bytes(source.removeprefix("file://")))
    return source


def _is_same_file(first: str, second: str) -> bool:
    try:
        return first == second or os.path.samefile(first, second)
    except (OSError, ValueError):
        return False
