"""What a result was made from. A result is reused only while all of that is unchanged."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from .. import __version__
from ..encoder import VisionEncoder
from ..media.sampling import Sampling
from ..store import FORMAT_VERSION

_RESIZING = ("do_resize", "resample", "cap_pixels_per_frame", "max_video_tokens")
_TILING = ("do_image_splitting", "max_image_size", "do_center_crop", "crop_size")
_SAMPLING = ("do_sample_frames", "fps", "num_frames", "min_frames", "max_frames")
# Marks a video made with Qwen's token cap and the checkpoint's `num_frames`. Results of the first
# release lack the mark, and had neither.
_VIDEO_RULES = {"video_rules": "2"}


class Provenance:
    """The model and settings, but not device, kernels or budgets, which only change rounding."""

    def __init__(self, encoder: VisionEncoder, model: str, sampling: Sampling) -> None:
        self._shared = {
            "model": model.encode(errors="replace").decode(),
            "model_type": encoder.adapter.model_type,
            "model_sha256": _model_sha256(encoder),
            "library_version": __version__,
        }
        self._preprocessor, self._sampling = encoder.preprocessor, sampling
        kinds = filter(encoder.preprocessor.supports, ("image", "video"))
        self._settings = {kind: _settings(encoder, kind, sampling) for kind in kinds}

    def metadata(self, kind: str) -> dict[str, str]:
        self._preprocessor.processor(kind)  # raises the cause, if this kind cannot be prepared
        rules = _VIDEO_RULES if kind == "video" else {}
        return self._shared | rules | {"kind": kind, "settings": self._settings[kind]}

    def matches(self, stored: dict[str, str], lengths: Callable[[], dict[str, int]]) -> bool:
        """Whether a result with this metadata was made with the same model and settings.

        `lengths` returns the lengths of the stored tensors, and is seldom called.
        """
        return (
            stored.get("format_version") == FORMAT_VERSION
            and stored.get("model_sha256") == self._shared["model_sha256"]
            and stored.get("model_type") == self._shared["model_type"]
            and stored.get("settings") == self._settings.get(stored.get("kind", ""), "")
            and (
                stored.get("kind") != "video"
                or _VIDEO_RULES.items() <= stored.items()
                or self._is_unaffected_by_video_rules(lengths())
            )
        )

    def _is_unaffected_by_video_rules(self, lengths: dict[str, int]) -> bool:
        resizer = self._preprocessor.resizer("video")
        budget = resizer.video_budget
        count = self._sampling.fixed_count(resizer.processor)
        if budget is not None and lengths.get("embeddings", 0) > budget:
            return False
        # In a result without the mark, an odd count was rounded differently from transformers.
        return count is None or (lengths.get("timestamps", 0) <= count and count % 2 == 0)


def _model_sha256(encoder: VisionEncoder) -> str:
    """Hash the spec and the weights. A name is not enough, since training may rewrite a folder."""
    digest = hashlib.sha256(json.dumps(encoder.adapter.spec.identity(), sort_keys=True).encode())
    for name, weight in sorted(encoder.runtime.weights.items()):
        digest.update(name.encode())
        digest.update(weight.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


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
