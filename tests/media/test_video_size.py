"""How many frames and tokens a video gets."""

import numpy as np
import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.media.preprocess import Preprocessor
from mm_encoder_graphs.media.resizing import Resizer
from mm_encoder_graphs.media.sampling import Sampling
from tests.support.media_files import clip, write_video

PUBLISHED = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}
SMALL_BUDGET = PUBLISHED | {"max_video_tokens": 100}  # of which a video gets 90


def preprocessor(settings, model_type="qwen2_5_vl", **pixels):
    return Preprocessor(adapter_for(model_type, {}), None, settings, **pixels)


def tokens(video):
    return int(np.prod(video.grid)) // 4


def test_30_seconds_of_1080p_stay_within_qwens_budget(monkeypatch, warnings):
    monkeypatch.setattr(Resizer, "_resize", lambda self, picture, size: picture[:1, :1])
    # On the meta device, the frames take no memory.
    empty = torch.empty
    monkeypatch.setattr(
        torch, "empty", lambda *shape, **kw: empty(*shape, **kw | {"device": "meta"})
    )
    frames = torch.zeros(1, 1080, 1920, 3, dtype=torch.uint8).expand(768, -1, -1, -1)
    assert tokens(preprocessor(PUBLISHED).prepare_videos([frames])[0]) == 384 * 12 * 23 <= 115_200
    [warning] = warnings()
    assert warning.startswith("item 0: 276,480 tokens pass Qwen's budget of 115,200")


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl"])
@pytest.mark.parametrize(("frames", "is_capped"), [(6, False), (7, True), (8, True), (20, True)])
def test_a_clip_over_the_budget_is_transformers_capped_one(model_type, frames, is_capped, warnings):
    video = clip(frames, 140, 168)  # 30 tokens for each pair of frames
    ours = preprocessor(SMALL_BUDGET, model_type).prepare_videos([video])[0]
    stock = transformers.Qwen2VLVideoProcessor(**SMALL_BUDGET, cap_pixels_per_frame=is_capped)
    assert [list(ours.grid)] == stock([video], return_tensors="pt")["video_grid_thw"].tolist()
    assert (ours.grid[1:] != (10, 12), len(warnings())) == (is_capped, is_capped)


def test_a_setting_or_another_model_keeps_its_size(warnings):
    video, bound = clip(20, 140, 168), {"max_pixels": 10**6}
    made = [
        preprocessor(SMALL_BUDGET, **bound).prepare_videos([video])[0],
        *preprocessor(SMALL_BUDGET).prepare_videos([video], **bound),
        preprocessor(SMALL_BUDGET | {"cap_pixels_per_frame": False}).prepare_videos([video])[0],
    ]
    assert [tokens(each) for each in made] == [300] * 3
    qwen3 = preprocessor({"max_video_tokens": 1, **PUBLISHED}, "qwen3_vl")
    assert qwen3.prepare_videos([video])[0].grid == (10, 8, 10)
    omni = preprocessor(SMALL_BUDGET, "qwen2_5_omni")
    assert tokens(omni.prepare_videos([video])[0]) > 300  # its own size enlarges these frames
    assert (
        tokens(
            preprocessor(SMALL_BUDGET | {"cap_pixels_per_frame": True}).prepare_videos([video])[0]
        )
        <= 90
    )
    assert not warnings()


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_vl"])
@pytest.mark.parametrize("count", [16, 15])
def test_a_checkpoints_frame_count(model_type, count):
    settings = {"num_frames": count, "fps": None, "do_sample_frames": True}
    processor = preprocessor(settings, model_type).video_processor
    stock = processor.sample_frames(VideoMetadata(300, 30), num_frames=count).tolist()
    assert Sampling().indices(processor, 300, 30) == stock
    assert len(stock) == (count if model_type == "qwen3_vl" else 16)
    assert Sampling().indices(processor, 9, 30) == list(range(9))
    assert len(Sampling(max_frames=6).indices(processor, 300, 30)) == 6
    assert len(Sampling(fps=4).indices(processor, 300, 30)) == 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 1e308}, r"fps = 1e\+308 is outside the limits of 0.000001 and 1,000,000"),
        ({"fps": 10**400}, "is outside the limits"),
        ({"frame_rate": 5e-324}, "frame_rate = 5e-324 is outside the limits"),
        ({"fps": float("nan")}, "fps must be a positive number"),
        ({"max_frames": 2.5}, "max_frames must be a positive integer"),
        ({"min_pixels": 10**400}, "over the limit of 300,000,000 pixels"),
        ({"min_pixels": 9, "max_pixels": 8}, "min_pixels = 9 is above max_pixels = 8"),
        ({"min_pixels": 40_000_000}, "tokens in one video is over the limit of 4,194,304"),
    ],
)
def test_limits(options, message):
    with pytest.raises(ValueError, match=message):
        preprocessor(None).prepare_videos([clip(200, 28, 28)], **options)


