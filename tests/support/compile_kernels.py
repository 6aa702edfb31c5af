"""Compile, for a GPU that is not there, every kernel that the published towers can launch.

    python -m tests.support.compile_kernels 90 bfloat16 float32

prints one JSON record per compiled kernel. It needs a process of its own, since the rest of the
suite defines the kernels for the interpreter. It runs the real forward pass, and each candidate
that applies, with every launch turned into a compilation. So no list of configurations can go
stale.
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
from mm_encoder_graphs.checkpoint.geometries import GEOMETRIES
from mm_encoder_graphs.engine.buffers import Buffers
from mm_encoder_graphs.engine.cases import stage_case
from mm_encoder_graphs.engine.items import Item
from mm_encoder_graphs.engine.transfer import Transfer
from mm_encoder_graphs.kernels import flash_attention_3
from mm_encoder_graphs.kernels.registry import applicable, defaults, kernels_for, stages_of
from mm_encoder_graphs.tower.layers import Tower
from mm_encoder_graphs.tower.layout import LayoutFormat
from mm_encoder_graphs.tower.weights import WeightSource
from tests.support import sass
from tests.support.kernels import GPUS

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


def published_towers(dtype):
    parts = {}
    for geometry in GEOMETRIES.values():
        adapter = adapter_for(*geometry)
        deepstack = (0,) if adapter.spec.deepstack_blocks else ()
        shallow = {"depth": 2, "frame_blocks": (1,), "deepstack_blocks": deepstack}
        out_width = adapter.spec.width if adapter.spec.pooled else 8
        parts[replace(adapter.spec, out_width=out_width, **shallow)] = adapter.record.parts
    for spec in parts:
        for padded in {True, spec.mlp_width == spec.padded_mlp_width}:
            yield Tower(parts[spec], WeightSource(spec, CPU, dtype, padded))


def launch_everything(gpu, dtype):
    """Yields, after each launch, the name of what was launched."""
    for tower in published_towers(dtype):
        spec, target = tower.spec, replace(tower.target(uses_triton=True), gpu=gpu)
        for stage in stages_of(target):
            case, launch_of = stage_case(stage, spec, target, CPU, 8)
            for name in applicable(stage, target):
                launch_of(name)(*case.inputs)
                yield f"{stage} {name}"

        choice = {stage: defaults(stage, target, 8)[0] for stage in stages_of(target)}
        kernels, table = kernels_for(target, choice), torch.zeros(3, 256, dtype=dtype)
        frame = _, side, _ = spec.smallest_frame
        picture = torch.zeros(1, 1, side * spec.patch, side * spec.patch, 3, dtype=torch.uint8)
        patches = torch.zeros(side**2, spec.patch_features, dtype=torch.uint8)
        for frames in (2,) if spec.tile else (3, 4):
            layout = LayoutFormat(spec, frames * spec.tokens(frame), frames)
            buffers = Buffers.allocate(layout, CPU, dtype)
            buffers.fill(
                [Item(picture, frame), Item(patches, frame)], [table], kernels, Transfer(CPU)
            )
            buffers.run(tower, kernels)
        yield "tower"


def describe(kernel, architecture):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", cubin.name], text=True)
        spilled = sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))
        ptx, code = kernel.asm["ptx"], []
        # Disassembling takes about as long as compiling, so do it only where a check needs it.
        if "wgmma" in ptx or (spilled and "mma" in ptx):
            command = [tools.nvdisasm.path, "-c", cubin.name]
            code = sass.parse(subprocess.run(command, capture_output=True, text=True).stdout)
    loops = sass.innermost_loops(code) if code else []
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": spilled,
        "loop_instructions": [len(loop) for loop in loops],
        "loop_spills": sum(map(sass.count_spills, loops)),
        "loop_blocking_loads": sum(x.opcode.startswith("LDG.") for loop in loops for x in loop),
        "serialised": sass.is_serialised(code),
        "hazards": sass.wgmma_hazards(code) if code and architecture == 90 else [],
        "wgmma": "wgmma.mma_async" in ptx,
        "tcgen05": "tcgen05.mma" in ptx,
        "pipelined": "cp.async" in ptx,
        "tma": "cp.async.bulk.tensor" in ptx,
        "tf32": "tf32" in ptx,
        "narrow_loads": len(re.findall(r"ld\.global(?:\.\w+)*?(?<!\.v[248])\.b16", ptx)),
    }


def main(architecture, *dtypes):
    architecture = int(architecture)
    triton.runtime.driver.set_active(AbsentGpu(architecture))
    flash_attention_3.find_flash_attention_3 = lambda: lambda q, k, v, segments, out: out
    launched, seen, launch = [], set(), JITFunction.run

    def compile_only(self, *args, grid, warmup, **settings):
        launched.append((launch(self, *args, grid=grid, warmup=True, **settings), settings))

    JITFunction.run = compile_only
    for dtype in dtypes:
        for candidate in launch_everything(GPUS[architecture], getattr(torch, dtype)):
            for kernel, settings in launched:
                if (dtype, kernel.hash) not in seen:
                    seen.add((dtype, kernel.hash))
                    record = {"dtype": dtype, "candidate": candidate, "settings": settings}
                    print(json.dumps(record | describe(kernel, architecture)), flush=True)
            launched.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
