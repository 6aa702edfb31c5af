"""Tuning tables: JSON that names, for each size, the fastest candidate of each stage.

docs/capture.md describes the format.
"""

from __future__ import annotations

import glob
import hashlib
import json
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .errors import warn_of_fallback
from .kernels.flash_attention_3 import flash_attention_3_applies, flash_attention_3_is_sglangs
from .kernels.registry import Choice, applicable, stages_of
from .kernels.target import Target
from .kernels.triton_support import triton
from .tower.spec import TowerSpec

TUNING_ENV_VAR = "MM_ENCODER_GRAPHS_TUNING"
# The key fields that an upgrade changes. Two environments on one machine get a table each.
_SOFTWARE = ("torch", "triton", "cuda", "flash_attention_3")
# The kernels' source is not in the key. A table only names candidates, and start-up checks each, so
# an edited kernel can cost speed but not a wrong result. Raise this to have every user tune again.
FORMAT = 1
MAX_BYTES = 1 << 20  # a real table has about 20 KB
# The sizes that are timed. Triton's interpreter needs seconds for even 256 patches.
PATCHES = {"cuda": (256, 1024, 4096, 16_384), "cpu": (64, 256)}
# A size's timings say little about sizes more than this many times larger or smaller.
MAX_RATIO = 2


def timed_tokens(spec: TowerSpec, device_type: str) -> list[int]:
    return sorted({spec.tokens_within(patches) for patches in PATCHES[device_type]})


class SizeChoice(NamedTuple):
    tokens: int
    kernels: Choice
    unpadded_kernels: Choice  # overrides for borrowed weights, whose MLP is unpadded


@dataclass(frozen=True)
class Table:
    path: Path
    sizes: list[SizeChoice]

    def choice_at(self, spec: TowerSpec, target: Target, tokens: int) -> Choice:
        """The nearest size's choice. Stages that are left out take their defaults."""
        timed = timed_tokens(spec, "cpu" if target.gpu is None else "cuda")
        tokens = min(tokens, timed[-1])
        size = min(self.sizes, key=lambda size: abs(math.log2(size.tokens / tokens)))
        if tokens > MAX_RATIO * size.tokens or max(tokens, timed[0]) * MAX_RATIO < size.tokens:
            return {}
        choice = {**size.kernels, **(size.unpadded_kernels if target.unpadded_mlp else {})}
        # Borrowed weights may be stored at addresses that a candidate cannot read.
        return {stage: name for stage, name in choice.items() if name in applicable(stage, target)}


def table_content(key: dict[str, Any], sizes: list[SizeChoice], timings: object) -> dict[str, Any]:
    content = {"format": FORMAT, "key": key, "sizes": [size._asdict() for size in sizes]}
    return content | {"timings": timings}


def read_table(path: Path, key: dict[str, Any], target: Target) -> Table:
    """Raises OSError, or a ValueError that says what is wrong with it."""
    if not path.is_file():
        raise ValueError("there is no such file")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged: {error}") from None
    if not isinstance(content, dict) or not isinstance(content.get("key"), dict):
        raise ValueError("it is not a table that `tune` wrote")
    if content.get("format") != FORMAT:
        raise ValueError(f"its format is {content.get('format')!r:.40}, not {FORMAT}")
    if key["flash_attention_3"] and flash_attention_3_is_sglangs():
        # Stored tables may not count SGLang's build, and stay valid with it.
        key = {name: value for name, value in key.items() if name != "flash_attention_3"}
    for name, value in key.items():
        if (found := content["key"].get(name)) != value:
            raise ValueError(f"it was made for {name} {found!r:.200}, and here that is {value!r}")
    sizes = content.get("sizes")
    if not isinstance(sizes, list) or not sizes:
        raise ValueError("it is damaged: it has no sizes")
    return Table(path, [_checked_size(size, target) for size in sizes])


def _checked_size(entry: object, target: Target) -> SizeChoice:
    if not isinstance(entry, dict) or entry.keys() != set(SizeChoice._fields):
        raise ValueError(f"it is damaged: each size must have {', '.join(SizeChoice._fields)}")
    size = SizeChoice(**entry)
    if type(size.tokens) is not int or not 0 < size.tokens < 1 << 31:
        raise ValueError(f"it is damaged: {size.tokens!r:.40} is not a number of tokens")
    for choice, unpadded in ((size.kernels, False), (size.unpadded_kernels, True)):
        if not isinstance(choice, dict):
            raise ValueError(f"it is damaged: {choice!r:.40} does not name kernels by stage")
        timed_for = replace(target, unpadded_mlp=unpadded, aligned_weights=True)
        for stage, name in choice.items():
            if stage not in stages_of(target) or name not in applicable(stage, timed_for):
                raise ValueError(f"it names {name!r:.60} for {stage!r:.40}, which cannot run here")
    return size


def table_key(spec: TowerSpec, target: Target, device: torch.device) -> dict[str, Any]:
    """The key of a table. Only blocks are timed, so depth and output width are not part of it."""
    mlp = f"{'gated ' if spec.gated else ''}{spec.activation} MLP of {spec.mlp_width}"
    frames = f"windows of {spec.window_rows}"
    if spec.tile:
        tile = spec.smallest_frame
        frames = f"tiles of {spec.rows(tile)} rows and {spec.tokens(tile)} tokens"
    if not spec.rotates_in_qkv:
        frames += ", plain QKV"
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "kernels": "triton" if target.uses_triton else "torch",
        "dtype": str(target.dtype).removeprefix("torch."),
        "geometry": f"{spec.heads} heads of {spec.head_dim}, {mlp}, {frames}",
        "torch": str(torch.__version__),
        "triton": triton.__version__ if triton else None,
        "cuda": torch.version.cuda,
        "flash_attention_3": flash_attention_3_applies(target),
    }


def cache_path(key: dict[str, Any]) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    software = {name: key[name] for name in _SOFTWARE}
    hardware = {name: value for name, value in key.items() if name not in software}
    name = f"{_digest(hardware)}-{_digest(software)}.json"
    return Path(home, "mm_encoder_graphs", "tuning", name).absolute()


def find_table(spec: TowerSpec, target: Target, device: torch.device) -> Table | None:
    """The table to follow. If there are only unusable ones, a warning says why."""
    key, refusals = table_key(spec, target, device), []
    for path in _paths_to_try(cache_path(key)):
        try:
            return read_table(path, key, target)
        except (OSError, ValueError) as error:
            refusals.append(f"ignoring the tuning table {str(path)!r}: {error}")
    if refusals:
        warn_of_fallback(f"{refusals[0]}; `mm-encoder-graphs tune` writes a new one")
    return None


def _paths_to_try(cached: Path) -> list[Path]:
    if named := os.environ.get(TUNING_ENV_VAR):
        return [Path(os.path.expanduser(named)).absolute()]
    if os.path.exists(cached):
        return [cached]
    # The key inside a table decides whether it fits, so try all that are for this GPU and model.
    hardware = cached.name.partition("-")[0]
    names = glob.glob(f"{hardware}-*.json", root_dir=cached.parent)
    return [cached.parent / name for name in sorted(names)]


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:12]