def test_a_huge_upper_bound_only_means_no_bound():
    [video] = preprocessor(PUBLISHED).prepare_videos(
        [clip(4, 56, 56)], max_frames=10**400, max_pixels=10**400
    )
    assert video.grid == (2, 4, 4)


@pytest.mark.parametrize("limit", ["min_pixels", "max_pixels"])
@pytest.mark.parametrize("frames", [3, 4])
def test_a_frame_at_the_limit_keeps_its_size_in_a_clip_of_any_length(limit, frames):
    ours = preprocessor(None, "qwen3_vl", **{limit: 256 * 256})
    assert ours.prepare_videos([clip(frames, 256, 256)])[0].grid == (2, 16, 16)


def test_a_limit_on_each_frame_does_not_lift_the_checkpoints_limit_on_the_clip():
    settings = {"size": {"shortest_edge": 4096, "longest_edge": 4 * 64 * 64}}
    ours = preprocessor(settings, "qwen3_vl", max_pixels=128 * 128)
    assert ours.prepare_videos([clip(4, 128, 128)])[0].grid == (2, 4, 4)


@pytest.mark.parametrize(
    ("model_type", "settings", "count"),
    [
        ("qwen2_vl", {"num_frames": 4, "fps": None, "do_sample_frames": False}, 20),
        ("qwen2_5_vl", PUBLISHED, 20),
        ("qwen2_5_vl", {"fps": 1}, 10),
        ("qwen2_5_omni", None, 20),
        ("qwen3_vl", {"do_sample_frames": False}, 300),
    ],
)
def test_two_frames_a_second_unless_the_checkpoint_has_chosen(model_type, settings, count):
    processor = preprocessor(settings, model_type).video_processor
    assert len(Sampling().indices(processor, 300, 30)) == count


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl"])
def test_ten_seconds_of_720p_have_the_tokens_that_qwens_own_code_gives(path, model_type, warnings):
    frames = [np.zeros((720, 1280, 3), np.uint8)] * 30
    write_video(path, frames, rate=3)
    ours = Preprocessor(adapter_for(model_type, {}), PUBLISHED, PUBLISHED)
    assert tokens(ours.prepare_videos([path])[0]) == 7200
    assert ours.prepare_image(frames[0]).grid == (1, 52, 92)
    assert not warnings()


@pytest.mark.parametrize(
    ("for_images", "for_videos", "options", "count"),
    [
        (1_003_520, 1_003_520, {}, 720),
        (1_003_520, 12_845_056, {}, 720),
        (12_845_056, 1_003_520, {}, 1196),
        (200_704, 200_704, {}, 252),
        (12_845_056, 12_845_056, {"max_pixels": 12_845_056}, 1196),
    ],
)
def test_a_frames_limit_that_was_chosen_for_videos_holds(for_images, for_videos, options, count):
    sources = ({"min_pixels": 3136, "max_pixels": limit} for limit in (for_images, for_videos))
    ours = Preprocessor(adapter_for("qwen2_5_vl", {}), *sources)
    [video] = ours.prepare_videos([np.zeros((2, 720, 1280, 3), np.uint8)], **options)
    assert tokens(video) == count
