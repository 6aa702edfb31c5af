import dataclasses
import json
import logging
import math
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from fractions import Fraction

import numpy as np
import pytest
import torch

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from mm_encoder_graphs.bench.reference import transformers_tower
from tests.support.media_files import clip
from tests.support.models import (
    FAMILIES,
    MODEL_TYPES,
    assert_matches,
    encode_and_check,
    errors,
    expected,
    random_pixels,
    stacked,
    stock_tower,
    tiny_model,
)


def random_mix(seed, longest_side):
    pick = random.Random(seed)
    sides = range(2, longest_side + 1, 2)
    frames = [1, pick.randint(2, 3), *pick.choices([1, 1, 2, 4], k=pick.randint(0, 3))]
    return [(t, pick.choice(sides), pick.choice(sides)) for t in pick.sample(frames, len(frames))]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_random_mixes_match_transformers_on_torch_kernels(make_encoder, model_type):
    encoder = make_encoder(model_type, "torch", token_budgets=[8, 40, 100])
    for seed in range(6):
        encode_and_check(encoder, random_mix(seed, 24), seed)
    assert encoder.stats().replays > 6
    assert encoder.stats().eager_items > 0


@pytest.mark.parametrize(
    "model_type", [*FAMILIES, pytest.param("qwen3_5", marks=pytest.mark.exhaustive)]
)
def test_random_mixes_match_transformers_on_triton_kernels(make_encoder, model_type):
    encoder = make_encoder(model_type, "triton", token_budgets=[40])
    for seed in range(2):
        encode_and_check(encoder, random_mix(seed, 12), seed)
    assert encoder.stats().replays >= 2
    assert encoder.stats().eager_items == 0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kernels", ["torch", "fastest"])
@pytest.mark.usefixtures("no_start_up_check")
def test_bf16_is_as_close_to_fp32_as_transformers_own(make_encoder, device, family, kernels):
    dtype = torch.bfloat16
    if kernels == "fastest":  # the interpreter has no bf16, but rounds fp16 at the same places
        kernels, dtype = "triton", torch.bfloat16 if device == "cuda" else torch.float16
    encoder = make_encoder(family, kernels, dtype, token_budgets=[64])
    grids = [(1, 10, 14), (2, 4, 10)]
    pixels = random_pixels(family, grids)
    weights = stock_tower(family).state_dict().items()
    theirs = transformers_tower(encoder.adapter, weights, encoder.device, dtype)

    exact, out = expected(family, pixels, grids), encoder(pixels, grids)
    ours, allowed = errors(stacked(out), exact), errors(expected(theirs, pixels, grids), exact)
    assert out.embeddings.dtype == dtype
    assert ours.mean() <= 1.5 * allowed.mean()
    assert ours.max() <= 1.5 * allowed.max()


def test_cpu_defaults_are_fp32_unpadded_and_without_graphs(checkpoint):
    with VisionEncoder.from_pretrained(checkpoint("qwen3_vl"), device="cpu") as encoder:
        out = encode_and_check(encoder, [(1, 6, 10), (2, 2, 2)])
        assert (out.embeddings.dtype, encoder.budgets) == (torch.float32, [])
        assert dataclasses.astuple(encoder.stats()) == (0, 0, 2, 17, 0, 0, 0, 0, 0)


def test_stats_leave_out_start_up_and_are_frozen(make_encoder):
    encoder = make_encoder("qwen2_vl", token_budgets=[8, 16])
    start = encoder.stats()
    encode_and_check(encoder, [(1, 2, 10), (3, 6, 12)])
    assert dataclasses.astuple(start) == (2, 0, 0, 0, 0, 0, 0, 0, 0)
    assert dataclasses.asdict(encoder.stats()) == {
        "graphs": 2,
        "replays": 1,
        "eager_items": 1,
        "real_tokens": 59,
        "padded_tokens": 3,
        "stock_calls": 0,
        "cache_hits": 0,
        "cache_misses": 0,
        "cache_bytes": 0,
    }
    with pytest.raises(dataclasses.FrozenInstanceError):
        start.replays = 1


