import pytest
import torch

from mm_encoder_graphs.kernels import attention, torch_attention
from mm_encoder_graphs.kernels.registry import CANDIDATES, applicable
from mm_encoder_graphs.kernels.segments import Segments, cut_tiles
from mm_encoder_graphs.kernels.target import Gpu, Target
from tests.support.attention import attend, in_fp64, offsets_of
from tests.support.kernels import (
    assert_rounds_to,
    each_device_and_dtype,
    every_candidate,
    interpreted,
    randn,
)

FRAMES = CANDIDATES["frame_attention"]
each_head_dim = pytest.mark.parametrize("head_dim", [64, 72, 80, 128])


def check_with_padding(device, dtype, run, lengths, heads, head_dim):
    qkv = randn(device, dtype, sum(lengths) + 20, 3, heads, head_dim)
    qkv[sum(lengths) :] = torch.nan
    out = attend(run, qkv, lengths)
    assert_rounds_to(out[: sum(lengths)], in_fp64(qkv, lengths)[: sum(lengths)])
    assert (out[sum(lengths) :] == 0).all()


@every_candidate("frame_attention")
@each_head_dim
def test_attention_within_frames_and_zero_on_padding(device, dtype, run, head_dim):
    check_with_padding(device, dtype, run, [4, 132, 64, 0, 0], 2, head_dim)


@every_candidate("window_attention")
def test_attention_within_windows(device, dtype, run):
    check_with_padding(device, dtype, run, [64, 16, 4, 0], 2, 80)


@every_candidate("frame_attention", "window_attention")
def test_nan_stays_in_its_segment_and_its_head(device, dtype, run):
    lengths = [12, 8, 12]
    qkv = randn(device, dtype, 32, 3, 2, 72)
    clean = attend(run, qkv, lengths)
    qkv[12:20] = qkv[:, :, 1] = torch.nan
    out = attend(run, qkv, lengths)
    assert out[12:20].isnan().all()
    assert torch.equal(out[:12, 0], clean[:12, 0])
    assert torch.equal(out[20:, 0], clean[20:, 0])


def with_shifted_logits(qkv, keys, nats):
    """Sets the first column of q and k so that every query's logit for `keys` rises by `nats`."""
    qkv[:, 0, :, 0], qkv[:, 1, :, 0] = 8, 0
    qkv[keys, 1, :, 0] = nats * qkv.shape[-1] ** 0.5 / 8
    return qkv


@every_candidate("frame_attention")
@pytest.mark.parametrize("nats", [100, 115, 400])
@pytest.mark.parametrize("key", [3, 66], ids=["first tile", "last tile"])
def test_logits_hundreds_of_nats_apart(device, dtype, run, nats, key):
    qkv = with_shifted_logits(randn(device, dtype, 68, 3, 1, 72), key, nats)
    assert_rounds_to(attend(run, qkv, [68]), in_fp64(qkv, [68]))


@interpreted
@pytest.mark.parametrize(
    ("nats", "value", "flags"),
    [(0, 1, [0, 0]), (100, 1, [0, 0]), (115, 1, [1, 0]), (400, 1, [1, 0]), (100, 1e20, [1, 0])],
)
def test_only_tiles_that_overflow_are_repeated(monkeypatch, nats, value, flags):
    launch, seen = attention.attend_tiles, []

    def noting(qkv, table, loop, sizes, overflowed, out):
        if loop == "last-tile":
            seen.extend(overflowed[0].tolist())
            out[:, 1] = 7
        launch(qkv, table, loop, sizes, overflowed, out)

    monkeypatch.setattr(attention, "attend_tiles", noting)
    qkv = randn("cpu", torch.float32, 68, 3, 2, 64)
    with_shifted_logits(qkv[:, :, :1], 3, nats)[3, 2] *= value
    out = attend(FRAMES["fixed-max-128x64"].run, qkv, [68])
    assert seen == flags
    assert_rounds_to(out[:, 0], in_fp64(qkv, [68])[:, 0])
    assert (out[:, 1] == 7).all()


