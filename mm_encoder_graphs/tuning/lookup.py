"""What a table is valid for, and where an encoder looks for one."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..errors import FallbackWarning
from ..kernels.flash_attention_3 import flash_attention_3_applies
from ..kernels.target import Target
from ..kernels.triton_support import triton
from ..tower.spec import TowerSpec
from .table import Table, read_table

TUNING_ENV_VAR = "MM_ENCODER_GRAPHS_TUNING"
SHIPPED = Path(__file__).parent / "tables"  # only tables that were measured on a GPU
# The key fields that an upgrade changes. Two environments on one machine get a table each.
_SOFTWARE = ("torch", "triton", "cuda", "flash_attention_3", "kernels_sha256")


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
        "kernels_sha256": _kernels_sha256(),
    }


def cache_path(key: dict[str, Any]) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    software = {name: key[name] for name in _SOFTWARE}
    hardware = {name: value for name, value in key.items() if name not in software}
    name = f"{_digest(hardware)}-{_digest(software)}.json"
    return Path(home, "mm_encoder_graphs", "tuning", name).absolute()


def find_table(spec: TowerSpec, target: Target, device: torch.device) -> Table | None:
    key = table_key(spec, target, device)
    path = _path_to_read(cache_path(key))
    if path is None:
        return None
    try:
        return read_table(path, key, target)
    except (OSError, ValueError) as error:
        warnings.warn(
            f"ignoring the tuning table {str(path)!r}: {error}; "
            "`mm-encoder-graphs tune` writes a new one",
            FallbackWarning,
            stacklevel=2,
        )
        return None


def _path_to_read(cached: Path) -> Path | None:
    if named := os.environ.get(TUNING_ENV_VAR):
        return Path(os.path.expanduser(named)).absolute()
    for path in (cached, SHIPPED / cached.name):
        if os.path.exists(path):
            return path
    # A table from before an upgrade is unusable, but is returned so that the user gets a warning.
    hardware = cached.name.partition("-")[0]
    outdated = sorted(glob.glob(f"{hardware}-*.json", root_dir=cached.parent))
    return cached.parent / outdated[0] if outdated else None


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:12]


@cache
def _kernels_sha256() -> str:
    sources = sorted((Path(__file__).parents[1] / "kernels").glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
