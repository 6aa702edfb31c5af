from itertools import accumulate, pairwise

import pytest
import torch

from mm_encoder_graphs.kernels import attention, torch_kernels, varlen
from mm_encoder_graphs.kernels.segments import Segments, cut_tiles, cut_tiles_reference
from tests.support.kernels import assert_rounds_to, everywhere, noise


def offsets_of(lengths, device):
    return torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32, device=device)


def attend(kernels, qkv, lengths):
    longest = {"short": max(lengths), "long": 4096, "torch": max(lengths)}[kernels]
    plan = attention.plan_attention
    if kernels == "torch":
        plan = torch_kernels(qkv.device).plan_attention
    out = torch.full_like(qkv[:, 0], torch.nan, memory_format=torch.contiguous_format)
    plan(Segments(offsets_of(lengths, qkv.device), longest), len(qkv), qkv.dtype)(qkv, out)
    return out


def exactly(qkv, lengths):
    out = torch.zeros_like(qkv[:, 0], dtype=torch.float64)
    for start, end in pairwise(accumulate(lengths, initial=0)):
        q, k, v = qkv[start:end].double().permute(1, 2, 0, 3)
        out[start:end] = ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(0, 1)
    return out


all_kernels = pytest.mark.parametrize("kernels", ["short", "long", "torch"])


@everywhere
@all_kernels
@pytest.mark.parametrize("head_size", [64, 72, 80])
def test_attention_within_segments_and_zero_on_padding(device, dtype, kernels, head_size):
    lengths = [4, 132, 64, 64, 0, 0]
    qkv = noise(device, dtype, sum(lengths) + 20, 3, 2, head_size)
    qkv[sum(lengths) :] = torch.nan
    out = attend(kernels, qkv, lengths)
    assert_rounds_to(out[: sum(lengths)], exactly(qkv, lengths)[: sum(lengths)])
    assert (out[sum(lengths) :] == 0).all()


@everywhere
@all_kernels
def test_nan_stays_in_its_segment_and_its_head(device, dtype, kernels):
    lengths = [12, 8, 12]
    qkv = noise(device, dtype, 32, 3, 2, 72)
    clean = attend(kernels, qkv, lengths)
    qkv[12:20] = qkv[:, :, 1] = torch.nan
    out = attend(kernels, qkv, lengths)
    assert out[12:20].isnan().all()
    assert torch.equal(out[:12, 0], clean[:12, 0])
    assert torch.equal(out[20:, 0], clean[20:, 0])


@everywhere
def test_more_tiles_than_programs(device, dtype):
    qkv = noise(device, dtype, 80, 3, 1, 64)
    assert_rounds_to(attend("short", qkv, [4] * 20), exactly(qkv, [4] * 20))


@everywhere
@pytest.mark.parametrize(
    ("lengths", "padding"),
    [([64], 0), ([0, 0], 70), ([4] * 127, 4), ([4] * 128, 4), ([200, 0, 65, *[8] * 300], 129)],
)
def test_tile_table(device, dtype, lengths, padding):
    offsets, rows = offsets_of(lengths, device), sum(lengths) + padding
    table = cut_tiles(offsets, rows, 64).cpu()
    assert table[1 : 1 + table[0, 0]].tolist() == cut_tiles_reference(offsets, rows, 64)


@pytest.mark.gpu
def test_a_frame_of_the_largest_published_size():
    qkv = noise("cuda", torch.bfloat16, 65536, 3, 16, 80)
    out = attend("long", qkv, [65536])
    q, k, v = qkv[:, :, -1].double().unbind(1)
    assert_rounds_to(out[-64:, -1], (q[-64:] @ k.T / 80**0.5).softmax(-1) @ v)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["short", "long"])
@pytest.mark.parametrize("head_size", [64, 72, 80])
def test_a_full_gpu_gives_the_same_bits_every_time(kernels, head_size):
    """A race in the compiled pipeline shows only once programs compete for a multiprocessor."""
    lengths = [1000, 64, 260] * 6
    qkv = noise("cuda", torch.bfloat16, sum(lengths), 3, 16, head_size)
    first = attend(kernels, qkv, lengths)
    assert all(torch.equal(attend(kernels, qkv, lengths), first) for _ in range(50))


@pytest.mark.parametrize("operator", [varlen.flash_attention, varlen.efficient_attention])
def test_cuda_operators_accept_our_arguments(operator):
    q, k, v = torch.empty(40, 3, 2, 72, dtype=torch.bfloat16, device="meta").unbind(1)
    offsets = torch.empty(5, dtype=torch.int32, device="meta")
    assert operator(q, k, v, Segments(offsets, 40)).shape == q.shape
