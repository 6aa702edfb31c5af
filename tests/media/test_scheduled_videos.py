"""GLM-4V's videos, whose processors choose the frames by the video's duration."""

import shutil

import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from mm_encoder_graphs import VisionEncoder, transformers_inputs, vllm_video_embeds
from mm_encoder_graphs.adapters.base import transformers_release
from mm_encoder_graphs.media.sampling import Sampling, Timeline
from tests.support.media_files import write_video
from tests.support.media_jobs import encode
from tests.support.models import assert_matches
from tests.support.recipes import GLM_VIDEO
from tests.support.whole_checkpoints import clip

GENERATIONS = [transformers.Glm4vVideoProcessor, transformers.Glm46VVideoProcessor]


def metadata(total, rate):
    return VideoMetadata(total, rate, duration=total / rate)


def sampled(sampling, processor, timeline):
    samples = sampling.samples(processor, timeline)
    return [index for index, repeats in samples.items() for _ in range(1 + len(repeats))]


def steady(total, rate):
    return Timeline(total, rate, rate, None, 0)


@pytest.mark.parametrize("processor_class", GENERATIONS)
@pytest.mark.parametrize(("total", "rate"), [(7, 2), (75, 25), (105, 30), (1500, 24), (90_000, 30)])
def test_the_processors_own_frames_are_sampled(processor_class, total, rate):
    processor = processor_class()
    wanted = processor.sample_frames(metadata(total, rate)).tolist()
    assert sampled(Sampling(), processor, steady(total, rate)) == wanted


@pytest.mark.parametrize("processor_class", GENERATIONS)
def test_the_callers_options_apply_to_every_schedule(processor_class):
    processor, timeline = processor_class(), steady(250, 25)
    assert sampled(Sampling(fps=0.4), processor, timeline) == [0, 63, 125, 188]
    assert sampled(Sampling(fps=1, max_frames=4), processor, timeline) == [0, 75, 150, 225]
    assert sampled(Sampling(fps=100), processor, timeline) == list(range(250))
    assert len(sampled(Sampling(max_frames=6), processor, timeline)) == 6
    assert sampled(Sampling(), processor_class(do_sample_frames=False), timeline) == list(
        range(250)
    )
    assert set(sampled(Sampling(), processor, steady(1, 30))) == {0}


@pytest.mark.parametrize("processor_class", GENERATIONS)
def test_a_slide_show_is_sampled_evenly_in_time_however_long(processor_class):
    timeline = Timeline(3, 3e-9, 25, [0, 1e8, 9e8], 1e9)
    samples = sampled(Sampling(), processor_class(), timeline)
    shares = [samples.count(slide) / len(samples) for slide in range(3)]
    assert shares == pytest.approx([0.1, 0.8, 0.1], abs=0.01)


@pytest.mark.parametrize("model_type", ["glm4v", "glm46v"])
@torch.no_grad()
def test_a_file_matches_the_processor_and_goes_back_into_the_model(family, tmp_path, model_type):
    av = pytest.importorskip("av")
    saved = family(model_type)
    write_video(path := tmp_path / "a.mp4", clip(0, 25), rate=10)
    with av.open(path) as container:
        frames = [torch.from_numpy(x.to_ndarray(format="rgb24")) for x in container.decode(video=0)]
    text, video = (
        f"{GLM_VIDEO}What?",
        {"videos": [torch.stack(frames)], "video_metadata": [metadata(25, 10)]},
    )
    theirs = saved.processor(text=text, return_tensors="pt", **video)
    wanted = saved.model.get_video_features(theirs["pixel_values_videos"], theirs["video_grid_thw"])
    with VisionEncoder.from_pretrained(saved.folder, "cpu") as encoder:
        assert_matches(out := encoder.encode_videos([path]), wanted.pooler_output[0][None])
    with pytest.raises(ValueError, match="vLLM builds another prompt"):
        vllm_video_embeds(out)
    if transformers_release() >= (5, 18):
        ours = transformers_inputs(saved.processor, text, videos=out, model=saved.model)
        assert torch.equal(ours["input_ids"], theirs["input_ids"])
        logits = saved.model(**ours).logits
        torch.testing.assert_close(logits, saved.model(**theirs).logits, rtol=0, atol=1e-4)


def test_max_pixels_bounds_each_frame_and_decoded_frames_are_all_kept(family):
    with VisionEncoder.from_pretrained(family("glm4v").folder, "cpu") as encoder:
        assert encoder.encode_videos([clip(0, 5)]).grid_thw.tolist() == [[3, 4, 6]]
        out = encoder.encode_videos([clip(0, 5)], max_pixels=3 * 28**2, max_frames=4)
    assert out.grid_thw.tolist() == [[2, 2, 4]]


def test_a_stored_video_is_not_reused_under_another_schedule(family, tmp_path, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", clip(0, 25), rate=10)
    settings = shutil.copytree(family("glm4v").folder, tmp_path / "model") / "processor_config.json"
    assert encode(settings.parent, "a.mp4") == encode(settings.parent, "a.mp4") == 0
    settings.write_text(settings.read_text().replace("Glm4vVideo", "Glm46VVideo"))
    assert encode(settings.parent, "a.mp4") == 1
