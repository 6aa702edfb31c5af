"""What a result was made with: a model and its settings.

A result's metadata records them, and it is reused only while all of them are unchanged.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

import torch

from .. import __version__
from ..encoder import VisionEncoder
from ..identity import model_sha256
from ..media.sampling import Sampling, has_schedule
from ..output import FORMAT_VERSION, EncoderOutput, serialized

_RESIZING = ("do_resize", "resample", "cap_pixels_per_frame", "max_video_tokens")
_TILING = ("do_image_splitting", "max_image_size", "do_center_crop", "crop_size")
_SAMPLING = ("do_sample_frames", "fps", "num_frames", "min_frames", "max_frames")
# Raised whenever the same file and settings come to give other pixels.
_RULES = {"image": {"image_rules": "2"}, "video": {"video_rules": "3"}}
_RULES["shard"] = _RULES["image"] | _RULES["video"]


class Provenance:
    """The model and settings, but not device, kernels or budgets, which only change rounding."""

    def __init__(
        self, encoder: VisionEncoder, model: str, sampling: Sampling, dtype: torch.dtype | None
    ) -> None:
        """`dtype` is the one to store results in, if that is not the encoder's."""
        self._dtype = dtype or encoder.dtype
        geometry = encoder.adapter.spec.identity()
        self._shared = {
            "model": model.encode(errors="replace").decode(),
            "model_type": encoder.adapter.model_type,
            # A name is not enough, since training may rewrite a folder.
            "model_sha256": model_sha256(geometry, encoder.engine.weights, encoder.dtype),
            "library_version": __version__,
        }
        # Raise here, once, if the model has no image processor, and not for every file.
        settings = {"image": _settings(encoder, "image", sampling, self._dtype)}
        settings["shard"] = settings["image"].copy()
        if encoder.preprocessor.supports("video"):
            video = settings["video"] = _settings(encoder, "video", sampling, self._dtype)
            settings["shard"] |= asdict(sampling) | {"video processor": video["processor"]}
        self._settings = {kind: json.dumps(each, sort_keys=True) for kind, each in settings.items()}

    def metadata(self, kind: str) -> dict[str, str]:
        own = {"format_version": FORMAT_VERSION, "kind": kind, "settings": self._settings[kind]}
        return self._shared | _RULES[kind] | own

    def serialized(self, output: EncoderOutput, source: dict[str, str]) -> bytes:
        """Raises ValueError if the result overflows the storage dtype."""
        metadata = self.metadata(str(output.origins[0].kind))
        return serialized(output.to(self._dtype), metadata | source)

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
    return _RULES[stored["kind"]].items() <= stored.items()


def _model(metadata: dict[str, str]) -> str:
    return f"{metadata.get('model')} (weights {metadata.get('model_sha256', '')[:8]})"


def _flattened(settings: str) -> dict[str, Any]:
    values = json.loads(settings)
    for owner in ("processor", "video processor"):
        values |= {f"the {owner}'s {k}": v for k, v in values.pop(owner, {}).items()}
    return {name: value for name, value in values.items() if value is not None}


def _settings(
    encoder: VisionEncoder, kind: str, sampling: Sampling, dtype: torch.dtype
) -> dict[str, Any]:
    preprocessor = encoder.preprocessor
    is_video = kind == "video"
    processor = preprocessor.processor(kind)
    names = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", *_RESIZING)
    checkpoint = {
        name: getattr(processor, name, None) for name in names + (_SAMPLING if is_video else ())
    }
    if is_video and has_schedule(processor):
        checkpoint |= {"schedule": type(processor).__name__, "max_duration": processor.max_duration}
    checkpoint["size"] = processor.size.shortest_edge, processor.size.longest_edge
    if encoder.adapter.spec.tile:
        described, own = processor.to_dict(), encoder.adapter.own_settings
        checkpoint |= {name: described.get(name) for name in ("size", *_TILING, *own)}
    settings: dict[str, Any] = {
        "dtype": str(encoder.dtype).removeprefix("torch."),
        "min_pixels": preprocessor.min_pixels,
        "max_pixels": preprocessor.max_pixels,
        "processor": {name: value for name, value in checkpoint.items() if value is not None},
    }
    if dtype != encoder.dtype:
        settings["storage_dtype"] = str(dtype).removeprefix("torch.")
    return settings | (asdict(sampling) if is_video else {})
