"""What is chosen without a table, for each GPU."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from mm_encoder_graphs import VisionEncoder
from mm_encoder_graphs.engine.options import DTYPES, default_dtype
from mm_encoder_graphs.kernels import target as target_module
from mm_encoder_graphs.kernels.registry import CANDIDATES, applicable, defaults
from mm_encoder_graphs.kernels.target import Gpu, Target
from tests.support.flash_attention_3 import install
from tests.support.kernels import GPUS

pytestmark = pytest.mark.usefixtures("pretend_gpu")
ROWS = (32, 1024, 2048, 4096)


def target_of(architecture, dtype=torch.bfloat16):
    gpu = GPUS.get(architecture) or Gpu(architecture, 227 << 10)
    return Target(gpu, dtype, True, 1280, 80, 64)


def frame_defaults(target):
    return [defaults("frame_attention", target, rows)[0] for rows in ROWS]


def test_every_stage_has_a_default_everywhere():
    gpus, both = [None, *GPUS.values()], (False, True)
    for gpu, dtype, uses_triton, unpadded, aligned in product(gpus, DTYPES.values(), *[both] * 3):
        target = Target(gpu, dtype, uses_triton, 12, 4, 4096, unpadded, aligned)
        for stage, rows in product(CANDIDATES, ROWS):
            names = defaults(stage, target, rows)
            assert names
            assert set(names) <= set(applicable(stage, target))


def test_an_h100_gets_cublas_the_last_tile_loop_and_fa3_for_long_frames(monkeypatch):
    install(monkeypatch, "vllm")
    short, long, target = "last-tile-64x64", "last-tile-128x64", target_of(90)
    assert frame_defaults(target) == [short, short, long, "flash-attention-3"]
    assert frame_defaults(target_of(80)) == [short, short, long, long]
    assert frame_defaults(target_of(90, torch.float32)) == ["last-tile-32x32"] * 4
    assert defaults("window_attention", target, 16384) == [short]
    for stage, rows in product(["qkv", "proj", "mlp_up", "mlp_down"], ROWS):
        assert defaults(stage, target, rows) == ["cublas"]
    borrowed = replace(target, unpadded_mlp=True)
    for stage in ("mlp_up", "mlp_down"):
        assert [defaults(stage, borrowed, n) for n in ROWS[:2]] == [["cublas"], ["cublas-padded"]]
        assert defaults(stage, replace(borrowed, dtype=torch.float32), 4096) == ["cublas"]


@pytest.mark.parametrize("architecture", [100, 103])
@pytest.mark.parametrize("release", [(3, 6), (3, 7)])
def test_blackwell_gets_no_tiling_that_can_race(monkeypatch, architecture, release):
    monkeypatch.setattr(target_module, "triton_release", lambda: release)
    target = target_of(architecture)
    offered = {name for stage in CANDIDATES for name in applicable(stage, target)}
    assert offered == {"cublas", "torch", "last-tile-32x64"}
    assert frame_defaults(target) == ["last-tile-32x64"] * 2 + ["torch"] * 2
    assert frame_defaults(target_of(120))[-1] == "last-tile-128x64"
    monkeypatch.setattr(target_module, "triton_release", lambda: (3, 8))
    assert frame_defaults(target)[-1] == "last-tile-128x64"


@pytest.mark.parametrize(
    ("stage", "name", "changes"),
    [
        ("frame_attention", "fixed-max-64x64", {"dtype": torch.float16}),
        ("window_attention", "one-tile-64x64", {"window_rows": 100}),
        ("mlp_down", "fused-128x128-tma", {"unpadded_mlp": True}),
        ("qkv", "fused-128x128-tma", {"aligned_weights": False}),
        ("qkv", "fused-128x128-tma", {"gpu": GPUS[89]}),
        ("proj", "fused-128x256-tma", {"gpu": Gpu(120, 99 << 10)}),
        ("proj", "fused-64x64", {"width": 1284}),
        ("mlp_up", "fused-64x64", {"dtype": torch.float32}),
        ("mlp_up", "fused-64x64", {"uses_triton": False}),
    ],
)
def test_a_candidate_knows_where_it_cannot_run(stage, name, changes):
    assert name in applicable(stage, target_of(90))
    assert name not in applicable(stage, replace(target_of(90), **changes))


def test_a_t4_gets_a_dtype_and_kernels_that_it_has(pretend_gpu, caplog):
    cuda = torch.device("cuda", 0)
    pretend_gpu(80)
    assert default_dtype(torch.bfloat16, cuda) == torch.bfloat16
    pretend_gpu(75)
    assert default_dtype(torch.float16, cuda) == torch.float16
    assert default_dtype(torch.bfloat16, cuda) == torch.float32
    assert caplog.text.count("has no bfloat16") == 1
    assert frame_defaults(target_of(75, torch.float32)) == ["last-tile-32x32"] * 4
    assert frame_defaults(target_of(75, torch.float16)) == ["torch"] * 4
    with pytest.raises(ValueError, match="has no bfloat16; use dtype float32 or float16"):
        VisionEncoder.from_pretrained("/no/such/folder", "cpu", "bf16")