def test_info_says_what_runs(make_encoder, target):
    encoder = make_encoder("qwen2_vl", "torch", token_budgets=[3, 81, 85], max_items=8)
    kernels = dict.fromkeys(["qkv", "frame_attention", "proj", "mlp_up", "mlp_down"], "torch")
    assert json.loads(json.dumps(encoder.info())) == encoder.info()
    assert encoder.info() == {
        "model_type": "qwen2_vl",
        "device": "cuda:0" if target[0] == "cuda" else "cpu",
        "dtype": "float32",
        "kernels": "torch",
        "recorder": target[1],
        "tuning": None,
        "graphs": [
            {"budgets": [3], "capacity": 3, "kernels": kernels},
            {"budgets": [81, 85], "capacity": 88, "kernels": kernels},
        ],
    }
    encoder.close()
    assert (encoder.info()["recorder"], encoder.info()["graphs"]) == ("none", [])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"token_budgets": [8]}, "a frame of 9 tokens runs without a graph: the largest holds 8"),
        ({"token_budgets": [8, 1040]}, "pad it by 1,024 tokens or more"),
        ({"recorder": "none"}, "without a graph: the recorder is 'none'"),
    ],
)
def test_the_first_run_without_a_graph_says_why(make_encoder, caplog, settings, cause):
    encoder = make_encoder("qwen2_vl", **settings)
    with caplog.at_level(logging.INFO, "mm_encoder_graphs"):
        for grid in [(1, 6, 6), (1, 6, 8)]:
            encode_and_check(encoder, [grid])
    (line,) = (message for message in caplog.messages if "without a graph" in message)
    assert cause in line


def test_split_gives_each_item_its_own_result(make_encoder):
    grids = [(1, 4, 6), (2, 2, 4)]
    pixels = random_pixels("qwen3_vl", grids)
    image, video = make_encoder("qwen3_vl", token_budgets=[16])(pixels, grids).split()
    assert (image.grid_thw.tolist(), video.grid_thw.tolist()) == ([[1, 4, 6]], [[2, 2, 4]])
    assert_matches(image, expected("qwen3_vl", pixels[:24], grids[:1]))
    assert_matches(video, expected("qwen3_vl", pixels[24:], grids[1:]))


def test_every_form_of_input_gives_one_result(make_encoder, device):
    encoder, grids = make_encoder("qwen2_vl", token_budgets=[8]), [(1, 4, 6), (1, 4, 4)]
    pixels = random_pixels("qwen2_vl", grids)
    wanted = expected("qwen2_vl", pixels, grids)
    for given in [
        (pixels.view(-1, 3, 2, 14, 14), torch.tensor(grids)),
        (pixels.to(device), torch.tensor(grids, device=device, dtype=torch.int32)),
        (pixels.double().T.contiguous().T, [list(grid) for grid in grids]),
        (pixels.numpy(), np.array(grids)),
        (pixels.clone().requires_grad_(), list(torch.tensor(grids))),
    ]:
        assert_matches(encoder(*given), wanted)


@pytest.mark.parametrize("made_in_inference_mode", [False, True])
def test_the_callers_modes_change_nothing(make_encoder, device, made_in_inference_mode):
    with torch.inference_mode(made_in_inference_mode), torch.autocast(device, torch.bfloat16):
        encoder = make_encoder("qwen3_vl", "torch", token_budgets=[8])
    grids = [(1, 4, 6), (1, 6, 6)]
    pixels = random_pixels("qwen3_vl", grids)
    wanted = expected("qwen3_vl", pixels, grids)
    for mode in (
        torch.inference_mode(),
        torch.autocast(device, torch.bfloat16),
        torch.device(device),
    ):
        with mode:
            out = encoder(pixels, grids)
        assert_matches(out, wanted)
    assert not encoder(pixels, grids).embeddings.is_inference()


