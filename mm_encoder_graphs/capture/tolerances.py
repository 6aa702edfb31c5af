"""How far a fast path may be from plain PyTorch, as the worst row's relative error."""

from collections.abc import Mapping

import torch
from torch import Tensor

# One stage against fp32: a few roundings of the dtype.
STAGE_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
# Two blocks against the same dtype. Rounding gives a fifth of this or less.
TOWER_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def token_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each token's distance from the expected one, over that one's length."""
    actual, expected = actual.float(), expected.float()
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


def allowing_tf32(tolerances: Mapping[torch.dtype, float], like: Tensor) -> float:
    """An application that switches TF32 on has asked for fp32 matmuls with fp16's precision."""
    if like.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return max(tolerances[like.dtype], tolerances[torch.float16])
    return tolerances[like.dtype]
