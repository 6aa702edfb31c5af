import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.compile

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227}  # the most that one block may have
DTYPES = ("bfloat16", "float32")
KERNELS = (
    "activate",
    "add_norm",
    "add_positions",
    "attention",
    "cut_tiles",
    "rope",
    "write_pixels",
)


@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
def test_every_shipped_configuration_compiles_well(architecture):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_kernels", str(architecture), *DTYPES],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    for dtype in DTYPES:
        assert_good([kernel for kernel in kernels if kernel["dtype"] == dtype], architecture, dtype)


def assert_good(kernels, architecture, dtype):
    assert {kernel["name"] for kernel in kernels} == {f"_{name}_kernel" for name in KERNELS}
    attention = [kernel for kernel in kernels if kernel["name"] == "_attention_kernel"]
    assert {kernel["settings"]["HEAD"] for kernel in attention} == {64, 72, 80}

    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY_KIB[architecture] * 1024, kernel
        assert not kernel["tf32"], kernel
        if dtype == "bfloat16":
            assert kernel["spilled"] == 0, kernel
            # Only the pixel kernel gathers single values; elsewhere that means lost alignment.
            assert kernel["narrow_loads"] == 0 or kernel["name"] == "_write_pixels_kernel", kernel
    if dtype == "bfloat16":
        assert {kernel["settings"]["QUERIES"] for kernel in attention} == {64, 128}
        assert all(kernel["pipelined"] for kernel in attention)
        if architecture == 90:
            assert all(kernel["wgmma"] for kernel in attention)
            capped = [kernel for kernel in attention if kernel["settings"]["QUERIES"] == 128]
            assert all(kernel["registers"] <= 128 for kernel in capped)
