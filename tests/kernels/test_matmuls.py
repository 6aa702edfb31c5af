"""Every candidate of the four matmuls against fp64, on sizes that leave each tile ragged."""

import pytest
import torch
import torch.nn.functional as F

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.checkpoint.geometries import GEOMETRIES
from mm_encoder_graphs.engine.cases import stage_case
from mm_encoder_graphs.kernels.matmul import Linear
from mm_encoder_graphs.kernels.mlp_up import mlp_up_cublas
from mm_encoder_graphs.kernels.registry import applicable
from mm_encoder_graphs.tower.layers import target_for
from tests.support.kernels import EXACT_ACTIVATIONS, assert_rounds_to, every_candidate, randn

ROWS, GUARD = 132, 9.0


def linear(device, dtype, outputs, inputs, seed=1):
    """A row of NaN follows the weight in memory, so an out-of-bounds load shows in the output."""
    weight = randn(device, dtype, outputs + 1, inputs, seed=seed) / inputs**0.5
    weight[-1] = torch.nan
    return Linear(weight[:-1], randn(device, dtype, outputs, seed=seed + 100))


def in_fp64(x, layer):
    return F.linear(x.double(), layer.weight.double(), layer.bias.double())


@every_candidate("qkv")
@pytest.mark.parametrize(
    ("heads", "head_dim", "tensors", "rotates"),
    [(2, 64, 1, True), (2, 72, 3, True), (4, 80, 1, True), (2, 72, 3, False), (2, 128, 1, True)],
    ids=str,
)
def test_qkv(device, dtype, run, heads, head_dim, tensors, rotates):
    width = heads * head_dim
    x, angles = (
        randn(device, dtype, ROWS, width),
        50 * randn(device, torch.float32, ROWS, head_dim // 2),
    )
    parts = [
        linear(device, dtype, 3 * width // tensors, width, seed) for seed in range(1, 1 + tensors)
    ]
    out = x.new_full((ROWS + 1, 3, heads, head_dim), GUARD)
    run(x, parts, *((angles.cos(), angles.sin()) if rotates else (None, None)), out[:-1])

    exact = torch.cat([in_fp64(x, part) for part in parts], 1).view(ROWS, 3, heads, head_dim)
    pairs = torch.complex(*exact[:, :2].chunk(2, -1))
    rotated = pairs * torch.exp(1j * rotates * angles.double())[:, None, None]
    exact[:, :2] = torch.cat([rotated.real, rotated.imag], -1)
    assert_rounds_to(out[:-1], exact)
    assert (out[-1] == GUARD).all()


@every_candidate("mlp_up", unpadded_mlp=True)
@pytest.mark.parametrize(
    ("kind", "tensors", "inputs", "outputs", "padded"),
    [
        ("quick_gelu", 1, 128, 160, 160),
        ("gelu_tanh", 1, 144, 272, 272),
        ("gelu", 1, 128, 172, 192),
        ("silu", 2, 144, 140, 192),
    ],
    ids=str,
)
def test_mlp_up(device, dtype, run, kind, tensors, inputs, outputs, padded):
    x = randn(device, dtype, ROWS, inputs)
    parts = [linear(device, dtype, outputs, inputs, seed) for seed in range(1, 1 + tensors)]
    memory = x.new_full((tensors * ROWS + 1, padded), torch.nan)
    out = memory[:-1].view(tensors, ROWS, padded)
    run(x, parts, kind, out)

    gate, *up = (in_fp64(x, part) for part in parts)
    exact = EXACT_ACTIVATIONS[kind](gate) * (up[0] if up else 1)
    # Compare whole rows: an unfused candidate rounds each factor, and a large factor magnifies a
    # small one's rounding error.
    error = (out[0, :, :outputs] - exact).norm(dim=1) / exact.norm(dim=1)
    assert error.max() <= (1e-6 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps)
    if tensors == 1:
        assert_rounds_to(out[0, :, :outputs], exact)
    assert (out[0, :, outputs:] == 0).all()
    assert memory[-1].isnan().all()


def check_residual(device, dtype, run, inputs, padded):
    x = F.pad(randn(device, dtype, ROWS, inputs), (0, padded - inputs))
    layer, residual = (
        linear(device, dtype, 272, inputs),
        randn(device, dtype, ROWS + 1, 272, seed=2),
    )
    x[5], residual[-1] = torch.nan, GUARD
    exact = residual[:-1].double() + in_fp64(x[:, :inputs], layer)
    branch = run(x, layer, residual[:-1], torch.full_like(residual[:-1], torch.nan))
    total = residual[:-1] if branch is None else residual[:-1] + branch
    assert total[5].isnan().all()
    assert_rounds_to(torch.cat([total[:5], total[6:]]), torch.cat([exact[:5], exact[6:]]))
    assert (residual[-1] == GUARD).all()


@every_candidate("proj", "mlp_down")
@pytest.mark.parametrize("inputs", [128, 144])
def test_bias_and_residual(device, dtype, run, inputs):
    check_residual(device, dtype, run, inputs, inputs)


@every_candidate("mlp_down", unpadded_mlp=True)
@pytest.mark.parametrize("inputs", [172, 131])
def test_a_down_matrix_whose_rows_are_not_aligned(device, dtype, run, inputs):
    check_residual(device, dtype, run, inputs, 192)


@pytest.mark.gpu
def test_the_cublas_epilogue_is_the_tanh_form_of_gelu():
    """Around -3 the two forms are a tenth apart, which rounding cannot hide."""
    x, weight = (torch.zeros(64, 64, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    bias, out = torch.full_like(x[0], -3), torch.empty_like(x)
    mlp_up_cublas(x, [Linear(weight, bias)], "gelu_tanh", out[None])
    tanh_form, erf_form = (EXACT_ACTIVATIONS[kind](bias.double()) for kind in ("gelu_tanh", "gelu"))
    assert ((out - tanh_form).abs() < (out - erf_form).abs()).all()


@pytest.mark.gpu
@pytest.mark.parametrize("stage", ["qkv", "proj", "mlp_up", "mlp_down"])
def test_a_full_gpu_gives_the_same_bits_every_time(stage):
    """A race in the compiled pipeline shows only once programs compete for a multiprocessor."""
    spec, device = adapter_for(*GEOMETRIES["qwen2.5-vl-7b"]).spec, torch.device("cuda", 0)
    target = target_for(spec, device, torch.bfloat16, uses_triton=True)
    case, launch_of = stage_case(stage, spec, target, device, 8000)
    exact = case.fp32_result()
    for name in applicable(stage, target):
        case.check(launch := launch_of(name), exact)
        first, *later = (launch(*(x.clone() for x in case.inputs)) for _ in range(10))
        assert all(torch.equal(result, first) for result in later), name
