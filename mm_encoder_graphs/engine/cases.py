"""The check that every fast path must pass, and cases that run one stage of a block alone.

Start-up, `check`, `tune` and `bench` all judge results here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import SelfCheckError
from ..kernels.matmul import Linear
from ..kernels.registry import ATTENTION_STAGES, CANDIDATES, REFERENCE, kernels_for
from ..kernels.segments import Segments
from ..kernels.target import Target
from ..kernels.triton_support import quiet_interpreter
from ..tower.spec import TowerSpec

Launch = Callable[..., Tensor]  # takes a case's inputs, may overwrite them, and returns the result
Randn = Callable[..., Tensor]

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


class Expected(NamedTuple):
    """The right result, and how far from it a fast path's may be."""

    result: Tensor
    allowed: float  # the relative error of the worst row
    source: str  # what computed the result, for messages
    on_average: bool = False  # whether `allowed` is for the rows' mean error instead

    def error_of(self, actual: Tensor) -> float:
        if actual.shape != self.result.shape:
            return math.inf
        errors = token_errors(actual, self.result)
        return (errors.mean() if self.on_average else errors.max()).item()

    def check(self, actual: Tensor) -> float:
        """Return the error. Raises SelfCheckError if it is too large, or NaN."""
        if (shape := list(actual.shape)) != list(self.result.shape):
            raise SelfCheckError(f"the result has shape {shape}, not {list(self.result.shape)}")
        if not (error := self.error_of(actual)) <= self.allowed:
            row = "the average row" if self.on_average else "a row"
            raise SelfCheckError(
                f"{row} differs from {self.source} by {error:.3g}, over {self.allowed:.3g}"
            )
        return error


class Case(NamedTuple):
    """A kernel's inputs, and the plain PyTorch that gives the right result for them."""

    inputs: tuple[Tensor, ...]
    reference: Launch

    def fp32_result(self) -> Tensor:
        """This is separate from `check`, so that a failure here blames no candidate."""
        return self.reference(*(x.to(torch.float32, copy=True) for x in self.inputs))

    def check(self, launch: Launch, exact: Tensor) -> float:
        """Return the worst row's error. Rows of NaN must stay so, and reach no other row."""
        with quiet_interpreter():
            actual = launch(*(x.clone() for x in self.inputs)).reshape(exact.shape)
        is_nan = exact.isnan().any(-1, keepdim=True)
        is_finite = actual.isfinite().all(-1, keepdim=True)
        if (is_nan & is_finite).any():
            raise SelfCheckError("it hides a NaN in its input")
        if not (is_nan | is_finite).all():
            raise SelfCheckError("rows with finite inputs, or padding rows, are not finite")
        allowed = tolerance_for(STAGE_TOLERANCE, self.inputs[-1])
        expected = Expected(exact.masked_fill(is_nan, 0), allowed, "plain PyTorch")
        return expected.check(actual.masked_fill(is_nan, 0))


def seeded_randn(device: torch.device, dtype: torch.dtype) -> Randn:
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=dtype)


def nan_like(like: Tensor, *shape: int) -> Tensor:
    return like.new_full(shape or like.shape, torch.nan)


def stage_case(
    stage: str, spec: TowerSpec, target: Target, device: torch.device, rows: int
) -> tuple[Case, Callable[[str], Launch]]:
    """Return the stage's case, and a function from a candidate's name to its launch."""
    randn = seeded_randn(device, target.dtype)
    if stage in ATTENTION_STAGES:
        window = spec.window_rows if stage == "window_attention" else 0
        case, launch = _adversarial_attention_case(spec, rows, window, randn)
    else:
        case, launch = _matmul_case(stage, spec, target, rows, randn)
    return case, lambda name: launch(CANDIDATES[stage][name].run)


def attention_launch(segments: Segments, qkv: Tensor, bind: Callable[..., Any]) -> Launch:
    """Return a launch that binds the segments only once, as a tower does for all its blocks."""
    attention_for = cache(partial(bind, segments, len(qkv)))

    def launch(qkv: Tensor, out: Tensor) -> Tensor:
        attention_for(qkv.dtype)(qkv, out)
        return out

    return launch


