"""`sglang serve`, on several ranks and as an encoder server."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import free_port
from tests.support.sglang_stack import EVERY_FRAME, command_line, mixed_requests, serve
from tests.support.whole_checkpoints import Request, picture


def test_tensor_parallel_ranks_each_run_the_whole_tower(served, profile, tmp_path):
    checkpoint = served("qwen2_5_vl")
    with serve(checkpoint, profile, tmp_path / "log", tp_size=2) as server:
        assert server.ranks_ready() == 2
        assert "--mm-enable-dp-encoder shares them out" in server.log
        for request in mixed_requests():
            server.check(checkpoint, request)
        first, second = server.counts().values()
        assert first == second

        other = served("qwen2_5_vl", tower_seed=1)
        assert server.send("/update_weights_from_disk", {"model_path": str(other.folder)})[
            "success"
        ]
        server.check(other, Request([picture(30)]))


@pytest.mark.exhaustive
def test_the_data_parallel_encoder_shares_the_pictures_out(served, profile, tmp_path):
    checkpoint = served("qwen3_vl")
    with serve(
        checkpoint, profile, tmp_path / "log", tp_size=2, mm_enable_dp_encoder=True
    ) as server:
        assert server.ranks_ready() == 2
        for request in mixed_requests():
            server.check(checkpoint, request)
        first, second = server.counts().values()
        assert first != second

        requests = [Request([picture(40 + index, 64, 64 + 32 * index)]) for index in range(6)]
        with ThreadPoolExecutor(len(requests)) as pool:
            for request, answer in zip(requests, pool.map(server.answer, requests), strict=True):
                answer.assert_equals(checkpoint.answer(request))


@pytest.mark.parametrize("ranks", [{"tp_size": 2}, {"dp_size": 2}], ids=str)
@pytest.mark.exhaustive
def test_every_rank_of_an_encoder_server(served, profile, tmp_path, ranks):
    checkpoint = served("qwen3_vl")
    options = {"encoder_only": True, "mm_process_config": {"vision_config": {"video": EVERY_FRAME}}}
    with serve(checkpoint, profile, tmp_path / "encoder", **options, **ranks) as encoder:
        options = {"language_only": True, "encoder_urls": f"http://127.0.0.1:{encoder.port}"}
        with serve(checkpoint, profile, tmp_path / "language", **options) as language:
            assert "the encoder servers run the vision tower" in language.log
            for request in mixed_requests():
                language.answer(request).assert_equals(checkpoint.answer(request))
        assert encoder.ranks_ready() == len(encoder.counts()) == 2


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"MM_ENCODER_GRAPHS": "true"}, "must be 0, 1 or a capture profile"),
        ({"MM_ENCODER_GRAPHS": "1", "SGLANG_VIT_ENABLE_CUDA_GRAPH": "1"}, "unset one of them"),
    ],
)
@pytest.mark.exhaustive
def test_a_wrong_switch_stops_the_command(served, environment, cause):
    command = command_line(served("qwen3_vl"), free_port(), {})
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 1
    assert cause in done.stderr
