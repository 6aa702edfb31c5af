"""Compile, for a GPU that is not there, every kernel that the published towers launch.

    python -m tests.support.compile_kernels 90 bfloat16 float32

prints one JSON record per compiled kernel. It needs a process of its own, since the rest of the
suite defines the kernels for the interpreter. Running the real forward pass, with each launch
turned into a compilation, means that no list of configurations can go stale.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.capture.buffers import Buffers
from mm_encoder_graphs.capture.engine import Engine
from mm_encoder_graphs.capture.pixel_sources import Piece
from mm_encoder_graphs.capture.transfer import Transfer
from mm_encoder_graphs.checkpoint.geometries import GEOMETRIES
from mm_encoder_graphs.kernels import TRITON
from mm_encoder_graphs.tower.layers import Tower
from mm_encoder_graphs.tower.layout import LayoutFormat

CPU = torch.device("cpu")


class AbsentGpu:
    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return self.target


def launch_everything(dtype):
    adapters = {}
    for geometry in GEOMETRIES.values():
        adapter = adapter_for(*geometry)
        deepstack = (0,) if adapter.spec.deepstack_blocks else ()
        shallow = {"depth": 2, "frame_blocks": (1,), "deepstack_blocks": deepstack}
        adapters[replace(adapter.spec, out_width=8, **shallow)] = adapter
    for spec, adapter in adapters.items():
        tower = Tower(spec, CPU, dtype)
        engine = Engine(adapter, tower, TRITON, Transfer(CPU), 8)
        table = torch.zeros(3, 256, dtype=dtype)
        picture = torch.zeros(1, 1, 2 * spec.patch, 2 * spec.patch, 3, dtype=torch.uint8)
        patches = torch.zeros(4, spec.patch_features, dtype=torch.uint8)
        for tokens, longest in ((3, 3), (4, 8192)):
            buffers = Buffers.allocate(LayoutFormat(spec, tokens, tokens), CPU, dtype, longest)
            pieces = [Piece(picture, table), Piece(patches, table)]
            engine.stage(buffers, pieces, [(1, 2, 2), (1, 2, 2)])
            buffers.run(tower, TRITON)


def describe(kernel, settings):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "settings": settings,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL")),
        "wgmma": "wgmma.mma_async" in ptx,
        "pipelined": "cp.async" in ptx,
        "tf32": "tf32" in ptx,
        "narrow_loads": len(re.findall(r"ld\.global(?:\.\w+)*?(?<!\.v[248])\.b16", ptx)),
    }


def main(architecture, *dtypes):
    triton.runtime.driver.set_active(AbsentGpu(int(architecture)))
    compiled, launch = {}, JITFunction.run

    def compile_only(self, *args, grid, warmup, **settings):
        kernel = launch(self, *args, grid=grid, warmup=True, **settings)
        compiled[kernel.hash] = kernel, settings

    JITFunction.run = compile_only
    for dtype in dtypes:
        compiled.clear()
        launch_everything(getattr(torch, dtype))
        for kernel, settings in compiled.values():
            print(json.dumps({"dtype": dtype, **describe(kernel, settings)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
