"""`vllm.LLM` with our tower gives transformers' answers, for every supported architecture."""

import pytest

from mm_encoder_graphs import VisionEncoder, vllm_image_embeds, vllm_video_embeds
from mm_encoder_graphs.output import save_output
from tests.support.accelerated import with_exhaustive
from tests.support.docs import code_blocks, write_example_files
from tests.support.models import FAMILIES, MODEL_TYPES
from tests.support.vllm_engine import engine, prompt_for
from tests.support.whole_checkpoints import VIDEO, Request, clip, picture

A, B = Request([picture(0)]), Request([picture(1)])


@pytest.fixture(scope="module", params=with_exhaustive(MODEL_TYPES, *FAMILIES))
def checkpoint(request, served):
    return served(request.param)


@pytest.fixture(scope="module")
def llm(checkpoint, profile):
    with engine(checkpoint, profile, enable_mm_embeds=True) as started:
        yield started


def test_start_up_logs_one_line_and_no_warning(llm, checkpoint):
    (line,) = [line for line in llm.logged("INFO") if " ready in " in line]
    for fact in (checkpoint.model_type, "torch kernels", "budgets [16, 64]", "MiB", " s: "):
        assert fact in line
    assert llm.logged("WARNING") == []


def test_each_image_is_a_replay_and_gives_its_own_answer(llm, checkpoint):
    assert checkpoint.answer(A).tokens != checkpoint.answer(B).tokens
    for request in (A, B, A):
        before = llm.stats()
        llm.answers(request)[0].assert_equals(checkpoint.answer(request))
        assert llm.stats()["replays"] == before["replays"] + 1
        assert llm.stats()["eager_items"] == before["eager_items"]


def test_the_manuals_offline_example(llm, checkpoint, tmp_path, monkeypatch):
    write_example_files(tmp_path, checkpoint.folder)
    monkeypatch.chdir(tmp_path)
    offline, _ = code_blocks("docs/serving.md")
    before = llm.stats()
    exec(offline, {"llm": llm.llm})
    assert llm.stats() == before  # both prompts were answered without the engine's tower


def test_video(llm, checkpoint):
    request, before = Request(video=clip(2)), llm.stats()
    llm.answers(request)[0].assert_equals(checkpoint.answer(request))
    assert llm.stats()["replays"] > before["replays"]


def test_a_mixed_batch_with_an_image_beyond_the_largest_graph(llm, checkpoint):
    requests = [
        Request([picture(3, 64, 32), picture(4, 288, 288), picture(5, 32, 224)]),
        Request([picture(6)], clip(7)),
        Request(),
    ]
    before = llm.stats()
    for answer, request in zip(llm.answers(*requests), requests, strict=True):
        answer.assert_equals(checkpoint.answer(request))
    assert llm.stats()["eager_items"] == before["eager_items"] + 1


def test_a_frame_over_the_encoders_own_limit_is_served(llm, checkpoint, monkeypatch):
    monkeypatch.setattr("mm_encoder_graphs.media.limits.MAX_FRAME_TOKENS", 70)
    request, before = Request([picture(13, 288, 288)]), llm.stats()
    llm.answers(request)[0].assert_equals(checkpoint.answer(request))
    assert llm.stats()["real_tokens"] > before["real_tokens"] + 70


def test_precomputed_embeddings_skip_the_tower(llm, checkpoint, tmp_path):
    request, before = Request([picture(8), picture(9, 128, 64)]), llm.stats()
    with VisionEncoder.from_pretrained(checkpoint.folder, "cpu") as encoder:
        result = encoder.encode_images(request.images)
    save_output(tmp_path / "result.safetensors", result)
    for source in (result, tmp_path / "result.safetensors"):
        prompt = {"prompt": request.text, "multi_modal_data": {"image": vllm_image_embeds(source)}}
        llm.generate([prompt])[0].assert_equals(checkpoint.answer(request))
    assert llm.stats() == before


def test_precomputed_videos_skip_the_tower(llm, checkpoint, tmp_path):
    # At this rate Qwen2.5-VL's positions are not those that vLLM assumes without one.
    request, before = Request(video=clip(10), fps=1), llm.stats()
    with VisionEncoder.from_pretrained(checkpoint.folder, "cpu") as encoder:
        result = encoder.encode_videos([request.video], frame_rate=request.fps)
    save_output(tmp_path / "result.safetensors", result)
    for source in (result, tmp_path / "result.safetensors"):
        prompt = {"prompt": request.text, "multi_modal_data": {"video": vllm_video_embeds(source)}}
        llm.generate([prompt])[0].assert_equals(checkpoint.answer(request))
    assert llm.stats() == before


def test_precomputed_videos_of_unequal_length_answer_as_their_frames_do(llm, checkpoint):
    requests = [Request(video=clip(11, 6), fps=0.5), Request(video=clip(12, 4), fps=3)]
    with VisionEncoder.from_pretrained(checkpoint.folder, "cpu") as encoder:
        result = encoder.encode_videos([r.video for r in requests], frame_rate=[0.5, 3])
    frames = [prompt_for(request)["multi_modal_data"]["video"] for request in requests]
    actual, wanted = llm.generate(
        [
            {"prompt": f"See {VIDEO} and {VIDEO}", "multi_modal_data": {"video": videos}}
            for videos in (vllm_video_embeds(result), frames)
        ]
    )
    actual.assert_equals(wanted)


def test_the_dummy_inputs_of_the_memory_profile(llm):
    before = llm.stats()
    llm.llm.collective_rpc(lambda worker: worker.model_runner.profile_run())
    assert llm.stats()["real_tokens"] > before["real_tokens"]
