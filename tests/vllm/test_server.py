"""`vllm serve`, with the plug-in found through its entry point in every process."""

import json
import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from mm_encoder_graphs import VisionEncoder, load_output, vllm_image_embeds, vllm_video_embeds
from mm_encoder_graphs.cli import main
from tests.support.docs import code_blocks, write_example_files
from tests.support.servers import START_SECONDS
from tests.support.vllm_server import ARGUMENTS, VLLM, serve
from tests.support.whole_checkpoints import FPS, NEW_TOKENS, Request, clip, picture

A, B = Request([picture(0)]), Request([picture(1)])


def assert_precomputed_videos_work(server, checkpoint):
    request = Request(video=clip(5), fps=1)
    with VisionEncoder.from_pretrained(checkpoint.folder, "cpu") as encoder:
        result = encoder.encode_videos([request.video, clip(6, 6)], frame_rate=request.fps)
    parts = vllm_video_embeds(result, http=True)
    server.chat(parts[:1]).assert_equals(checkpoint.answer(request))
    assert len(server.chat(parts).tokens) == NEW_TOKENS
    assert "Error when parsing" not in server.log


class TestOneRank:
    @pytest.fixture(scope="class")
    @staticmethod
    def checkpoint(served):
        return served("qwen3_vl")

    @pytest.fixture(scope="class")
    @staticmethod
    def server(checkpoint, profile, tmp_path_factory):
        log = tmp_path_factory.mktemp("server") / "log"
        video = "--media-io-kwargs", json.dumps({"video": {"fps": FPS}})
        with serve(checkpoint, profile, log, "--enable-mm-embeds", *video) as started:
            yield started

    def test_a_cached_image_keeps_its_answer_after_another_replay(self, server, checkpoint):
        (before,) = server.replays()
        for request in (A, B, A):
            server.answer(request).assert_equals(checkpoint.answer(request))
        assert checkpoint.answer(A).tokens != checkpoint.answer(B).tokens
        assert server.replays() == [before + 2]  # the second A came from vLLM's encoder cache

    def test_concurrent_requests(self, server, checkpoint):
        requests = [
            Request([picture(10 * n + k, 32 * (1 + n), 96) for k in range(1 + n % 2)])
            for n in range(1, 9)
        ]
        with ThreadPoolExecutor(len(requests)) as pool:
            answers = list(pool.map(server.answer, requests))
        for answer, request in zip(answers, requests, strict=True):
            answer.assert_equals(checkpoint.answer(request))

    def test_video(self, server, checkpoint):
        request, (before,) = Request(video=clip(2)), server.replays()
        server.answer(request).assert_equals(checkpoint.answer(request))
        assert server.replays() == [before + 1]

    def test_files_from_the_encode_command(self, server, checkpoint, tmp_path):
        request, before = Request([picture(3), picture(4, 128, 64)]), server.replays()
        photos, out = tmp_path / "photos", tmp_path / "out"
        photos.mkdir()
        for index, image in enumerate(request.images):
            image.save(photos / f"{index}.png")
        assert not main(["encode", str(checkpoint.folder), str(photos), "--out", str(out)])
        files = sorted(out.glob("*.safetensors"))
        parts = [part for file in files for part in vllm_image_embeds(file, http=True)]
        server.chat(parts).assert_equals(checkpoint.answer(request))
        assert server.replays() == before

    def test_precomputed_videos(self, server, checkpoint):
        before = server.replays()
        assert_precomputed_videos_work(server, checkpoint)
        assert server.replays() == before

    def test_the_manuals_http_example(self, server, checkpoint, tmp_path, monkeypatch):
        write_example_files(tmp_path, checkpoint.folder)
        monkeypatch.chdir(tmp_path)
        address, direct = (
            f"http://127.0.0.1:{server.port}/v1",
            openai.DefaultHttpxClient(trust_env=False),
        )
        with openai.OpenAI(base_url=address, api_key="unused", http_client=direct) as client:
            exec(code_blocks("docs/serving.md")[1], names := {"client": client})
        assert names["reply"].usage.prompt_tokens > len(
            load_output("out/cat.jpg.safetensors").embeddings
        )

    @pytest.mark.exhaustive
    def test_the_manuals_benchmark_command(self, server, checkpoint):
        manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text().replace("\\\n", "")
        (line,) = re.findall(r"^vllm (bench serve .*)", manual, re.MULTILINE)
        command = [VLLM, *shlex.split(line.replace("$MODEL", str(checkpoint.folder)))]
        command += ["--host", "127.0.0.1", "--port", str(server.port)]
        command += ["--served-model-name", "tiny", "--num-prompts", "4", "--num-warmups", "0"]
        (before,) = server.on_every_rank("encoder_stats")
        report = subprocess.check_output(command, text=True, timeout=START_SECONDS)
        assert re.search(r"Successful requests: +4\b", report)
        assert server.on_every_rank("encoder_stats")[0]["real_tokens"] > before["real_tokens"]

    def test_the_log(self, server):
        for seed in (5, 6):
            server.answer(Request([picture(seed)]))
        assert server.log.count("mm_encoder_graphs ready in") == 1
        assert re.search(r"so far: [1-9]\d* replays, .* padding, \d+ eager items", server.log)


@pytest.mark.exhaustive
def test_two_ranks_share_the_images_and_both_reload(served, profile, tmp_path):
    old, new = served("qwen3_vl"), served("qwen3_vl", tower_seed=1)
    pair = Request([picture(7), picture(8, 128, 64)])
    ranks = "--tensor-parallel-size", "2", "--mm-encoder-tp-mode", "data"
    with serve(old, profile, tmp_path / "log", *ranks) as server:
        server.answer(pair).assert_equals(old.answer(pair))
        assert server.replays() == [1, 1]
        server.answer(A).assert_equals(old.answer(A))  # one rank has nothing to encode
        assert sorted(server.replays()) == [1, 2]

        server.on_every_rank("reload_weights", weights_path=str(new.folder))
        server.send("/reset_encoder_cache", {})
        assert new.answer(pair).tokens != old.answer(pair).tokens
        server.answer(pair).assert_equals(new.answer(pair))
        assert sorted(server.replays()) == [2, 3]


@pytest.mark.exhaustive
def test_only_the_first_pipeline_stage_has_a_tower(served, profile, tmp_path):
    checkpoint = served("qwen2_5_vl")
    options = "--pipeline-parallel-size", "2", "--enable-mm-embeds"
    with serve(checkpoint, profile, tmp_path / "log", *options) as server:
        server.answer(A).assert_equals(checkpoint.answer(A))
        assert_precomputed_videos_work(server, checkpoint)
        assert server.replays() == [1, None]
        assert "keeps vLLM's own" not in server.log


@pytest.mark.exhaustive
def test_a_bad_profile_stops_the_command(served, tmp_path):
    environment = os.environ | {"MM_ENCODER_GRAPHS": str(tmp_path / "absent.toml")}
    command = [VLLM, "serve", str(served("qwen3_vl").folder), *ARGUMENTS]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=START_SECONDS
    )
    assert done.returncode != 0
    assert re.search(r"MM_ENCODER_GRAPHS must be .*absent\.toml", done.stderr.splitlines()[-1])