@each_device_and_dtype
def test_more_tiles_than_programs(device, dtype):
    qkv = randn(device, dtype, 80, 3, 1, 64)
    out = attend(FRAMES["last-tile-32x32"].run, qkv, [4] * 20)
    assert_rounds_to(out, in_fp64(qkv, [4] * 20))


def tiles_of(offsets, rows, tile_rows):
    starts = offsets.tolist()
    ends, key_ends = [*starts[1:], rows], [*starts[1:], starts[-1]]
    return [
        [query, end, start, key_end]
        for start, end, key_end in zip(starts, ends, key_ends, strict=True)
        for query in range(start, end, tile_rows)
    ]


@each_device_and_dtype
@pytest.mark.parametrize(
    ("lengths", "padding"),
    [([64], 0), ([0, 0], 70), ([4] * 127, 4), ([4] * 128, 4), ([200, 0, 65, *[8] * 300], 129)],
)
def test_tile_table(device, dtype, lengths, padding):
    offsets, rows = offsets_of(lengths, device), sum(lengths) + padding
    table = cut_tiles(offsets, rows, 64).cpu()
    assert table[1 : 1 + table[0, 0]].tolist() == tiles_of(offsets, rows, 64)


def candidates_on_this_gpu(head_dim):
    gpu = Gpu.of(torch.device("cuda", 0))
    target = Target(gpu, torch.bfloat16, True, 16 * head_dim, head_dim, 0)
    return {name: FRAMES[name].run for name in applicable("frame_attention", target)}


@pytest.mark.gpu
def test_a_frame_of_the_largest_published_size():
    qkv = randn("cuda", torch.bfloat16, 65536, 3, 16, 80)
    q, k, v = qkv[:, :, -1].double().unbind(1)
    for run in candidates_on_this_gpu(80).values():
        out = attend(run, qkv, [65536])
        assert_rounds_to(out[-64:, -1], (q[-64:] @ k.T / 80**0.5).softmax(-1) @ v)


@pytest.mark.gpu
@each_head_dim
def test_a_full_gpu_gives_the_same_bits_every_time(head_dim):
    """A race in the compiled pipeline shows only once programs compete for a multiprocessor."""
    lengths = [1000, 64, 260] * 6
    qkv = randn("cuda", torch.bfloat16, sum(lengths), 3, 16, head_dim)
    for name, run in candidates_on_this_gpu(head_dim).items():
        first = attend(run, qkv, lengths)
        assert all(torch.equal(attend(run, qkv, lengths), first) for _ in range(50)), name


@pytest.mark.parametrize(
    "operator", [torch_attention.flash_attention, torch_attention.efficient_attention]
)
def test_cuda_operators_accept_our_arguments(operator):
    q, k, v = torch.empty(40, 3, 2, 72, dtype=torch.bfloat16, device="meta").unbind(1)
    offsets = torch.empty(5, dtype=torch.int32, device="meta")
    assert operator(q, k, v, Segments(offsets, 40)).shape == q.shape


@interpreted
def test_a_softmax_denominator_that_overflows_alone_is_repeated():
    """Each of the first tile's weights fits fp32, as does their product with the values."""
    qkv = 1e-12 * randn("cpu", torch.float32, 68, 3, 1, 64)
    qkv[:, 0, :, 0], qkv[:64, 1, :, 0] = 8, 128
    out = attend(CANDIDATES["frame_attention"]["fixed-max-64x64"].run, qkv, [68])
    assert_rounds_to(out, in_fp64(qkv, [68]))


def test_torchs_efficient_attention_gets_no_row_offset_past_int32(monkeypatch):
    strides = []

    def operator(q, k, *rest):
        strides.append(k.stride(1))
        return (q,)

    def attend(rows):
        q, k, v = torch.empty(rows, 3, 16, 80, device="meta").unbind(1)
        torch_attention.efficient_attention(q, k, v, Segments(torch.tensor([0, rows]), rows))

    monkeypatch.setattr(torch.ops.aten, "_efficient_attention_forward", operator)
    attend(559_240)
    attend(559_241)
    assert strides == [3 * 1280, 1280]
    with pytest.raises(ValueError, match="2,000,000 patches in a frame are too many"):
        attend(2_000_000)
