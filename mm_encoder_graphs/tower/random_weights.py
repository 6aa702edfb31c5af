"""Random weights, scaled so that a bug in the tower visibly changes its output.

With the usual initialisation, attention is nearly uniform, biases are zero and norms do nothing:
swapping the two rotary axes then changes the output by only 1e-3.
"""

import math
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .layers import Parts, Tower
from .spec import TowerSpec
from .weights import WeightSource

_TABLE = re.compile(r"pos_embed|position_embedding|probe")  # added or compared, not multiplied
_QKV = re.compile(r"(qkv|\.[qkv](_proj)?)\.weight$|in_proj_weight$")


def random_weight(name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """An fp32 value for the checkpoint tensor of this name."""
    noise = torch.randn(shape, generator=generator, device=generator.device, dtype=torch.float32)
    if name.endswith("bias"):
        return noise.mul_(0.2)
    if len(shape) == 1:
        return noise.mul_(0.2).add_(1)
    if _TABLE.search(name):
        return noise.mul_(0.5)
    return noise.mul_((1.5 if _QKV.search(name) else 1) / math.sqrt(math.prod(shape[1:])))


def fill_randomly(weights: Mapping[str, Tensor], generator: torch.Generator) -> None:
    for name, weight in weights.items():
        weight.copy_(random_weight(name, weight.shape, generator))


def random_tower(
    spec: TowerSpec, parts: Parts, device: torch.device, dtype: torch.dtype, padded: bool
) -> Tower:
    tower = Tower(parts, WeightSource(spec, device, dtype, padded))
    fill_randomly(tower.weights, torch.Generator(device).manual_seed(0))
    return tower
