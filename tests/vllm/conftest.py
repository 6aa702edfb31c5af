"""These tests need the real vLLM, and are collected only under scripts/test_vllm.sh."""

import os

import pytest

if os.environ.get("MM_ENCODER_GRAPHS_TEST_VLLM") != "1":
    collect_ignore_glob = ["*"]
else:
    # Set before vLLM is imported, or it reports usage and finds its address through a public host.
    os.environ |= {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "-1",  # vLLM takes "" to mean that a GPU will turn up
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "TORCHDYNAMO_DISABLE": "1",  # vLLM compiles a few helpers even when told to run eagerly
        # Offline engines then run in this process, which pays for vLLM's imports only once.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    os.environ.pop("TRITON_INTERPRET", None)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm_cache"))


@pytest.fixture(scope="session")
def served(whole_checkpoint):
    return whole_checkpoint


@pytest.fixture(scope="session")
def profile(tmp_path_factory):
    """Pictures here have up to 100 tokens, so the largest run eagerly."""
    path = tmp_path_factory.mktemp("profile") / "tape.toml"
    path.write_text('recorder = "tape"\ntoken_budgets = [16, 64]\n')
    return path
