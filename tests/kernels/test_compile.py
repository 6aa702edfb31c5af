import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mm_encoder_graphs.kernels.registry import CANDIDATES, applicable
from mm_encoder_graphs.kernels.target import Target
from tests.support.kernels import GPUS

pytestmark = pytest.mark.compile

ROW_KERNELS = {"activate", "add_norm", "add_positions", "cut_tiles", "rope", "write_pixels"}
MATMULS = {"qkv", "mlp_up", "residual"}
# Instructions per 64 keys on sm_90, at head dims 72 and 80. Masking every tile takes about 400.
MAX_LOOP_INSTRUCTIONS = {"fixed-max": 260, "last-tile": 350}
# At head dim 128, a thread has 24 more accumulators to rescale.
MORE_AT_128 = {"fixed-max": 0, "last-tile": 24}


def targets():
    """The slowest architectures come first, so that the workers finish together."""
    for architecture in (90, 100, 80, 89, 75):
        for dtype in ("bfloat16" if architecture >= 80 else "float16", "float32"):
            marks = () if (architecture, dtype) == (90, "bfloat16") else pytest.mark.exhaustive
            yield pytest.param(architecture, dtype, marks=marks, id=f"sm_{architecture}-{dtype}")


@pytest.mark.parametrize(("architecture", "dtype"), list(targets()))
def test_every_candidate_compiles_well(architecture, dtype):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_kernels", str(architecture), dtype],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert_complete(kernels, architecture, dtype)
    for kernel in kernels:
        assert kernel["shared"] <= GPUS[architecture].shared_memory, kernel
        assert not kernel["tf32"], kernel
        assert kernel["settings"]["enable_fp_fusion"], kernel
        assert kernel["hazards"] == [], kernel
        if dtype == "bfloat16":
            assert_fast(kernel, architecture)
        if Target(GPUS[architecture], getattr(torch, dtype), True, 8, 8, 0).can_race(4):
            assert not kernel["tcgen05"], kernel


def assert_complete(kernels, architecture, dtype):
    """Stages that share a kernel compile it once, so this compares the candidates' names."""
    target = Target(GPUS[architecture], getattr(torch, dtype), True, 1280, 80, 64)
    wanted = {name for stage in CANDIDATES for name in applicable(stage, target)}
    wanted -= {"torch", "flash-attention-3"}
    assert wanted <= {kernel["candidate"].split()[-1] for kernel in kernels}

    names = {kernel["name"].removeprefix("_").removesuffix("_kernel") for kernel in kernels}
    assert names >= ROW_KERNELS | {"attention"}
    assert (names >= MATMULS) == (target.has_tensor_cores and not target.can_race(4))
    assert ("contain_nan" in names) == (architecture == 90 and dtype == "bfloat16")
    # The pixel kernel runs outside the graphs, so a second build of it would stall a request.
    pixels = [str(kernel["settings"]) for kernel in kernels if "write_pixels" in kernel["name"]]
    assert len(pixels) == len(set(pixels))
    attention = [kernel for kernel in kernels if kernel["name"] == "_attention_kernel"]
    # Where every tiling would spill, torch's attention takes the widest heads.
    widest = {128} if target.has_tensor_cores and not target.can_race(4) else set()
    assert {kernel["settings"]["HEAD_DIM"] for kernel in attention} == {64, 72, 80} | widest


def assert_fast(kernel, architecture):
    settings = kernel["settings"]
    is_attention, is_matmul = "LOOP" in settings, "BLOCK_K" in settings
    if not is_matmul:  # a matmul's epilogue loads each thread's few biases one at a time
        # Only the pixel kernel gathers single values; elsewhere that means lost alignment.
        assert kernel["narrow_loads"] == 0 or kernel["name"] == "_write_pixels_kernel", kernel
    if not (is_attention or is_matmul):
        assert kernel["spilled"] == 0, kernel
        return
    is_wide = settings.get("HEAD_DIM") == 128
    assert kernel["spilled"] == 0 or (kernel["loop_instructions"] and not is_wide), kernel
    assert kernel["loop_spills"] == 0, kernel
    assert kernel["pipelined"] or settings.get("LOOP") == "one-tile", kernel
    assert kernel["tma"] == settings.get("TMA", False), kernel
    if architecture != 90:
        return
    assert kernel["wgmma"], kernel
    # Fused matmuls run only where `tune` finds them faster, and Triton 3.6 serialises the widest.
    assert is_matmul or not kernel["serialised"], kernel
    assert kernel["registers"] <= settings.get("maxnreg", 255), kernel
    if is_matmul:
        assert kernel["loop_blocking_loads"] == 0, kernel
    elif settings["LOOP"] != "one-tile":
        (instructions,) = kernel["loop_instructions"]
        limit = MAX_LOOP_INSTRUCTIONS[settings["LOOP"]] + is_wide * MORE_AT_128[settings["LOOP"]]
        assert instructions * 64 / settings["BLOCK_N"] <= limit, kernel