@pytest.mark.parametrize(
    ("pixels", "grids", "message"),
    [
        ((16, 1176), [(1, 2, 2), (1, 3, 4)], r"item 1 has grid \(1, 3, 4\).*multiples of 2"),
        ((0, 1176), [(0, 2, 2)], r"item 0 has grid \(0, 2, 2\).*positive"),
        ((4, 1176), [(1, -2, -2)], r"item 0 has grid \(1, -2, -2\).*positive"),
        ((4, 1176), [(1, 2**32, 2**32)], "item 0 .* over the limit of 65,536"),
        ((4, 1176), [(2**62 + 1, 2, 2)], rf"4 rows.*item 0, with grid \({2**62 + 1}, 2, 2\)"),
        ((10, 1176), [(1, 2, 2), (1, 2, 4)], "10 rows, but grid_thw describes 12: item 1"),
        ((16, 1176), [(1, 2, 2)], "16 rows, but grid_thw describes 4"),
        ((4, 1176), [], "4 rows, but grid_thw describes 0"),
        ((4, 1536), [(1, 2, 2)], r"shape \[4, 1536\].*\[rows, 1176\]"),
        ((4, 2, 3, 14, 14), [(1, 2, 2)], r"\[rows, 3, 2, 14, 14\]"),
        ((), [(1, 2, 2)], r"shape \[\]"),
        ((4, 1176), [(2, 2)], "item 0: grid_thw needs three integers"),
        ((4, 1176), [1, 2, 2], "item 0: grid_thw needs three integers"),
        ((4, 1176), [(1.0, 2.5, 2.0)], "item 0: grid_thw needs three integers"),
        ((4, 1176), 4, "grid_thw must have one"),
        (torch.zeros(4, 1176, dtype=torch.int64), [(1, 2, 2)], "floats or raw uint8"),
        ("photo.png", [(1, 2, 2)], "must be a tensor"),
    ],
)
@pytest.mark.usefixtures("no_start_up_check")
def test_a_wrong_call_raises_and_touches_nothing(make_encoder, pixels, grids, message):
    encoder = make_encoder("qwen2_vl", token_budgets=[8])
    buffers = encoder.engine.graphs[0].buffers
    before = buffers.pixels.clone(), buffers.layout.clone()
    with pytest.raises(ValueError, match=message):
        encoder(torch.ones(pixels) if isinstance(pixels, tuple) else pixels, grids)
    torch.testing.assert_close((buffers.pixels, buffers.layout), before, rtol=0, atol=0)
    encode_and_check(encoder, [(1, 4, 4)])


def test_an_empty_batch_gives_an_empty_result(make_encoder):
    encoder = make_encoder("qwen3_vl", token_budgets=[8])
    no_grids = torch.empty(0, 3, dtype=torch.int64)
    for out in (
        encoder(torch.empty(0, 1536), []),
        encoder(torch.empty(0), no_grids),
        encoder.encode_images([]),
        encoder.encode_videos([]),
    ):
        assert stacked(out).shape == (3, 0, 64)
        assert (out.grid_thw.shape, out.split()) == ((0, 3), [])


