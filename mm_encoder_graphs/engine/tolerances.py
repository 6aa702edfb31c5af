"""How far a fast path may be from plain PyTorch, as the worst row's relative error."""

from collections.abc import Mapping

import torch
from torch import Tensor

# One stage, checked against fp32. This allows a few roundings in the dtype.
STAGE_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
# A two-block tower, checked against the same dtype. Rounding causes at most a fifth of this.
TOWER_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def token_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each token's relative error: ‖actual − expected‖ / ‖expected‖."""
    actual, expected = actual.float(), expected.float()
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


def tolerance_for(tolerances: Mapping[torch.dtype, float], like: Tensor) -> float:
    """The tolerance for `like`'s dtype. With TF32 on, fp32 matmuls have only fp16's precision."""
    if like.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return max(tolerances[like.dtype], tolerances[torch.float16])
    return tolerances[like.dtype]
