"""Random weights, scaled so that a bug in the tower visibly changes its output.

With the usual initialisation, attention is nearly uniform, biases are zero and norms do nothing:
swapping the two rotary axes then changes the output by only 1e-3.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .spec import TowerSpec
from .weights import WeightNames, Weights, allocate_weights


def random_weight(name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """An fp32 value for the checkpoint tensor of this name."""
    noise = torch.randn(shape, generator=generator, device=generator.device, dtype=torch.float32)
    if name.endswith(".bias"):
        return noise.mul_(0.2)
    if len(shape) == 1:
        return noise.mul_(0.2).add_(1)
    if name.startswith("pos_embed"):
        return noise.mul_(0.5)
    is_qkv = name.endswith(("qkv.weight", ".q.weight", ".k.weight", ".v.weight"))
    return noise.mul_((1.5 if is_qkv else 1) / math.sqrt(math.prod(shape[1:])))


def fill_randomly(weights: Mapping[str, Tensor], generator: torch.Generator) -> None:
    for name, weight in weights.items():
        weight.copy_(random_weight(name, weight.shape, generator))


def random_weights(
    spec: TowerSpec, names: WeightNames, device: torch.device, dtype: torch.dtype, padded: bool
) -> Weights:
    weights = allocate_weights(spec, names, device, dtype, padded)
    fill_randomly(weights.named, torch.Generator(device).manual_seed(0))
    return weights