def test_threads_and_streams_get_their_own_results(make_encoder, device):
    encoder = make_encoder("qwen2_5_vl", token_budgets=[8, 32])
    calls = [(random_pixels("qwen2_5_vl", g := random_mix(s, 12), s), g) for s in range(24)]

    def call(arguments):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            return stacked(encoder(*arguments))

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(call, calls))
    for result, arguments in zip(results, calls, strict=True):
        assert errors(result, expected("qwen2_5_vl", *arguments)).max() <= 5e-5
    assert encoder.stats().real_tokens == sum(len(pixels) // 4 for pixels, _ in calls)


@pytest.mark.gpu
def test_a_call_with_a_host_grid_never_waits_and_keeps_no_hold_on_its_input(checkpoint):
    config, grids = CaptureConfig(token_budgets=[16], recorder="cuda"), [(1, 6, 10), (1, 8, 8)]
    pixels = random_pixels("qwen3_vl", grids)
    with VisionEncoder.from_pretrained(checkpoint("qwen3_vl"), "cuda", capture=config) as encoder:
        pinned = pixels.pin_memory()
        torch.cuda._sleep(10**8)  # behind a busy GPU, the allocators take all the blocks they need
        for _ in range(4):
            encoder(pinned, grids)
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        out = encoder(pinned, grids)
        assert not torch.cuda.current_stream().query()
        pinned.zero_()
        assert_matches(out, expected("qwen3_vl", pixels, grids))


def test_close_frees_everything_and_later_calls_say_so(make_encoder):
    encoder = make_encoder("qwen3_vl", token_budgets=[8])
    out = encode_and_check(encoder, [(1, 4, 4)])
    held = [encoder.engine.graphs[0].buffers.pixels, *encoder.engine.weights.values()]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in held]
    del held
    encoder.close()
    encoder.close()
    assert [storage for storage in storages if storage() is not None] == []
    assert out.embeddings.isfinite().all()
    assert (encoder.stats().graphs, encoder.stats().replays, encoder.budgets) == (0, 1, [])
    for call in (
        lambda: encoder(torch.ones(4, 1536), [(1, 2, 2)]),
        lambda: encoder.encode_images([]),
    ):
        with pytest.raises(RuntimeError, match="the encoder is closed"):
            call()


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.usefixtures("no_start_up_check")
def test_fp16_overflow_is_an_error_that_says_to_use_bf16(make_encoder, kernels):
    encoder = make_encoder("qwen2_5_vl", kernels, torch.float16, token_budgets=[8])
    grids = [(1, 2, 4), (1, 4, 4)]
    pixels = random_pixels("qwen2_5_vl", grids)
    assert (
        errors(stacked(encoder(pixels, grids)), expected("qwen2_5_vl", pixels, grids)).max() < 1e-2
    )

    spoiled = pixels.clone()
    spoiled[0] = torch.nan
    bad, good = encoder(spoiled, grids).split()
    assert bad.embeddings.isnan().all()
    assert good.embeddings.isfinite().all()

    name = "blocks.2.mlp.down_proj.weight"
    encoder.load_weights([(name, stock_tower("qwen2_5_vl").state_dict()[name] * 1e5)])
    assert encoder.engine.weights[name].isfinite().all()
    with pytest.raises(ValueError, match=r"item 0 overflows float16.*use bf16"):
        encoder(pixels, grids)


def test_capture_needs_every_weight(checkpoint):
    with VisionEncoder.from_pretrained(checkpoint("qwen2_vl"), "cpu") as loaded:
        encoder = VisionEncoder(loaded.adapter, loaded.preprocessor, loaded.device, loaded.dtype)
    *most, last = stock_tower("qwen2_vl").state_dict().items()
    encoder.load_weights(most)
    with pytest.raises(ValueError, match=last[0]):
        encoder.capture()
    with pytest.raises(RuntimeError, match="not ready"):
        encoder.encode_images([])
    encoder.load_weights([last])
    encoder.capture()
    encode_and_check(encoder, [(1, 4, 4)])


