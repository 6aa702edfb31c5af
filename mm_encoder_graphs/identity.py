"""Which weights a result came from, in a form that holds for a checkpoint in any dtype."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Training changes whole tensors, so samples tell checkpoints apart, at a cost that suits each call.
_SAMPLES_PER_TENSOR = 1024
_SMALLEST_NORMAL_FP16 = 2.0**-14
_VALUES_PER_TENSOR = 8
_MERGE_ROUNDING = 2.0**-6  # relative: four roundings to bf16


class Identity(NamedTuple):
    name: str  # the checkpoint as it was given; only messages use it
    dtype: str
    digests: Mapping[str, str]

    def differs_from(self, other: Identity) -> bool:
        """Whether the weights are known to differ by more than their dtypes' rounding."""
        if "values" in self.digests.keys() & other.digests.keys():
            ours, theirs = (_decoded(each.digests["values"]) for each in (self, other))
            limit = _MERGE_ROUNDING * np.maximum(1, abs(ours))
            return ours.shape != theirs.shape or bool((abs(ours - theirs) > limit).any())
        if {self.dtype, other.dtype} == {"bfloat16", "float16"}:
            keys = {"signs"}  # neither can be rounded to the other, if both come from fp32
        elif self.dtype == other.dtype:
            keys = {"bfloat16", "float16", "sha256"}
        else:
            keys = {"bfloat16", "float16"}
        keys &= self.digests.keys() & other.digests.keys()
        return bool(keys) and all(self.digests[key] != other.digests[key] for key in keys)

    def __str__(self) -> str:
        digest = self.digests.get(self.dtype) or next(iter(self.digests.values()))
        return f"{self.name or 'an unnamed model'} (weights {digest[:8]})"


def identity_of(
    name: str, weights: Iterable[tuple[str, Tensor]], with_values: bool = False
) -> Identity:
    """`weights` are named as in a checkpoint, without the prefix. Reading them waits for a GPU.

    Two merges of one adapter differ in their last bits, so digests cannot match them. `with_values`
    adds a few values of each tensor, which are compared instead wherever both sides have them.
    """
    samples = {}
    for key, weight in weights:
        stride = weight.numel() // _SAMPLES_PER_TENSOR | 1  # odd, so as to visit all columns
        samples[key] = weight.detach().flatten()[::stride].clone()
    in_order = [samples[key] for key in sorted(samples)]
    joined = torch.cat(in_order).cpu()
    coarse = joined.bfloat16()
    rounded = {
        "signs": joined.signbit(),
        # A trip through fp16 changes no other value of bf16.
        "bfloat16": coarse.masked_fill(coarse.abs() < _SMALLEST_NORMAL_FP16, 0),
        "float16": joined.half(),
    }
    digests = {key: hashlib.sha256(_bytes(each)).hexdigest()[:16] for key, each in rounded.items()}
    if with_values:
        values = torch.cat([_few_values(each) for each in joined.split([*map(len, in_order)])])
        digests["values"] = base64.b64encode(_bytes(values.half())).decode()
    return Identity(name, str(joined.dtype).removeprefix("torch."), digests)


def model_sha256(
    geometry: Mapping[str, Any], weights: Mapping[str, Tensor], dtype: torch.dtype
) -> str:
    """The exact digest, of every value in `dtype`. It takes seconds."""
    digest = hashlib.sha256(json.dumps(geometry, sort_keys=True).encode())
    for name, weight in sorted(weights.items()):
        digest.update(name.encode())
        digest.update(_bytes(weight.detach().to("cpu", dtype)))
    return digest.hexdigest()


def _few_values(sample: Tensor) -> Tensor:
    """Evenly spaced values, in units of the sample's root mean square."""
    unit = sample.float().square().mean().sqrt().clamp_min(_SMALLEST_NORMAL_FP16)
    return sample[:: -(-len(sample) // _VALUES_PER_TENSOR)].float() / unit


def _decoded(values: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(values), np.float16).astype(np.float32)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(torch.uint8).numpy().data
