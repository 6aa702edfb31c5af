"""Checks on a tower's weight tensor, whether it comes from a file or from a caller."""

from collections.abc import Mapping, Sequence

import torch

from ..errors import CheckpointError

_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_QUANTISED_PARTS = ("qweight", "qzeros", "g_idx", "scale", "packed", "absmax", "quant", "biases")


def check_tensor(
    name: str,
    shape: Sequence[int],
    dtype: torch.dtype | str,
    shapes: Mapping[str, tuple[int, ...]],
    where: str,
) -> None:
    """`dtype` is a string for the safetensors formats that are not plain floats."""
    if dtype not in _FLOAT_DTYPES or any(part in name for part in _QUANTISED_PARTS):
        raise CheckpointError(
            f"{where} is part of a quantised tower ({_quantised_format(name, dtype)}); "
            "use a checkpoint whose tower is in bf16, fp16 or fp32"
        )
    if name not in shapes:
        raise CheckpointError(
            f"{where} has no place in the tower that config.json describes; "
            "check that the config belongs to these weights"
        )
    if tuple(shape) != shapes[name]:
        raise CheckpointError(
            f"{where} has shape {list(shape)}, but config.json implies {list(shapes[name])}; "
            "use weights in transformers' layout with their own config"
        )


def _quantised_format(name: str, dtype: torch.dtype | str) -> str:
    stored = str(dtype).removeprefix("torch.")
    if stored.lower().startswith(("f8", "float8")):
        return f"FP8, stored as {stored}"
    if dtype in _FLOAT_DTYPES:
        return f"{name.rsplit('.', 1)[-1]} of an FP8 or packed format"
    return f"packed, stored as {stored}"


def missing_tensors(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the tower's {', '.join(names[:3])}{more}"