def test_videos_are_timed_by_their_frame_rate(make_encoder):
    encoder = make_encoder("qwen3_vl", token_budgets=[16])
    clips = [torch.zeros(frames, 64, 64, 3, dtype=torch.uint8) for frames in (3, 2)]
    out = encoder.encode_videos(iter(clips), frame_rate=[2, Fraction(1, 4)])
    assert [video.timestamps.tolist() for video in out.split()] == [[0, 0.5, 1], [0, 4]]
    assert out.timestamps.tolist() == [0, 0.5, 1, 0, 4]
    assert encoder.encode_videos(clips, frame_rate=4).timestamps.tolist() == [0, 0.25, 0.5, 0, 0.25]
    assert encoder.encode_videos(clips).timestamps is None
    assert encoder.encode_images(clips[0]).timestamps is None

    assert encoder.encode_videos(clips, frame_rate=np.float32(10)).timestamps[1] == 0.1
    fewer = dataclasses.replace(out, grid_thw=torch.tensor([[3, 4, 4]]))
    assert [video.timestamps for video in fewer.split()] == [None]

    with pytest.raises(ValueError, match="item 0: it is already prepared"):
        encoder.encode_videos(encoder.preprocessor.prepare_videos(clips), frame_rate=2)
    for rate in (0, -1, math.nan, math.inf, "30", True, [1, 0]):
        with pytest.raises(ValueError, match="frame_rate must be a positive number"):
            encoder.encode_videos(clips, frame_rate=rate)
    for rates in ([1], [1, 2, 3]):
        with pytest.raises(ValueError, match=f"frame_rate has {len(rates)} values"):
            encoder.encode_videos(clips, frame_rate=rates)


@pytest.mark.parametrize(
    ("family", "vision"),
    [
        ("qwen2_vl", {"rope_parameters": {"rope_type": "axial", "rope_theta": 100.0}}),
        ("qwen2_vl", {"hidden_act": "gelu_new"}),
        ("qwen3_vl", {"deepstack_visual_indexes": [1, 1, 7]}),
        ("qwen3_vl", {"spatial_merge_size": 1}),
    ],
    ids=["rope_theta", "gelu_new", "unused deepstack mergers", "no merging"],
)
def test_unusual_configs_match_transformers(tmp_path, device, family, vision):
    (model := tiny_model(family, **vision)).save_pretrained(tmp_path)
    merge = model.config.vision_config.spatial_merge_size
    grids = [(1, h * merge, w * merge) for h, w in [(3, 5), (1, 4), (4, 1)]]
    pixels = random_pixels(family, grids)
    capture = CaptureConfig(recorder="none")
    with VisionEncoder.from_pretrained(tmp_path, device, "fp32", "torch", capture) as encoder:
        assert_matches(encoder(pixels, grids), expected(model.model.visual, pixels, grids))


@pytest.mark.parametrize("grid", [(1, 3, 4), (1, 4, 3)])
def test_either_side_of_a_grid_must_be_whole_tokens(make_encoder, grid):
    encoder = make_encoder("qwen2_vl", token_budgets=[8])
    with pytest.raises(ValueError, match="h and w must be multiples of 2"):
        encoder(random_pixels("qwen2_vl", [grid]), [grid])


def test_fp16_overflow_in_one_deepstack_level_beside_an_item_with_nan_is_an_error(make_encoder):
    encoder = make_encoder("qwen3_vl", "torch", torch.float16, token_budgets=[8])
    name = "deepstack_merger_list.1.linear_fc2.weight"
    encoder.load_weights([(name, torch.full_like(stock_tower("qwen3_vl").state_dict()[name], 6e4))])
    pixels = random_pixels("qwen3_vl", grids := [(1, 2, 4), (1, 4, 4)])
    pixels[0] = torch.nan
    with pytest.raises(ValueError, match="item 1 overflows float16"):
        encoder(pixels, grids)


@pytest.mark.parametrize(
    ("bounds", "side"), [({"min_pixels": 448**2}, 32), ({"max_pixels": 56**2}, 4)]
)
def test_a_calls_pixel_bounds_resize_its_videos(make_encoder, bounds, side):
    encoder = make_encoder("qwen2_vl", recorder="none")
    out = encoder.encode_videos([clip(2, 112, 112)], **bounds)
    assert out.grid_thw.tolist() == [[1, side, side]]


def test_a_result_has_timestamps_only_if_every_item_has(make_encoder):
    encoder = make_encoder("qwen2_vl", recorder="none")
    out = encoder.encode_videos([clip(2)] * 2, frame_rate=[None, 2], max_pixels=56**2)
    untimed, timed = out.split()
    assert (out.timestamps, untimed.timestamps, timed.timestamps.tolist()) == (None, None, [0, 0.5])