def _adversarial_attention_case(
    spec: TowerSpec, rows: int, window: int, randn: Randn
) -> tuple[Case, Callable[[Any], Launch]]:
    """About `rows` real rows, then a NaN item, a small item, unused slots and NaN padding."""
    lengths = [window] * max(1, rows // window) + [max(1, window // 4)] if window else [rows]
    small = min(window or 8, 8)
    offsets = list(accumulate([*lengths, small, small, 0, 0], initial=0))
    nan_item = slice(offsets[-5], offsets[-4])
    qkv = randn(offsets[-1] + 4, 3, spec.heads, spec.head_dim)
    qkv[nan_item] = qkv[offsets[-1] :] = torch.nan
    # In one head, the first key's logit is hundreds of nats above all others.
    qkv[: lengths[0], 0, 0, 0], qkv[: lengths[0], 1, 0, 0] = 64, 0
    qkv[0, 1, 0, 0] = 64
    on_device = torch.tensor(offsets, dtype=torch.int32, device=qkv.device)
    launch = partial(attention_launch, Segments(on_device, window or len(qkv)), qkv)

    def reference(qkv: Tensor, out: Tensor) -> Tensor:
        launch(REFERENCE.frame_attention)(qkv.nan_to_num(), out)[nan_item] = torch.nan
        return out

    return Case((qkv, nan_like(qkv[:, 0])), reference), launch


def _matmul_case(
    stage: str, spec: TowerSpec, target: Target, rows: int, randn: Randn
) -> tuple[Case, Callable[[Any], Launch]]:
    width, padded = spec.width, spec.padded_mlp_width
    mlp_width = spec.mlp_width if target.unpadded_mlp else padded

    def linear(outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        return randn(outputs, inputs) / math.sqrt(inputs), randn(outputs)

    def pairs(tensors: Sequence[Tensor]) -> list[Linear]:
        return [Linear(*pair) for pair in zip(tensors[::2], tensors[1::2], strict=True)]

    def qkv(run: Any, x: Tensor, out: Tensor, *layer: Tensor) -> Tensor:
        run(x, pairs(layer), cos, sin, out)
        return out

    def mlp_up(run: Any, x: Tensor, out: Tensor, *layers: Tensor) -> Tensor:
        run(x, pairs(layers), spec.activation, out)
        return out[0]

    def to_residual(norm: Any, run: Any, x: Tensor, streams: Tensor, *layer: Tensor) -> Tensor:
        """Run the matmul and the next norm, which adds the branch if the candidate has not."""
        residual, branch, normed = streams
        added = run(x, Linear(*layer), residual, branch)
        norm(residual, added, layer[1], None, spec.norm_eps, normed)
        return residual

    x = randn(rows, padded if stage == "mlp_down" else width)
    inputs: tuple[Tensor, ...]
    if stage == "qkv":
        angles = randn(rows, spec.head_dim // 2).float()
        cos, sin = (angles.cos(), angles.sin()) if spec.rotates_in_qkv else (None, None)
        inputs = x, nan_like(x, rows, 3, spec.heads, spec.head_dim), *linear(3 * width, width)
        return Case(inputs, partial(qkv, REFERENCE.qkv)), lambda run: partial(qkv, run)
    if stage == "mlp_up":
        layers = [x for _ in range(1 + spec.gated) for x in linear(mlp_width, width)]
        inputs = x, nan_like(x, 1 + spec.gated, rows, padded), *layers
        return Case(inputs, partial(mlp_up, REFERENCE.mlp_up)), lambda run: partial(mlp_up, run)
    inner = mlp_width if stage == "mlp_down" else width
    x[:, inner:] = 0
    reference = partial(to_residual, REFERENCE.add_norm, REFERENCE.proj)
    case = Case((x, randn(3, rows, width), *linear(width, inner)), reference)
    return case, lambda run: partial(to_residual, kernels_for(target, {}).add_norm, run)
