"""How other code in the process can disturb real CUDA graphs. The tape cannot model any of it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from tests.support.media_files import noise
from tests.support.models import errors, expected, random_pixels, stacked

pytestmark = pytest.mark.gpu

INVALIDATE_A_CAPTURE = """
import torch
from mm_encoder_graphs.engine.recorders import CudaRecorder

x = torch.zeros(4, device="cuda")
recorder = CudaRecorder(x.device)
try:
    recorder.record(lambda: (x.add_(1), torch.cuda.current_stream().synchronize()))
except RuntimeError:
    print("voided")
recorder.release()
print(bool(torch.rand(4, device="cuda").isfinite().all()))
replay = CudaRecorder(x.device).record(lambda: x.add_(1))
x.zero_()
replay()
print(int(x.sum()))
"""

FREE_THE_WORKSPACES = """
import torch
from mm_encoder_graphs import CaptureConfig, VisionEncoder

config = CaptureConfig(token_budgets=[8, 64], recorder="cuda")
encoder = VisionEncoder.from_pretrained("random:qwen3.5-0.8b", "cuda", capture=config)
pixels = torch.randn(24, 1536)
before = encoder(pixels, [(1, 4, 6)]).embeddings
torch._C._cuda_clearCublasWorkspaces()
torch.cuda.empty_cache()
bystander = torch.ones(1 << 26, device="cuda")
print(torch.equal(encoder(pixels, [(1, 4, 6)]).embeddings, before), bool((bystander == 1).all()))
"""


def printed_by(program):
    """Runs the program in its own process, since a failure would leave CUDA unusable."""
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).split()


def test_an_invalidated_capture_leaves_the_process_usable():
    assert printed_by(INVALIDATE_A_CAPTURE) == ["voided", "True", "4"]


def test_replays_survive_the_freeing_of_cublas_workspaces():
    assert printed_by(FREE_THE_WORKSPACES) == ["True", "True"]


def test_start_up_accepts_an_application_that_wants_tf32(checkpoint):
    config, grids = CaptureConfig(token_budgets=[16], recorder="cuda"), [(1, 4, 6)]
    folder, pixels = checkpoint("qwen2_vl"), random_pixels("qwen2_vl", grids)
    torch.set_float32_matmul_precision("high")
    try:
        with VisionEncoder.from_pretrained(folder, "cuda", "fp32", "triton", config) as encoder:
            out = encoder(pixels, grids)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert errors(stacked(out), expected("qwen2_vl", pixels, grids)).max() < 1e-2


@pytest.mark.parametrize("count", [1, 2])
def test_a_result_is_ready_whatever_stream_a_generator_yields_on(checkpoint, count, set_threads):
    set_threads(1)  # or the generator would end before the first round
    config, side = CaptureConfig(token_budgets=[16], recorder="cuda"), torch.cuda.Stream()

    def pictures(first_seed):
        with torch.cuda.stream(side):
            torch.cuda._sleep(500_000_000)
            yield from (noise(first_seed + n, 56, 56) for n in range(count))

    with VisionEncoder.from_pretrained(checkpoint("qwen2_vl"), "cuda", capture=config) as encoder:
        encoder._scheduler._direct_round_tokens = 1
        wanted = encoder.encode_images(list(pictures(0))).embeddings
        # A stream's first allocations, and a kernel's first launch, may wait for the device.
        assert not torch.equal(encoder.encode_images(pictures(10)).embeddings, wanted)
        torch.cuda.synchronize()
        assert torch.equal(encoder.encode_images(pictures(0)).embeddings, wanted)
